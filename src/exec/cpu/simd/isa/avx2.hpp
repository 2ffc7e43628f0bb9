#pragma once

#include <immintrin.h>

#include "exec/cpu/simd/isa/piecewise.hpp"
#include "exec/cpu/simd/isa/x86.hpp"
#include "exec/cpu/simd/vector.hpp"

namespace symmem::detail::simd {
namespace {

inline __m128i low_half(Raw raw) {
  return _mm256_castsi256_si128(__m256i(raw));
}

inline __m128i high_half(Raw raw) {
  return _mm256_extracti128_si256(__m256i(raw), 1);
}

inline Raw load_partial(const std::byte* from, std::size_t bytes) {
  const auto rest = __m128i(load_under_16(from + (bytes & 16), bytes & 15));
  return to_raw(bytes & 16 ? _mm256_set_m128i(rest, load<__m128i>(from))
                           : _mm256_zextsi128_si256(rest));
}

inline void store_partial(std::byte* to, Raw raw, std::size_t bytes) {
  if (bytes & 16) store(to, low_half(raw));
  store_under_16(to + (bytes & 16), WordPair(bytes & 16 ? high_half(raw) : low_half(raw)),
                 bytes & 15);
}

inline void stream_line(std::byte* to, const Raw* line) {
  _mm256_stream_si256(reinterpret_cast<__m256i*>(to), __m256i(line[0]));
  _mm256_stream_si256(reinterpret_cast<__m256i*>(to) + 1, __m256i(line[1]));
}

inline Halves zip_lower_halves(FloatPair pair) {
  const __m256i odd = _mm256_slli_epi32(__m256i(pair.parts[1]), 16);
  return Halves(_mm256_blend_epi16(__m256i(pair.parts[0]), odd, 0xAA));
}

inline Halves zip_upper_halves(FloatPair pair) {
  const __m256i even = _mm256_srli_epi32(__m256i(pair.parts[0]), 16);
  return Halves(_mm256_blend_epi16(even, __m256i(pair.parts[1]), 0xAA));
}

inline FloatPair widen_float16(Raw raw) {
  return {{_mm256_cvtph_ps(low_half(raw)), _mm256_cvtph_ps(high_half(raw))}};
}

inline Raw narrow_float16(FloatPair wide) {
  return to_raw(_mm256_set_m128i(_mm256_cvtps_ph(wide.parts[1], _MM_FROUND_TO_NEAREST_INT),
                                 _mm256_cvtps_ph(wide.parts[0], _MM_FROUND_TO_NEAREST_INT)));
}

}  // namespace
}  // namespace symmem::detail::simd
