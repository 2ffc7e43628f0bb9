#pragma once

#include <type_traits>

#include <symmem/types.hpp>

#include "exec/cpu/simd/vector.hpp"

// The arithmetic of each operator, on vectors of T.
namespace symmem::detail::simd {
namespace {

/// Signed overflow is undefined even in vectors; the unsigned type wraps to the same bits.
template <class T>
using Wrapping = typename std::conditional_t<std::is_integral_v<T>, std::make_unsigned<T>,
                                             std::type_identity<T>>::type;

template <class T>
Vector<T> minimum(Vector<T> a, Vector<T> b) {
  if constexpr (std::is_floating_point_v<T>) {
    // The two orders differ only for two zeros or a NaN, and then give one operand each. Their OR
    // is -0 if either is, and a NaN if either is.
    return cast_to<T>(to_raw(a < b ? a : b) | to_raw(b < a ? b : a));
  } else {
    return a < b ? a : b;
  }
}

template <class T>
Vector<T> maximum(Vector<T> a, Vector<T> b) {
  if constexpr (std::is_floating_point_v<T>) {
    return -minimum<T>(-a, -b);
  } else {
    return a < b ? b : a;
  }
}

template <ReduceOp Op, class T>
Vector<T> combine(Vector<T> a, Vector<T> b) {
  if constexpr (Op == ReduceOp::sum || Op == ReduceOp::avg) {
    return cast_to<T>(cast_to<Wrapping<T>>(a) + cast_to<Wrapping<T>>(b));
  } else if constexpr (Op == ReduceOp::product) {
    return cast_to<T>(cast_to<Wrapping<T>>(a) * cast_to<Wrapping<T>>(b));
  } else if constexpr (Op == ReduceOp::min) {
    return minimum<T>(a, b);
  } else if constexpr (Op == ReduceOp::max) {
    return maximum<T>(a, b);
  } else if constexpr (Op == ReduceOp::bit_and) {
    return a & b;
  } else if constexpr (Op == ReduceOp::bit_or) {
    return a | b;
  } else {
    static_assert(Op == ReduceOp::bit_xor);
    return a ^ b;
  }
}

template <class T>
Vector<T> divide(Vector<T> sum, std::size_t count) {
  if constexpr (std::is_floating_point_v<T> || sizeof(T) == 8) {
    return sum / static_cast<T>(count);
  } else {
    // No level divides integers, but a quotient in a type with bits to spare truncates exactly.
    using Real = std::conditional_t<sizeof(T) <= 2, float, double>;
    T elements[kVectorBytes / sizeof(T)];
    std::memcpy(elements, &sum, sizeof(elements));
    for (T& element : elements)
      element = static_cast<T>(static_cast<Real>(element) / static_cast<Real>(count));
    std::memcpy(&sum, elements, sizeof(elements));
    return sum;
  }
}

}  // namespace
}  // namespace symmem::detail::simd
