#pragma once

#include <arm_neon.h>

#include "exec/cpu/simd/isa/piecewise.hpp"
#include "exec/cpu/simd/vector.hpp"

namespace symmem::detail::simd {
namespace {

inline Raw load_partial(const std::byte* from, std::size_t bytes) {
  return load_under_16(from, bytes);
}

inline void store_partial(std::byte* to, Raw raw, std::size_t bytes) {
  store_under_16(to, raw, bytes);
}

inline void stream_line(std::byte* to, const Raw* line) {
  asm volatile(
      "stnp %q1, %q2, [%0]\n"
      "stnp %q3, %q4, [%0, #32]"
      :
      : "r"(to), "w"(line[0]), "w"(line[1]), "w"(line[2]), "w"(line[3])
      : "memory");
}

inline void prefetch_for_writing(const std::byte* address) {
  __builtin_prefetch(address, 1);
}

inline void fence_streams() {
  asm volatile("dmb ishst" : : : "memory");
}

inline Halves zip_lower_halves(FloatPair pair) {
  return vtrn1q_u16(cast_to<std::uint16_t>(pair.parts[0]), cast_to<std::uint16_t>(pair.parts[1]));
}

inline Halves zip_upper_halves(FloatPair pair) {
  return vtrn2q_u16(cast_to<std::uint16_t>(pair.parts[0]), cast_to<std::uint16_t>(pair.parts[1]));
}

inline FloatPair widen_float16(Raw raw) {
  const auto halves = std::bit_cast<float16x8_t>(raw);
  return {{cast_to<float>(vcvt_f32_f16(vget_low_f16(halves))),
           cast_to<float>(vcvt_high_f32_f16(halves))}};
}

inline Raw narrow_float16(FloatPair wide) {
  const float16x4_t low = vcvt_f16_f32(std::bit_cast<float32x4_t>(wide.parts[0]));
  return to_raw(vcvt_high_f16_f32(low, std::bit_cast<float32x4_t>(wide.parts[1])));
}

}  // namespace
}  // namespace symmem::detail::simd
