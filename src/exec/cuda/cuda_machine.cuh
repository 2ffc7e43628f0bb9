#pragma once

#include <cstddef>
#include <cstdint>

#include "exec/cuda/cluster_exchange.cuh"
#include "exec/cuda/multicast_accesses.cuh"
#include "exec/cuda/reducers.cuh"
#include "exec/cuda/thread_group.cuh"
#include "protocol/ll_slots.hpp"

namespace symmem::detail {

/// The protocols' machine on a GPU: one block of `kThreads` threads.
template <class AnyReducer, int kThreads>
struct CudaMachine : MulticastAccesses {
  using Reducer = AnyReducer;
  using Mailbox = LLMailbox;
  static constexpr bool kPushFlags = true;
  static constexpr bool kQueued = true;
  static constexpr bool kPrivateCaches = false;
  static constexpr bool kSplitsRows = true;
  static constexpr bool kSyncEndsLoads = true;

  static constexpr int kUnrolledRanks = kMostUnrolledRanks;
  static constexpr unsigned kWarp = 32;

  __device__ explicit CudaMachine(const Call& call)
      : reducer(call.type, call.op, call.world_size), workers_(call.workers) {}

  /// Blocks for packets and rows may be launched smaller, with a warp of listeners added. They then
  /// have no inner loops.
  SYMMEM_INLINE int workers() const { return workers_; }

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

  /// Calls `work` with a T in such memory.
  template <class T, class Work>
  __device__ __forceinline__ auto with_shared(Work work) const {
    return work(*shared<T, 1>());
  }

  /// Adds one to a counter there, which other threads may do at the same time.
  __device__ __forceinline__ void count_shared(std::uint32_t* counter) const {
    atomicAdd(counter, 1);
  }

  /// A bit for each of the warp's threads, which all call it.
  __device__ __forceinline__ std::uint32_t vote(bool yes) const {
    return __ballot_sync(kWholeWarp, yes);
  }
  __device__ __forceinline__ int lowest_bit(std::uint32_t votes) const {
    return __ffs(static_cast<int>(votes)) - 1;
  }

  /// Programmatic dependent launch (PDL): the GPU may set a kernel up while the one before it
  /// drains. This comes before any access to memory, and returns when that one is complete.
  __device__ __forceinline__ static void await_predecessor() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  }
  /// The next kernel may be set up once a thread of each block has called this. It then holds SMs,
  /// so by then every block that the grid waits for, of any rank, must have its own.
  __device__ __forceinline__ static void let_successor_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
  }

  /// The host has returned long since.
  __device__ __forceinline__ void note_fallback() const {}

  template <class... Arguments>
  __device__ __forceinline__ void reduce(Arguments... arguments) const {
    ThreadGroup<Reducer>{reducer, threadIdx.x, kThreads}.reduce(arguments...);
  }

  /// reduce() for a sum of `count` floats, which stays in float32.
  template <class... Arguments>
  __device__ __forceinline__ void sum_wide(Arguments... arguments) const {
    ThreadGroup<Reducer>{reducer, threadIdx.x, kThreads}.sum_wide(arguments...);
  }

  __device__ __forceinline__ void copy(const std::byte* from, std::byte* to, std::size_t bytes,
                                       Reuse reuse) const {
    ThreadGroup<Reducer>{reducer, threadIdx.x, kThreads}.copy(from, to, bytes, reuse);
  }

  template <class... Arguments>
  __device__ __forceinline__ void fan_out(Arguments... arguments) const {
    ThreadGroup<Reducer>{reducer, threadIdx.x, kThreads}.fan_out(arguments...);
  }

  /// Calls `work(group, item)` for each item. Short items are worked on side by side, by small
  /// groups.
  template <class Work>
  __device__ __forceinline__ void share_out(std::size_t items, std::size_t item_bytes,
                                            Work work) const {
    constexpr std::uint32_t kBytesPerThread = 4 * kVectorBytes;
    std::uint32_t size = kThreads;
    std::uint32_t groups = 1;
    for (; size > 2 && groups < items && size * kBytesPerThread >= item_bytes; size /= 2)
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

  /// Comes first in a block that is one of several parts.
  __device__ __forceinline__ void start_cluster() const {
    exchange().start();
  }

  /// `join` of the values of a row's kRowThreads, in an order that depends on nothing. A block with
  /// the whole row gives those of their second half as `upper`. With several parts, a kernel makes
  /// each of the rounds 0 and 1 at most once, in that order.
  template <class Join>
  __device__ __forceinline__ float across_row(float lower, float upper, Join join, int round,
                                              unsigned parts) const {
    if (parts > 1) {
      const unsigned warp = ((blockIdx.x & (parts - 1)) * workers() + threadIdx.x) / kWarp;
      lower = exchange().trade(round, warp, across<kWarp>(lower, join), parts);
      return across<kWarp>(lower, join);
    }
    __shared__ float by_warp[kWarps];
    // The tree's first step joins the halves of the warps.
    const float both = join(across<kWarp>(lower, join), across<kWarp>(upper, join));
    __syncthreads();
    if (threadIdx.x % kWarp == 0) by_warp[threadIdx.x / kWarp] = both;
    __syncthreads();
    return across<kRowThreads / 2 / kWarp>(by_warp[threadIdx.x % (kRowThreads / 2 / kWarp)], join);
  }

  /// The same for kSize neighbours in a warp, while the rest of it may be elsewhere.
  template <unsigned kSize, class Join>
  __device__ __forceinline__ static float across_neighbours(float value, Join join) {
    return across<kSize>(value, join,
                         kWholeWarp >> (kWarp - kSize) << (threadIdx.x % kWarp & -kSize));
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

  /// Calls `work` with the form in which a reduction's packets travel.
  template <class Work>
  __device__ __forceinline__ bool with_form(Work work) const {
    return work(typename Reducer::Form{});
  }

  Reducer reducer;

 private:
  static constexpr unsigned kWarps = kThreads / kWarp;
  static constexpr unsigned kWholeWarp = ~0U;

  __device__ __forceinline__ static ClusterExchange& exchange() {
    __shared__ ClusterExchange shared;
    return shared;
  }

  template <unsigned kSize, class Join>
  __device__ __forceinline__ static float across(float value, Join join,
                                                 unsigned members = kWholeWarp) {
    for (int distance = kSize / 2; distance > 0; distance /= 2) {
      value = join(value, __shfl_xor_sync(members, value, distance));
    }
    return value;
  }

  int workers_;
};

}  // namespace symmem::detail
