#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

// The compiler's own vector types, as wide as the level being built. See level.cpp for why all that
// it includes lies in an unnamed namespace.
namespace symmem::detail::simd {
namespace {

#if defined(SYMMEM_SIMD_AVX512)
constexpr std::size_t kVectorBytes = 64;
#elif defined(SYMMEM_SIMD_AVX2)
constexpr std::size_t kVectorBytes = 32;
#else
constexpr std::size_t kVectorBytes = 16;
#endif

constexpr std::size_t kLineBytes = 64;
constexpr std::size_t kVectorsPerLine = kLineBytes / kVectorBytes;

template <class T, std::size_t Size>
struct VectorOf {
  using Type [[gnu::vector_size(Size)]] = T;
};
template <class T, std::size_t Size = kVectorBytes>
using Vector = typename VectorOf<T, Size>::Type;

/// Elements as they lie in memory, whatever their type.
using Raw = Vector<std::uint64_t>;

/// One Raw of 16-bit floats, widened. How the elements are dealt to the parts is the format's
/// choice.
struct FloatPair {
  Vector<float> parts[2];
};

template <class T, class From>
[[gnu::always_inline]] inline Vector<T> cast_to(From vector) {
  return std::bit_cast<Vector<T>>(vector);
}

template <class From>
[[gnu::always_inline]] inline Raw to_raw(From vector) {
  return std::bit_cast<Raw>(vector);
}

template <std::size_t kFirst, class V, std::size_t... kLane>
[[gnu::always_inline]] inline V alternate(V low, V high, std::index_sequence<kLane...>) {
  return __builtin_shufflevector(low, high, (2 * kLane + kFirst)...);
}

/// The even (0) or odd (1) elements of two vectors in a row.
template <std::size_t kFirst, class V>
[[gnu::always_inline]] inline V alternate(V low, V high) {
  return alternate<kFirst>(low, high, std::make_index_sequence<sizeof(V) / sizeof(low[0])>{});
}

template <std::size_t kHalf, class V, std::size_t... kLane>
[[gnu::always_inline]] inline V interleave(V even, V odd, std::index_sequence<kLane...>) {
  constexpr std::size_t kLanes = sizeof...(kLane);
  return __builtin_shufflevector(even, odd, ((kHalf * kLanes + kLane) / 2 + kLane % 2 * kLanes)...);
}

/// Undoes alternate(): gives the low (0) or the high (1) vector.
template <std::size_t kHalf, class V>
[[gnu::always_inline]] inline V interleave(V even, V odd) {
  return interleave<kHalf>(even, odd, std::make_index_sequence<sizeof(V) / sizeof(even[0])>{});
}

using Halves = Vector<std::uint16_t>;

/// The low 16 bits of each element of two vectors in a row.
[[gnu::always_inline]] inline Halves low_halves(Vector<std::uint32_t> low,
                                                Vector<std::uint32_t> high) {
  return alternate<0>(cast_to<std::uint16_t>(low), cast_to<std::uint16_t>(high));
}

template <class T>
[[gnu::always_inline]] inline T load(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

template <class T>
[[gnu::always_inline]] inline void store(std::byte* to, T value) {
  std::memcpy(to, &value, sizeof(T));
}

}  // namespace
}  // namespace symmem::detail::simd
