#pragma once

#include <cstddef>
#include <cstdint>

#include "exec/cuda/cluster_exchange.cuh"
#include "exec/cuda/multicast_accesses.cuh"
#include "exec/cuda/reducers.cuh"
#include "exec/cuda/thread_group.cuh"
#include "protocol/ll_mailbox.hpp"

namespace symmem::detail {

/// The protocols' machine on a GPU: one block of `kThreads` threads.
template <class AnyReducer, int kThreads>
struct CudaMachine : MulticastAccesses {
  using Reducer = AnyReducer;
  using Mailbox = LLMailbox;
  static constexpr bool kPushFlags = true;
  static constexpr bool kQueued = true;
  static constexpr bool kSplitsRows = kThreads == kRowThreads;
  static constexpr bool kSyncEndsLoads = true;

  __device__ explicit CudaMachine(const Call& call)
      : reducer(call.type, call.op, call.world_size) {}

  /// A block of rows may be launched as a part of its full size, with a warp of listeners added.
  SYMMEM_INLINE int threads() const { return kSplitsRows ? ThisBlock::threads() : kThreads; }
  SYMMEM_INLINE int workers() const { return threads() & ~kListenerThreads; }

  __device__ __forceinline__ std::byte** peer_table(int which) const {
    __shared__ std::byte* tables[2][kMaxRanks];
    return tables[which];
  }

  /// Memory of the block's own, with any contents.
  template <class T, int kCount>
  __device__ __forceinline__ T* shared() const {
    __shared__ T values[kCount];
    return values;
  }

  /// The host has returned long since.
  __device__ __forceinline__ void note_fallback() const {}

  template <class... Arguments>
  __device__ __forceinline__ void reduce(Arguments... arguments) const {
    ThreadGroup<Reducer>{reducer, threadIdx.x, kThreads}.reduce(arguments...);
  }

  __device__ __forceinline__ void copy(const std::byte* from, std::byte* to, std::size_t bytes,
                                       Reuse reuse) const {
    ThreadGroup<Reducer>{reducer, threadIdx.x, kThreads}.copy(from, to, bytes, reuse);
  }

  /// Calls `work(group, item)` for each item. Short items are worked on side by side, by small
  /// groups.
  template <class Work>
  __device__ __forceinline__ void share_out(std::size_t items, std::size_t item_bytes,
                                            Work work) const {
    constexpr std::uint32_t kBytesPerThread = 4 * kVectorBytes;
    std::uint32_t size = kThreads;
    std::uint32_t groups = 1;
    for (; size > 2 && groups < items && size * kBytesPerThread > item_bytes; size /= 2)
      groups *= 2;
    const ThreadGroup<Reducer> group{reducer, threadIdx.x & (size - 1), size};
#pragma unroll 1
    for (std::size_t item = threadIdx.x * groups / kThreads; item < items; item += groups) {
      work(group, item);
    }
  }

  /// The sum of the earlier threads' values; `total` gets that of all.
  __device__ __forceinline__ std::int64_t scan(std::int64_t value, std::int64_t& total) const {
    __shared__ std::int64_t by_warp[kWarps];
    std::int64_t through = value;
    for (unsigned distance = 1; distance < kWarp; distance *= 2) {
      const std::int64_t earlier = __shfl_up_sync(kWholeWarp, through, distance);
      if (threadIdx.x % kWarp >= distance) through += earlier;
    }
    __syncthreads();
    if (threadIdx.x % kWarp == kWarp - 1) by_warp[threadIdx.x / kWarp] = through;
    __syncthreads();
    total = 0;
    for (unsigned warp = 0; warp < kWarps; ++warp) {
      if (warp == threadIdx.x / kWarp) through += total;
      total += by_warp[warp];
    }
    return through - value;
  }

  /// Of all threads' values, in an order that never changes.
  __device__ __forceinline__ float sum(float value) const {
    __shared__ float by_warp[kWarps];
    value = sum_over_warp(value);
    __syncthreads();
    if (threadIdx.x % kWarp == 0) by_warp[threadIdx.x / kWarp] = value;
    __syncthreads();
    return sum_over_warp(threadIdx.x % kWarp < kWarps ? by_warp[threadIdx.x % kWarp] : 0);
  }

  /// Comes first in a block that is one of several parts.
  __device__ __forceinline__ void start_cluster() const {
    exchange().start();
  }

  /// sum() as one whole block would take it, over the workers of all the parts. Once per kernel.
  __device__ __forceinline__ float sum_over_parts(float value, unsigned parts) const {
    const unsigned warp = ((blockIdx.x & (parts - 1)) * workers() + threadIdx.x) / kWarp;
    const unsigned index = thread() < workers() ? warp : ClusterExchange::kValues;
    return sum_over_warp(exchange().finish(index, sum_over_warp(value), parts));
  }

  /// What `read()` gives in one thread, for all. Loads of one word by every warp of a grid would
  /// queue for microseconds. Once per kernel.
  template <class Read>
  __device__ __forceinline__ auto read_once(Read read) const {
    __shared__ decltype(read()) value;
    if (threadIdx.x == 0) value = read();
    __syncthreads();
    return value;
  }

  /// Calls `work` with a value of the call's floating type.
  template <class Work>
  __device__ __forceinline__ auto with_float(Work work) const {
    return work(typename Reducer::Element{});
  }

  Reducer reducer;

 private:
  static constexpr unsigned kWarp = 32;
  static constexpr unsigned kWarps = kThreads / kWarp;
  static constexpr unsigned kWholeWarp = ~0U;

  __device__ __forceinline__ static ClusterExchange& exchange() {
    __shared__ ClusterExchange shared;
    return shared;
  }

  __device__ __forceinline__ static float sum_over_warp(float value) {
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
      value += __shfl_xor_sync(kWholeWarp, value, distance);
    }
    return value;
  }
};

}  // namespace symmem::detail
