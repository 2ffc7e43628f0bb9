#pragma once

#include <algorithm>
#include <cstddef>

namespace symmem::detail {

/// Some of the caller's memory, taken as one run of bytes.
struct Rows {
  static Rows flat(const void* start, std::size_t size) noexcept {
    return {static_cast<std::byte*>(const_cast<void*>(start)), size, size, size};
  }

  /// Calls `visit(address, bytes before it, bytes)` for each contiguous part of that range.
  template <class Visit>
  void for_each_run(std::size_t first, std::size_t count, Visit visit) const {
    if (row_bytes == pitch) return count == 0 ? void() : visit(data + first, std::size_t{0}, count);
    for (std::size_t done = 0; done < count;) {
      const std::size_t column = (first + done) % row_bytes;
      const std::size_t run = std::min(row_bytes - column, count - done);
      visit(data + (first + done) / row_bytes * pitch + column, done, run);
      done += run;
    }
  }

  std::byte* data = nullptr;
  /// Without the gaps between rows.
  std::size_t bytes = 0;
  std::size_t row_bytes = 0;
  std::size_t pitch = 0;
};

/// How much of `total` the piece of that round has.
inline std::size_t share_of_round(std::size_t total, std::size_t piece,
                                  std::size_t round) noexcept {
  return std::min(piece, total - std::min(total, round * piece));
}

}  // namespace symmem::detail
