#pragma once

#include <cstddef>
#include <cstdint>

#include <symmem/device/config.hpp>
#include <symmem/device/watch.hpp>

namespace symmem::device {
namespace detail {

/// The links of a rank that carry loads and stores but no atomic operation, as PCIe does.
struct PlainLinks {
  static constexpr int kLocks = 256;

  /// A bit for each rank at the end of one.
  std::uint64_t low_ranks;
  std::uint64_t high_ranks;
  /// In this rank's own memory, and zero at rest. They stand in for compare-and-swap on a slot.
  std::uint32_t* locks;
};
static_assert(kMaxRanks <= 128);

}  // namespace detail

/// The signal pads of a window. See signals.hpp.
struct Signals {
  /// Whether an add or a compare-and-swap on that rank's memory is atomic. Over PCIe it is not.
  [[nodiscard]] SYMMEM_INLINE bool has_native_atomics(int peer_rank) const {
    const std::uint64_t ranks = peer_rank < 64 ? plain_links.low_ranks : plain_links.high_ranks;
    return (ranks >> (peer_rank & 63) & 1) == 0;
  }

  std::uint32_t* const* pads;
  int rank;
  int world_size;
  int channels;
  Watch watch;
  /// Internal.
  detail::PlainLinks plain_links;
};

/// A Window as a kernel sees it: trivially copyable, and owning nothing.
template <class T>
struct WindowView : Signals {
  /// That rank's `size` elements. The rank is not checked.
  [[nodiscard]] SYMMEM_INLINE T* peer(int peer_rank) const {
    return reinterpret_cast<T*>(buffers[peer_rank] + offset);
  }
  [[nodiscard]] SYMMEM_INLINE T* local() const { return peer(rank); }

  std::byte* const* buffers;
  std::size_t offset;
  std::size_t size;
  /// Null without multicast. See multimem.hpp.
  T* multicast;
};

}  // namespace symmem::device
