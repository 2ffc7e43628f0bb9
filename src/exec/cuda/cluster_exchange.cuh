#pragma once

#include <cstdint>

namespace symmem::detail {

/// Passes one float from each of 32 warps to every block of a cluster, through their shared memory.
/// All threads call start(), and all workers make the same trades: a block may not end while others
/// write to it.
struct ClusterExchange {
  static constexpr unsigned kValues = 32;
  static constexpr unsigned kRounds = 2;

  /// Early, so that trade() finds every block ready.
  __device__ __forceinline__ void start() {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x == 0) {
#pragma unroll
      for (std::uint64_t& counter : arrivals) {
        asm volatile(
            "mbarrier.init.shared::cta.b64 [%0], 1;\n"
            "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address_of(&counter)),
            "n"(sizeof(values[0]))
            : "memory");
      }
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
  }

  /// The threads of warp number `index` give its `value`. Returns the value
  /// whose index is this thread's place in its warp.
  __device__ __forceinline__ float trade(int round, unsigned index, float value, unsigned blocks) {
    const unsigned place = threadIdx.x % kValues;
#if __CUDA_ARCH__ >= 900
    if (round == 0) asm volatile("barrier.cluster.wait;" ::: "memory");
    if (place < blocks) {
      // The store counts itself in on arrival, so no fence waits for this block's other stores.
      asm volatile(
          "{ .reg .b32 to, counter;\n"
          "mapa.shared::cluster.u32 to, %0, %3;\n"
          "mapa.shared::cluster.u32 counter, %1, %3;\n"
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [to], %2, [counter]; }" ::
              "r"(address_of(&values[round][index])),
          "r"(address_of(&arrivals[round])), "r"(__float_as_uint(value)), "r"(place)
          : "memory");
    }
    for (unsigned is_complete = 0; is_complete == 0;) {
      asm volatile(
          "{ .reg .pred complete;\n"
          "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 complete, [%1], 0;\n"
          "selp.u32 %0, 1, 0, complete; }"
          : "=r"(is_complete)
          : "r"(address_of(&arrivals[round]))
          : "memory");
    }
#endif
    return values[round][place];
  }

  __device__ static unsigned address_of(const void* shared) {
    return static_cast<unsigned>(__cvta_generic_to_shared(shared));
  }

  std::uint64_t arrivals[kRounds];
  float values[kRounds][kValues];
};

}  // namespace symmem::detail
