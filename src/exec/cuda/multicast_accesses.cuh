#pragma once

#include <cstddef>
#include <cstdint>

#include <symmem/device.hpp>

#include "exec/cuda/thread_accesses.cuh"
#include "protocol/conversions.hpp"

namespace symmem::detail {

/// A block's accesses to multicast addresses, on the GPUs that have them.
struct MulticastAccesses : ThreadAccesses {
#ifndef SYMMEM_HAS_MULTIMEM
  static constexpr bool kMulticast = false;
#else
  static constexpr bool kMulticast = true;

  __device__ __forceinline__ void fence_alias() const {
    device::multimem::fence_alias();
  }

  __device__ __forceinline__ void multicast_store_release(std::uint64_t* word,
                                                          std::uint64_t value) const {
    device::multimem::store_release(word, value);
  }

  /// `from` is multicast, and so is `to` if `to_all`.
  __device__ __forceinline__ void multicast_sum(DataType type, const std::byte* from, std::byte* to,
                                                std::size_t bytes, bool to_all) const {
    using device::multimem::load_sum;
    if (type == DataType::float32) {
      pump([&](std::size_t at) { return load_sum<DataType::float32>(from + at); }, to, bytes,
           to_all);
    } else if (type == DataType::float16) {
      pump([&](std::size_t at) { return load_sum<DataType::float16>(from + at); }, to, bytes,
           to_all);
    } else {
      pump([&](std::size_t at) { return load_sum<DataType::bfloat16>(from + at); }, to, bytes,
           to_all);
    }
  }

  /// `to` is multicast.
  __device__ __forceinline__ void multicast_copy(const std::byte* from, std::byte* to,
                                                 std::size_t bytes) const {
    pump([&](std::size_t at) { return bits_as<Vector>(load<2>(from + at, kVectorBytes)); }, to,
         bytes, true);
  }

 private:
  using Vector = device::multimem::Vector;

  /// A trip through the switch is long, so each thread has several loads in flight.
  template <class Load>
  __device__ __forceinline__ void pump(Load load_at, std::byte* to, std::size_t bytes,
                                       bool to_all) const {
    constexpr int kDepth = 4;
    const std::size_t stride = blockDim.x * kVectorBytes;
#pragma unroll 1
    for (std::size_t at = threadIdx.x * kVectorBytes; at < bytes; at += kDepth * stride) {
      Vector loaded[kDepth] = {};
#pragma unroll
      for (int d = 0; d < kDepth; ++d) {
        if (at + d * stride < bytes) loaded[d] = load_at(at + d * stride);
      }
#pragma unroll
      for (int d = 0; d < kDepth; ++d) {
        if (at + d * stride >= bytes) break;
        if (to_all) {
          device::multimem::store(to + at + d * stride, loaded[d]);
        } else {
          store(to + at + d * stride, bits_as<Words<2>>(loaded[d]), kVectorBytes);
        }
      }
    }
  }
#endif
};

}  // namespace symmem::detail
