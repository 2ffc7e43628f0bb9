#pragma once

#include <limits>
#include <type_traits>

#include "exec/cpu/simd/isa.hpp"
#include "protocol/conversions.hpp"
#include "support/arithmetic.hpp"

// A format widens stored elements to the type that they are combined in, and narrows the result.
// Narrowing makes every NaN the same one, since instruction sets propagate payloads differently.
namespace symmem::detail::simd {
namespace {

/// Elements that are combined in the type that they are stored in.
template <class T>
struct FormatOf {
  using Number = T;
  struct Wide {
    Vector<T> parts[1];
  };

  static Wide widen(Raw raw) { return {{cast_to<T>(raw)}}; }

  static Raw narrow(Wide wide) {
    const Vector<T> value = wide.parts[0];
    if constexpr (std::is_floating_point_v<T>) {
      using Bits = std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>;
      constexpr Bits kNan = std::numeric_limits<Bits>::max();
      return to_raw(value != value ? kNan : cast_to<Bits>(value));
    } else {
      return to_raw(value);
    }
  }
};

/// A narrow float that has no format below, by its scalar conversions.
template <NarrowFloat T>
struct FormatOf<T> {
  using Number = float;
  struct Wide {
    Vector<float> parts[sizeof(float) / sizeof(T)];
  };
  static constexpr std::size_t kCount = kVectorBytes / sizeof(T);

  [[gnu::flatten, gnu::noinline]] static Wide widen(Raw raw) {
    T elements[kCount];
    float values[kCount];
    std::memcpy(elements, &raw, sizeof(raw));
    for (std::size_t i = 0; i < kCount; ++i) values[i] = detail::widen(elements[i]);
    return bits_as<Wide>(values);
  }

  [[gnu::flatten, gnu::noinline]] static Raw narrow(Wide wide) {
    T elements[kCount];
    float values[kCount];
    std::memcpy(values, &wide, sizeof(wide));
    for (std::size_t i = 0; i < kCount; i += 2)
      detail::narrow(values[i], values[i + 1], elements + i);
    return bits_as<Raw>(elements);
  }
};

/// `result`, but with the canonical NaN wherever the 16-bit float in `probe` is a NaN.
inline Raw with_canonical_nans(Halves result, Halves probe, std::int16_t infinity) {
  constexpr std::uint16_t kNan = 0x7FFF;
  return to_raw(cast_to<std::int16_t>(probe & 0x7FFF) > infinity ? kNan : result);
}

template <>
struct FormatOf<Float16> {
  using Number = float;
  using Wide = FloatPair;
  static constexpr std::int16_t kInfinity = 0x7C00;

  static Wide widen(Raw raw) { return widen_float16(raw); }

  static Raw narrow(Wide wide) {
    const Halves rounded = cast_to<std::uint16_t>(narrow_float16(wide));
    return with_canonical_nans(rounded, rounded, kInfinity);
  }
};

/// A bfloat16 is the upper half of a float32, so the even elements widen with a shift and the odd
/// ones with a mask: no shuffles. The conversion instructions are no use, as they flush subnormals.
template <>
struct FormatOf<BFloat16> {
  using Number = float;
  using Wide = FloatPair;
  static constexpr std::int16_t kInfinity = 0x7F80;
  static constexpr std::uint32_t kUpper = 0xFFFF0000;

  static Wide widen(Raw raw) {
    const auto pairs = cast_to<std::uint32_t>(raw);
    return {{cast_to<float>(pairs << 16), cast_to<float>(pairs & kUpper)}};
  }

  /// Rounds in 16-bit elements, which serves both parts at once. A NaN survives only if its lower
  /// half is zero.
  static Halves round(Wide wide) {
    const Halves kept = zip_upper_halves(wide);
    // An odd last bit tips a tie over the half-way mark, and changes no other case.
    const Halves tipped = zip_lower_halves(wide) | (kept & 1);
    // Only AVX-512 compares unsigned numbers and adds under a mask. Elsewhere, true is -1.
    if constexpr (kVectorBytes == 64) return tipped > 0x8000 ? kept + 1 : kept;
    return kept - cast_to<std::uint16_t>(cast_to<std::int16_t>(tipped ^ 0x8000) > 0);
  }

  /// Truncation cannot hide a NaN: it is either a widened input or has the quiet bit.
  static Raw narrow(Wide wide) {
    return with_canonical_nans(round(wide), zip_upper_halves(wide), kInfinity);
  }
};

/// An 8-bit float with those mantissa bits and that bias, which saturates at `kLargest`. Its even
/// and its odd elements each widen by way of float16.
template <int kMantissa, int kBias, int kLargest>
struct Float8Format {
  using Number = float;
  struct Wide {
    Vector<float> parts[4];
  };

  [[gnu::always_inline]] static Wide widen(Raw raw) {
    const Halves pairs = cast_to<std::uint16_t>(raw);
    const FloatPair even = widen_upper_bytes(pairs << 8);
    const FloatPair odd = widen_upper_bytes(pairs & 0xFF00);
    return {{even.parts[0], even.parts[1], odd.parts[0], odd.parts[1]}};
  }

  [[gnu::always_inline]] static Raw narrow(Wide wide) {
    return to_raw(low_halves(round(wide.parts[0]) | round(wide.parts[2]) << 8,
                             round(wide.parts[1]) | round(wide.parts[3]) << 8));
  }

  /// Gives each value's byte.
  [[gnu::always_inline]] static Vector<std::uint32_t> round(Vector<float> value) {
    constexpr int kDropped = 23 - kMantissa;
    constexpr std::int32_t kInfinity = 0x7F800000;
    constexpr std::int32_t kLeastNormal = (128 - kBias) << 23;
    constexpr auto kLimit = std::bit_cast<std::int32_t>(float{kLargest});
    const auto magnitude = cast_to<std::int32_t>(value) & 0x7FFFFFFF;
    const auto limited = magnitude < kLimit ? magnitude : kLimit;
    const auto exponent = (limited > kLeastNormal ? limited : kLeastNormal) & kInfinity;
    // The last place of this is the result's, so the adder does the rounding.
    const auto aligner = exponent + (kDropped << 23);
    const auto places =
        cast_to<std::int32_t>(cast_to<float>(limited) + cast_to<float>(aligner)) - aligner;
    const auto code = (places + ((exponent - kLeastNormal) >> kDropped)) |
                      (cast_to<std::int32_t>(value) >> 24 & 0x80);
    return cast_to<std::uint32_t>(magnitude > kInfinity ? 0x7F : code);
  }

 private:
  [[gnu::always_inline]] static FloatPair widen_upper_bytes(Halves upper) {
    if constexpr (kMantissa == 2) return widen_float16(to_raw(upper));
    // With four bits of exponent, that of a float16 is 8 too small, subnormals included.
    const auto shifted = cast_to<std::uint16_t>(cast_to<std::int16_t>(upper) >> 1) & 0xBF80;
    const FloatPair small = widen_float16(to_raw((shifted & 0x3F80) == 0x3F80 ? 0x7FFF : shifted));
    return {{small.parts[0] * 0x1p8F, small.parts[1] * 0x1p8F}};
  }
};

template <>
struct FormatOf<Float8E4M3> : Float8Format<3, 7, 448> {};
template <>
struct FormatOf<Float8E5M2> : Float8Format<2, 15, 57344> {};

}  // namespace
}  // namespace symmem::detail::simd
