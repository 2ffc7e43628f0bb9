#pragma once

/// Marks a function that runs both on the host and in kernels.
#ifdef __CUDACC__
#define SYMMEM_INLINE __host__ __device__ __forceinline__
#else
#define SYMMEM_INLINE inline
#endif

/// Internal: marks a template that seldom runs. In a kernel it stays out of line, so that it takes
/// neither room nor registers from the code around a call.
#ifdef __CUDACC__
#define SYMMEM_COLD __host__ __device__ __noinline__
#else
#define SYMMEM_COLD inline
#endif

/// Internal: unrolls the next loop in kernels, where an array indexed at run time leaves the
/// registers.
#ifdef __CUDA_ARCH__
#define SYMMEM_UNROLL _Pragma("unroll")
#define SYMMEM_NO_UNROLL _Pragma("unroll 1")
#else
#define SYMMEM_UNROLL
#define SYMMEM_NO_UNROLL
#endif

namespace symmem {

/// The most ranks that can map each other's memory.
inline constexpr int kMaxRanks = 72;

}  // namespace symmem
