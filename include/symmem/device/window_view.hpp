#pragma once

#include <cstddef>
#include <cstdint>

#include <symmem/device/config.hpp>
#include <symmem/device/watch.hpp>

namespace symmem::device {

/// The signal pads of a window. See signals.hpp.
struct Signals {
  std::uint32_t* const* pads;
  int rank;
  int world_size;
  int channels;
  Watch watch;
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
