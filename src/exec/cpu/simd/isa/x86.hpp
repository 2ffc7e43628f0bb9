#pragma once

#include <xmmintrin.h>

namespace symmem::detail::simd {
namespace {

inline void fence_streams() {
  _mm_sfence();
}

}  // namespace
}  // namespace symmem::detail::simd
