#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "protocol/call.hpp"
#include "protocol/conversions.hpp"

namespace symmem::detail {

/// Eight columns of a row, in float32: what one thread works on. As a T they fill sizeof(T) words.
struct FloatPack {
  static constexpr std::uint32_t kSize = 8;
  float values[kSize];

  template <class T>
  static SYMMEM_INLINE FloatPack from(const Words<sizeof(T)>& words) {
    T narrow_values[kSize];
    memcpy(narrow_values, &words, sizeof(words));
    return of([&](std::uint32_t i) { return widen(narrow_values[i]); });
  }

  template <class T>
  [[nodiscard]] SYMMEM_INLINE Words<sizeof(T)> to() const {
    T narrow_values[kSize];
    SYMMEM_UNROLL
    for (std::uint32_t i = 0; i < kSize; i += 2)
      narrow(values[i], values[i + 1], narrow_values + i);
    return bits_as<Words<sizeof(T)>>(narrow_values);
  }

  template <class Value>
  static SYMMEM_INLINE FloatPack of(Value value) {
    FloatPack result;
    SYMMEM_UNROLL
    for (std::uint32_t i = 0; i < kSize; ++i) result.values[i] = value(i);
    return result;
  }

  SYMMEM_INLINE FloatPack operator+(const FloatPack& other) const {
    return of([&](std::uint32_t i) { return values[i] + other.values[i]; });
  }
  SYMMEM_INLINE FloatPack operator*(const FloatPack& other) const {
    return of([&](std::uint32_t i) { return values[i] * other.values[i]; });
  }
  SYMMEM_INLINE FloatPack operator*(float factor) const {
    return of([&](std::uint32_t i) { return values[i] * factor; });
  }

  /// NaNs do not count.
  [[nodiscard]] SYMMEM_INLINE float largest_magnitude() const {
    float largest = 0;
    SYMMEM_UNROLL
    for (const float value : values) largest = fmaxf(largest, fabsf(value));
    return largest;
  }

  [[nodiscard]] SYMMEM_INLINE float total() const {
    return ((values[0] + values[1]) + (values[2] + values[3])) +
           ((values[4] + values[5]) + (values[6] + values[7]));
  }
};

// The pack at `column` of a row of T. Columns past the row's end read as zero, and are not
// written.

template <class T, class M>
SYMMEM_INLINE FloatPack load_pack(const M& machine, const std::byte* row, std::uint32_t column,
                                  std::uint32_t columns) {
  return FloatPack::from<T>(
      machine.template load<sizeof(T)>(row + column * sizeof(T), (columns - column) * sizeof(T)));
}

template <class T, class M>
SYMMEM_INLINE void store_pack(const M& machine, std::byte* row, std::uint32_t column,
                              std::uint32_t columns, const FloatPack& pack) {
  machine.store(row + column * sizeof(T), pack.to<T>(), (columns - column) * sizeof(T));
}

}  // namespace symmem::detail
