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

/// Any narrow float, by its conversions. The compiler turns their loops into vector code.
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

using Halves = Vector<std::uint16_t>;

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

  /// Rounds in 16-bit elements, which serves both parts at once.
  static Raw narrow(Wide wide) {
    const auto even = cast_to<std::uint32_t>(wide.parts[0]);
    const auto odd = cast_to<std::uint32_t>(wide.parts[1]);
    const Halves kept = cast_to<std::uint16_t>(even >> 16 | (odd & kUpper));
    const Halves dropped = cast_to<std::uint16_t>((even & ~kUpper) | odd << 16);
    // An odd last bit tips a tie over the half-way mark, and changes no other case.
    const auto past_half = cast_to<std::int16_t>((dropped | (kept & 1)) ^ 0x8000);
    const Halves rounded = kept - cast_to<std::uint16_t>(past_half > 0);  // True is -1.
    // Truncation cannot hide a NaN: it is either a widened input or has the quiet bit.
    return with_canonical_nans(rounded, kept, kInfinity);
  }
};

}  // namespace
}  // namespace symmem::detail::simd
