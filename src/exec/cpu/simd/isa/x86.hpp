#pragma once

#include <xmmintrin.h>

#include <cstdint>

namespace symmem::detail::simd {
namespace {

using FloatMode = std::uint32_t;
/// MXCSR: round to nearest, keep subnormals, mask all exceptions.
constexpr FloatMode kDefaultFloatMode = 0x1F80;
/// The bits that record exceptions and control nothing.
constexpr FloatMode kFloatFlags = 0x3F;

inline FloatMode float_mode() {
  return _mm_getcsr();
}

inline void set_float_mode(FloatMode mode) {
  _mm_setcsr(mode);
}

inline void fence_streams() {
  _mm_sfence();
}

}  // namespace
}  // namespace symmem::detail::simd
