#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "backend/backend.hpp"
#include "runtime/cuda/gpu.hpp"
#include "support/rounding.hpp"

namespace symmem::detail::nvshmem {

/// One nvshmem_malloc, which is collective, handed out in segments, which is local.
///
/// A peer's mapping must outlive the owner's interest in a segment, and nothing unmaps here. So a
/// PE that maps a segment marks it in a table at the start of the owner's arena, and the owner
/// reuses no segment that bears a mark. It lives until the process ends. Safe from several threads.
class Arena {
 public:
  static constexpr std::size_t kGranularity = 2 * kMiB;

  /// What to ask NVSHMEM for, to have `capacity` for segments.
  static std::size_t bytes_needed(std::size_t capacity, int pes) noexcept;

  /// Clears the table. No peer may hold() before that.
  Arena(const cu::Gpu& gpu, std::byte* base, std::size_t capacity, int pe, int pes);

  [[nodiscard]] const cu::Gpu& gpu() const noexcept { return gpu_; }
  [[nodiscard]] std::byte* base() const noexcept { return base_; }
  [[nodiscard]] std::size_t available();
  [[nodiscard]] std::shared_ptr<Segment> allocate(std::size_t bytes);

  /// Keeps a peer from reusing its segment at `offset` from its base, for as long as the result
  /// lives. The peer must not free the segment before this has returned.
  [[nodiscard]] std::shared_ptr<const void> hold(std::byte* peer_base, std::size_t offset);

 private:
  class Piece;
  struct Extent {
    std::size_t bytes;
    bool is_freed;
  };

  [[nodiscard]] std::size_t row_of(std::size_t offset) const noexcept;
  [[nodiscard]] std::size_t find_room(std::size_t bytes) const noexcept;
  void reclaim();

  const cu::Gpu& gpu_;
  std::byte* base_;
  std::size_t table_bytes_;
  std::size_t end_;
  int pe_;
  int pes_;

  std::mutex mutex_;
  /// By offset from the base: the segments in use, and the freed ones not yet reclaimed.
  std::map<std::size_t, Extent> extents_;
  /// By the address of its mark.
  std::map<std::byte*, int> holds_;
};

}  // namespace symmem::detail::nvshmem
