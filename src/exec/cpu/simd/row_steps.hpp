#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#include "exec/cpu/simd/formats.hpp"
#include "exec/cpu/simd/row_loops.hpp"

// Walks rows in steps of kRowStep columns, whatever the width of a vector.
namespace symmem::detail::simd {
namespace {

constexpr std::size_t kStepVectors = kRowStep * sizeof(float) / kVectorBytes;

template <class Visit, std::size_t... kIndex>
[[gnu::always_inline]] inline void unroll(Visit visit, std::index_sequence<kIndex...>) {
  (visit(kIndex), ...);
}

template <std::size_t kCount, class Visit>
[[gnu::always_inline]] inline void unroll(Visit visit) {
  unroll(visit, std::make_index_sequence<kCount>{});
}

/// A step's columns in float32, in the order that FormatOf widens the row's type to.
struct Floats {
  Vector<float> parts[kStepVectors];

  template <class Part>
  static Floats of(Part part) {
    Floats result;
    unroll<kStepVectors>([&](std::size_t i) { result.parts[i] = part(i); });
    return result;
  }
  static Floats all(float value) {
    // Subtracting zero spreads the value, and keeps a zero's sign.
    return of([&](std::size_t) { return value - Vector<float>{}; });
  }
  static Floats load_kept(const float* from) {
    const auto* bytes = reinterpret_cast<const std::byte*>(from);
    return of([&](std::size_t i) { return load<Vector<float>>(bytes + i * kVectorBytes); });
  }
  void keep(float* to) const {
    auto* bytes = reinterpret_cast<std::byte*>(to);
    unroll<kStepVectors>([&](std::size_t i) { store(bytes + i * kVectorBytes, parts[i]); });
  }

  Floats operator+(const Floats& other) const {
    return of([&](std::size_t i) { return parts[i] + other.parts[i]; });
  }
  Floats operator*(const Floats& other) const {
    return of([&](std::size_t i) { return parts[i] * other.parts[i]; });
  }
  Floats operator*(float factor) const {
    return of([&](std::size_t i) { return parts[i] * factor; });
  }
};

/// What a store does with a NaN. One that is kept must have the payload of an element, or none.
enum class Nans : bool { canonical, kept };

/// A step of rows whose type is T. The last may lack columns, which read as zero.
template <class T, bool kIsWhole>
struct Step {
  std::size_t first;
  std::size_t count;

  /// From a row of U, which is T or float.
  template <class U = T>
  [[nodiscard]] Floats read(const std::byte* row) const {
    const std::byte* from = row + first * sizeof(U);
    std::byte padded[kRowStep * sizeof(U)];
    if constexpr (!kIsWhole) {
      std::memset(padded, 0, sizeof(padded));
      from = static_cast<std::byte*>(std::memcpy(padded, from, count * sizeof(U)));
    }
    Floats values;
    unroll<kStepVectors / 2>([&](std::size_t i) {
      const FloatPair pair = read_pair<U>(from + i * kPairColumns * sizeof(U));
      values.parts[2 * i] = pair.parts[0];
      values.parts[2 * i + 1] = pair.parts[1];
    });
    return values;
  }

  /// To a row of U, which is T, float or Float8E4M3.
  template <class U = T, Nans kNans = Nans::canonical>
  void write(std::byte* row, const Floats& values) const {
    std::byte padded[kRowStep * sizeof(U)];
    std::byte* to = kIsWhole ? row + first * sizeof(U) : padded;
    unroll<kStepVectors / 2>([&](std::size_t i) {
      write_pair<U, kNans>(to + i * kPairColumns * sizeof(U),
                           {{values.parts[2 * i], values.parts[2 * i + 1]}});
    });
    if constexpr (!kIsWhole) std::memcpy(row + first * sizeof(U), padded, count * sizeof(U));
  }

 private:
  static constexpr std::size_t kPairColumns = sizeof(FloatPair) / sizeof(float);
  static constexpr bool kEvenAndOdd = std::is_same_v<T, BFloat16>;

  template <class U>
  static FloatPair read_pair(const std::byte* from) {
    if constexpr (std::is_same_v<U, float>) {
      const auto low = load<Vector<float>>(from);
      const auto high = load<Vector<float>>(from + kVectorBytes);
      if constexpr (kEvenAndOdd) return {{alternate<0>(low, high), alternate<1>(low, high)}};
      return {{low, high}};
    } else {
      return FormatOf<U>::widen(load<Raw>(from));
    }
  }

  template <class U, Nans kNans>
  static void write_pair(std::byte* to, FloatPair pair) {
    const auto [a, b] = pair.parts;
    if constexpr (std::is_same_v<U, float>) {
      if constexpr (kEvenAndOdd) pair = {{interleave<0>(a, b), interleave<1>(a, b)}};
      unroll<2>([&](std::size_t i) {
        store(to + i * kVectorBytes, kNans == Nans::kept
                                         ? to_raw(pair.parts[i])
                                         : FormatOf<float>::narrow({{pair.parts[i]}}));
      });
    } else if constexpr (std::is_same_v<U, Float8E4M3>) {
      const Vector<std::uint32_t> first_codes = FormatOf<U>::round(a);
      const Vector<std::uint32_t> second_codes = FormatOf<U>::round(b);
      const Halves codes = kEvenAndOdd ? cast_to<std::uint16_t>(first_codes | second_codes << 16)
                                       : low_halves(first_codes, second_codes);
      store(to, __builtin_convertvector(codes, Vector<std::uint8_t, kPairColumns>));
    } else if constexpr (std::is_same_v<U, BFloat16> && kNans == Nans::kept) {
      store(to, FormatOf<U>::round(pair));
    } else {
      store(to, FormatOf<U>::narrow(pair));
    }
  }
};

/// The columns between two rounds of prefetches.
constexpr std::size_t kRowStretch = 4 * kRowStep;

/// Calls `fetch(column)` at the start of each whole stretch.
template <class T, class Fetch, class Visit>
[[gnu::always_inline]] inline void for_each_step(std::size_t columns, Fetch fetch, Visit visit) {
  std::size_t first = 0;
  while (columns - first >= kRowStep) {
    const bool is_whole = columns - first >= kRowStretch;
    const std::size_t end = first + (is_whole ? kRowStretch : kRowStep);
    if (is_whole) fetch(first);
    do {
      visit(Step<T, true>{first, kRowStep});
    } while ((first += kRowStep) != end);
  }
  if (first != columns) visit(Step<T, false>{first, columns - first});
}

}  // namespace
}  // namespace symmem::detail::simd
