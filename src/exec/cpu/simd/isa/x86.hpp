#pragma once

#include <xmmintrin.h>

#include <cstddef>

namespace symmem::detail::simd {
namespace {

/// Without a flag the builtin would prefetch for reading. Older CPUs ignore the instruction.
inline void prefetch_for_writing(const std::byte* address) {
  asm volatile("prefetchw %0" ::"m"(*address));
}

inline void fence_streams() {
  _mm_sfence();
}

}  // namespace
}  // namespace symmem::detail::simd
