#pragma once

#include <cstdint>
#include <cstring>

#include <symmem/device/config.hpp>
#include <symmem/types.hpp>

// Conversions between float32 and the narrow formats. They round to nearest even, and give the NaN
// whose bits are all set but the sign. GPUs have instructions for them.
namespace symmem::detail {

struct Float8 {
  std::uint8_t bits;
};

template <class To, class From>
SYMMEM_INLINE To bits_as(const From& from) {
  To to{};
  memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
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

/// e4m3, which has no infinity: larger magnitudes give 448.
SYMMEM_INLINE void narrow(float first, float second, Float8* to) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  std::uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(first), "f"(second));
  memcpy(to, &pair, sizeof(pair));
#else
  to[0] = {static_cast<std::uint8_t>(round_to_format<3, 7, 7>(first, 0x7E))};
  to[1] = {static_cast<std::uint8_t>(round_to_format<3, 7, 7>(second, 0x7E))};
#endif
}

}  // namespace symmem::detail
