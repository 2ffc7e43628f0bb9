#pragma once

#include <cstdint>
#include <cstring>

#include <symmem/device/config.hpp>
#include <symmem/types.hpp>

// Conversions between float32 and the narrow formats. They round to nearest even, and give the NaN
// whose bits are all set but the sign. GPUs have instructions for them.
namespace symmem::detail {

/// std::bit_cast, which kernels cannot call.
template <class To, class From>
SYMMEM_INLINE To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

/// For a format with those mantissa bits and that bias, whose sign is `kSignBit`. Magnitudes that
/// round past `largest` give it.
template <int kMantissa, int kBias, int kSignBit>
SYMMEM_INLINE std::uint32_t round_to_format(float value, std::uint32_t largest) {
  constexpr int kDropped = 23 - kMantissa;
  const auto bits = bits_as<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7FFFFFFF;
  // Adding this leaves a subnormal result, rounded, in the low bits.
  constexpr std::uint32_t kAligner = (127 - kBias + kDropped + 1) << 23;
  const std::uint32_t subnormal =
      bits_as<std::uint32_t>(bits_as<float>(magnitude) + bits_as<float>(+kAligner)) - kAligner;
  const std::uint32_t normal = (magnitude - ((127 - kBias) << 23) + (1 << (kDropped - 1)) - 1 +
                                (magnitude >> kDropped & 1)) >>
                               kDropped;
  const std::uint32_t rounded = magnitude < (128 - kBias) << 23 ? subnormal : normal;
  const std::uint32_t result = (bits >> 31) << kSignBit | (rounded < largest ? rounded : largest);
  return magnitude > 0x7F800000 ? (1U << kSignBit) - 1 : result;
}

SYMMEM_INLINE float widen(float value) {
  return value;
}

SYMMEM_INLINE float widen(BFloat16 value) {
  return bits_as<float>(std::uint32_t{value.bits} << 16);
}

SYMMEM_INLINE float widen(Float16 value) {
#ifdef __CUDA_ARCH__
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
#else
  const std::uint32_t magnitude = value.bits & 0x7FFF;
  const std::uint32_t rebias = magnitude >= 0x7C00 ? 224 : 112;
  const auto subnormal = bits_as<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  const std::uint32_t bits = magnitude < 0x400 ? subnormal : (magnitude << 13) + (rebias << 23);
  return bits_as<float>(bits | (value.bits & 0x8000U) << 16);
#endif
}

SYMMEM_INLINE float widen(Float8E5M2 value) {
  return widen(Float16{static_cast<std::uint16_t>(value.bits << 8)});
}

/// As a float16 its exponent is 8 too small, subnormals included.
SYMMEM_INLINE float widen(Float8E4M3 value) {
  const std::uint32_t magnitude = value.bits & 0x7F;
  const std::uint32_t half =
      magnitude == 0x7F ? 0x7FFF : (value.bits & 0x80U) << 8 | magnitude << 7;
  return widen(Float16{static_cast<std::uint16_t>(half)}) * 0x1p8F;
}

SYMMEM_INLINE void narrow(float first, float second, float* to) {
  const auto canonical = [](float value) {
    return (bits_as<std::uint32_t>(value) & 0x7FFFFFFF) > 0x7F800000 ? bits_as<float>(0x7FFFFFFF)
                                                                     : value;
  };
  to[0] = canonical(first);
  to[1] = canonical(second);
}

SYMMEM_INLINE void narrow(float first, float second, BFloat16* to) {
#ifdef __CUDA_ARCH__
  std::uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  memcpy(to, &pair, sizeof(pair));
#else
  const auto round = [](float value) {
    const auto bits = bits_as<std::uint32_t>(value);
    const std::uint32_t rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    return BFloat16{
        static_cast<std::uint16_t>((bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FFF : rounded)};
  };
  to[0] = round(first);
  to[1] = round(second);
#endif
}

SYMMEM_INLINE void narrow(float first, float second, Float16* to) {
#ifdef __CUDA_ARCH__
  std::uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  memcpy(to, &pair, sizeof(pair));
#else
  to[0] = {static_cast<std::uint16_t>(round_to_format<10, 15, 15>(first, 0x7C00))};
  to[1] = {static_cast<std::uint16_t>(round_to_format<10, 15, 15>(second, 0x7C00))};
#endif
}

/// Saturates: larger magnitudes, infinity too, give 448.
SYMMEM_INLINE void narrow(float first, float second, Float8E4M3* to) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  std::uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(first), "f"(second));
  memcpy(to, &pair, sizeof(pair));
#else
  to[0] = {static_cast<std::uint8_t>(round_to_format<3, 7, 7>(first, 0x7E))};
  to[1] = {static_cast<std::uint8_t>(round_to_format<3, 7, 7>(second, 0x7E))};
#endif
}

/// Saturates likewise, at 57344.
SYMMEM_INLINE void narrow(float first, float second, Float8E5M2* to) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  std::uint16_t pair;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(first), "f"(second));
  memcpy(to, &pair, sizeof(pair));
#else
  to[0] = {static_cast<std::uint8_t>(round_to_format<2, 15, 7>(first, 0x7B))};
  to[1] = {static_cast<std::uint8_t>(round_to_format<2, 15, 7>(second, 0x7B))};
#endif
}

}  // namespace symmem::detail
