#pragma once

#include <immintrin.h>

#include "exec/cpu/simd/isa/x86.hpp"
#include "exec/cpu/simd/vector.hpp"

// Where a zero-masking intrinsic has a full mask, the plain one makes g++ 12 warn about its own
// header. The instruction is the same.
namespace symmem::detail::simd {
namespace {

inline __mmask64 first_bytes(std::size_t count) {
  return _bzhi_u64(~std::uint64_t{0}, static_cast<unsigned>(count));
}

// Masked-off bytes can still cost a miss on the next cache line, so tiny accesses stay narrow.
inline Raw load_partial(const std::byte* from, std::size_t bytes) {
  if (bytes > 16) return to_raw(_mm512_maskz_loadu_epi8(first_bytes(bytes), from));
  const __m128i low = _mm_maskz_loadu_epi8(static_cast<__mmask16>(first_bytes(bytes)), from);
  return to_raw(_mm512_zextsi128_si512(low));
}

inline void store_partial(std::byte* to, Raw raw, std::size_t bytes) {
  if (bytes > 16) return _mm512_mask_storeu_epi8(to, first_bytes(bytes), __m512i(raw));
  const __m128i low = _mm512_maskz_extracti32x4_epi32(0xF, __m512i(raw), 0);
  _mm_mask_storeu_epi8(to, static_cast<__mmask16>(first_bytes(bytes)), low);
}

inline void stream_line(std::byte* to, const Raw* line) {
  _mm512_stream_si512(reinterpret_cast<__m512i*>(to), __m512i(line[0]));
}

/// One shuffle moves the halves and merges them.
inline Halves zip_lower_halves(FloatPair pair) {
  const __m512i from = _mm512_set4_epi32(0x0D0C0000, 0x09080000, 0x05040000, 0x01000000);
  return Halves(_mm512_mask_shuffle_epi8(__m512i(pair.parts[0]), 0xCCCCCCCCCCCCCCCC,
                                         __m512i(pair.parts[1]), from));
}

inline Halves zip_upper_halves(FloatPair pair) {
  const __m512i from = _mm512_set4_epi32(0x0F0E, 0x0B0A, 0x0706, 0x0302);
  return Halves(_mm512_mask_shuffle_epi8(__m512i(pair.parts[1]), 0x3333333333333333,
                                         __m512i(pair.parts[0]), from));
}

inline FloatPair widen_float16(Raw raw) {
  const __m256i low = _mm512_maskz_extracti64x4_epi64(0xF, __m512i(raw), 0);
  const __m256i high = _mm512_maskz_extracti64x4_epi64(0xF, __m512i(raw), 1);
  return {{_mm512_maskz_cvtph_ps(0xFFFF, low), _mm512_maskz_cvtph_ps(0xFFFF, high)}};
}

inline Raw narrow_float16(FloatPair wide) {
  const __m256i low = _mm512_maskz_cvtps_ph(0xFFFF, wide.parts[0], _MM_FROUND_TO_NEAREST_INT);
  const __m256i high = _mm512_maskz_cvtps_ph(0xFFFF, wide.parts[1], _MM_FROUND_TO_NEAREST_INT);
  return to_raw(_mm512_maskz_inserti64x4(0xFF, _mm512_castsi256_si512(low), high, 1));
}

}  // namespace
}  // namespace symmem::detail::simd
