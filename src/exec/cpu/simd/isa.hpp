#pragma once

// What vector types cannot express, written once per instruction set:
//
//   load_partial, store_partial     fewer bytes than a vector holds, touching no other
//   stream_line, fence_streams      one aligned cache line, past the cache
//   widen_float16, narrow_float16   in order; rounds to nearest even; a NaN stays some NaN
//   zip_{lower,upper}_halves        those 16 bits of each float, from the two vectors in turn

#if defined(SYMMEM_SIMD_AVX512)
#include "exec/cpu/simd/isa/avx512.hpp"
#elif defined(SYMMEM_SIMD_AVX2)
#include "exec/cpu/simd/isa/avx2.hpp"
#elif defined(SYMMEM_SIMD_SSE2)
#include "exec/cpu/simd/isa/sse2.hpp"
#elif defined(SYMMEM_SIMD_NEON)
#include "exec/cpu/simd/isa/neon.hpp"
#else
#error "Define the level to build, such as SYMMEM_SIMD_AVX2."
#endif
