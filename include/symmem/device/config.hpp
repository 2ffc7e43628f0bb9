#pragma once

/// Marks a function that runs both on the host and in kernels.
#ifdef __CUDACC__
#define SYMMEM_INLINE __host__ __device__ __forceinline__
#else
#define SYMMEM_INLINE inline
#endif

namespace symmem {

/// The most ranks that can map each other's memory.
inline constexpr int kMaxRanks = 72;

}  // namespace symmem
