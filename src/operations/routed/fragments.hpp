#pragma once

#include <cstddef>

#include "protocol/collective.hpp"

namespace symmem::detail {

/// The part of a piece that lies in one row.
struct Fragment {
  /// From the start of the piece, and of a shard in the input and in the output.
  std::size_t packed;
  std::size_t input;
  std::size_t output;
  std::size_t bytes;
};

/// Calls `work(group, stream, fragment)` for each row of the piece in each of `streams` shards. A
/// group is some of the block's threads, with the machine's reduce() and copy().
template <class M, class Work>
SYMMEM_INLINE void for_each_fragment(const M& machine, const Call& call, const Piece& piece,
                                     int streams, Work work) {
  if (piece.bytes == 0) return;
  const Route& route = call.route;
  const std::size_t end = piece.begin + piece.bytes;
  const bool is_one_row = route.row_bytes == call.bytes;
  const std::size_t first_row = is_one_row ? 0 : piece.begin / route.row_bytes;
  const std::size_t rows = is_one_row ? 1 : (end - 1) / route.row_bytes + 1 - first_row;
  const std::size_t longest = route.row_bytes < piece.bytes ? route.row_bytes : piece.bytes;
  machine.share_out(rows * streams, longest, [&](const auto& group, std::size_t item) {
    const std::size_t stream = rows == 1 ? item : item / rows;
    const std::size_t row = first_row + item - stream * rows;
    const std::size_t row_start = row * route.row_bytes;
    const std::size_t start = row_start < piece.begin ? piece.begin : row_start;
    const std::size_t column = start - row_start;
    work(group, static_cast<int>(stream),
         Fragment{start - piece.begin, row * route.input_pitch + column,
                  row * route.output_pitch + column,
                  Piece(start, route.row_bytes - column, end).bytes});
  });
}

}  // namespace symmem::detail
