#pragma once

#include <emmintrin.h>

#include "exec/cpu/simd/isa/piecewise.hpp"
#include "exec/cpu/simd/isa/x86.hpp"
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
#pragma GCC unroll 4
  for (std::size_t i = 0; i < kVectorsPerLine; ++i) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to) + i, __m128i(line[i]));
  }
}

// SSE2 has no float16 conversions. These work on one float16 in the low half of each 32-bit
// element, and are calls because this level is rarely run and they would be most of its code.

using Words = Vector<std::uint32_t>;
using Ints = Vector<std::int32_t>;

/// The difference between the exponent biases, 127 and 15, in a float32's exponent field.
constexpr std::int32_t kRebias = (127 - 15) << 23;
/// How many more mantissa bits a float32 has.
constexpr int kExtraBits = 13;

[[gnu::noinline]] inline Vector<float> from_float16(Words half) {
  const Ints magnitude = cast_to<std::int32_t>(half & 0x7FFF);
  const Ints normal = (magnitude << kExtraBits) + kRebias;
  const Ints subnormal =
      cast_to<std::int32_t>(__builtin_convertvector(magnitude, Vector<float>) * 0x1p-24F);
  const Ints finite = magnitude < 0x0400 ? subnormal : normal;
  const Ints bits = magnitude < 0x7C00 ? finite : normal + kRebias;
  return cast_to<float>(cast_to<std::uint32_t>(bits) | (half & 0x8000) << 16);
}

[[gnu::noinline]] inline Words to_float16(Vector<float> value) {
  const Words bits = cast_to<std::uint32_t>(value) & 0x7FFFFFFF;
  const Vector<float> magnitude = cast_to<float>(bits);
  const Words normal = (bits - kRebias + 0xFFF + (bits >> kExtraBits & 1)) >> kExtraBits;
  // The last place of 0.5 is float16's least subnormal, so the adder does the rounding.
  const Words subnormal =
      cast_to<std::uint32_t>(magnitude + 0.5F) - std::bit_cast<std::uint32_t>(0.5F);
  const Words finite = magnitude < 0x1p-14F ? subnormal : normal;
  const Words infinite_or_nan = magnitude >= 0x1p16F ? Words{} + 0x7C00 : Words{} + 0x7FFF;
  return (magnitude < 0x1p16F ? finite : infinite_or_nan) |
         (cast_to<std::uint32_t>(value) >> 16 & 0x8000);
}

inline Halves zip_lower_halves(FloatPair pair) {
  return Halves((Words(pair.parts[0]) & 0xFFFF) | Words(pair.parts[1]) << 16);
}

inline Halves zip_upper_halves(FloatPair pair) {
  return Halves(Words(pair.parts[0]) >> 16 | (Words(pair.parts[1]) & 0xFFFF0000));
}

inline FloatPair widen_float16(Raw raw) {
  const Halves halves = cast_to<std::uint16_t>(raw);
  return {{from_float16(cast_to<std::uint32_t>(interleave<0>(halves, halves))),
           from_float16(cast_to<std::uint32_t>(interleave<1>(halves, halves)))}};
}

inline Raw narrow_float16(FloatPair wide) {
  return to_raw(low_halves(to_float16(wide.parts[0]), to_float16(wide.parts[1])));
}

}  // namespace
}  // namespace symmem::detail::simd
