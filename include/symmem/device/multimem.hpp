#pragma once

#include <cstdint>

#include <symmem/types.hpp>

// Instructions on a multicast address, which reaches the same offset on every rank through the
// switch. They need sm_90, and Window::multicast(): on any other address they are undefined.
//
// The multicast address and a rank's own are two names for one memory. Between an access through
// one and an access through the other, put fence_alias() as well as the usual release and acquire.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900

#define SYMMEM_HAS_MULTIMEM 1

namespace symmem::device::multimem {

/// Sixteen bytes, aligned alike in memory.
struct alignas(16) Vector {
  std::uint32_t words[4];
};

/// The sum over all ranks of the float32, float16 or bfloat16 at `address`, accumulated in float32.
/// The switch picks the order, so the last bits can differ between ranks and calls.
template <DataType kType>
__device__ __forceinline__ Vector load_sum(const void* address) {
  Vector sum;
#define SYMMEM_LOAD_SUM(type)                                                                   \
  asm volatile("multimem.ld_reduce.relaxed.sys.global.add" type " {%0, %1, %2, %3}, [%4];"      \
               : "=r"(sum.words[0]), "=r"(sum.words[1]), "=r"(sum.words[2]), "=r"(sum.words[3]) \
               : "l"(address)                                                                   \
               : "memory")
  if constexpr (kType == DataType::float32) {
    SYMMEM_LOAD_SUM(".v4.f32");
  } else if constexpr (kType == DataType::float16) {
    SYMMEM_LOAD_SUM(".acc::f32.v4.f16x2");
  } else {
    static_assert(kType == DataType::bfloat16, "the switch sums float32, float16 and bfloat16");
    SYMMEM_LOAD_SUM(".acc::f32.v4.bf16x2");
  }
#undef SYMMEM_LOAD_SUM
  return sum;
}

/// Writes any bits to every rank.
__device__ __forceinline__ void store(void* address, Vector value) {
  asm volatile("multimem.st.relaxed.sys.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address),
               "r"(value.words[0]), "r"(value.words[1]), "r"(value.words[2]), "r"(value.words[3])
               : "memory");
}

__device__ __forceinline__ void store_relaxed(std::uint64_t* word, std::uint64_t value) {
  asm volatile("multimem.st.relaxed.sys.global.b64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

__device__ __forceinline__ void store_release(std::uint64_t* word, std::uint64_t value) {
  asm volatile("multimem.st.release.sys.global.b64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

/// Adds to every rank's word: with a wait for the count, a barrier of one instruction.
__device__ __forceinline__ void add_release(std::uint32_t* word, std::uint32_t value) {
  asm volatile("multimem.red.release.sys.global.add.u32 [%0], %1;" ::"l"(word), "r"(value)
               : "memory");
}

__device__ __forceinline__ void fence_alias() {
  asm volatile("fence.proxy.alias;" ::: "memory");
}

}  // namespace symmem::device::multimem

#endif
