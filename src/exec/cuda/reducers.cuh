#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include <symmem/device/packets.hpp>
#include <symmem/types.hpp>

#include "protocol/conversions.hpp"
#include "support/arithmetic.hpp"

// Reductions of eight bytes at a time: start() with rank 0's, add() each later rank's, finish().
namespace symmem::detail {

/// The elements of one word, each in the type that it is accumulated in.
template <class T>
struct Elements {
  static constexpr int kCount = sizeof(std::uint64_t) / sizeof(T);
  using Wide = std::conditional_t<NarrowFloat<T>, float, T>;

  __device__ __forceinline__ static Elements widen(std::uint64_t word) {
    if constexpr (NarrowFloat<T>) {
      Elements wide;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        wide.values[i] =
            detail::widen(T{static_cast<decltype(T::bits)>(word >> (8 * sizeof(T) * i))});
      }
      return wide;
    } else {
      return bits_as<Elements>(word);
    }
  }

  /// Rounds to nearest even. The conversions give the canonical NaN by themselves.
  __device__ __forceinline__ std::uint64_t narrow() const {
    if constexpr (NarrowFloat<T>) {
      T rounded[kCount];
#pragma unroll
      for (int i = 0; i < kCount; i += 2) detail::narrow(values[i], values[i + 1], rounded + i);
      return bits_as<std::uint64_t>(rounded);
    } else {
      Elements result = *this;
      if constexpr (std::is_floating_point_v<T>) {
        using Bits = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;
#pragma unroll
        for (T& value : result.values) value = isnan(value) ? bits_as<T>(~Bits{0} >> 1) : value;
      }
      return bits_as<std::uint64_t>(result);
    }
  }

  Wide values[kCount];
};

template <class T>
__device__ __forceinline__ T combine(ReduceOp op, T a, T b) {
  if constexpr (std::is_floating_point_v<T>) {
    if (op == ReduceOp::product) return a * b;
    if (op != ReduceOp::min && op != ReduceOp::max) return a + b;
    if (isnan(a) || isnan(b)) return a + b;
    const bool a_is_less = a == b ? signbit(a) : a < b;
    return a_is_less == (op == ReduceOp::min) ? a : b;
  } else {
    using Unsigned = std::conditional_t<sizeof(T) == 8, std::uint64_t, std::uint32_t>;
    switch (op) {
      case ReduceOp::product:
        return static_cast<T>(static_cast<Unsigned>(a) * static_cast<Unsigned>(b));
      case ReduceOp::min: return a < b ? a : b;
      case ReduceOp::max: return a < b ? b : a;
      case ReduceOp::bit_and: return a & b;
      case ReduceOp::bit_or: return a | b;
      case ReduceOp::bit_xor: return a ^ b;
      case ReduceOp::sum:
      case ReduceOp::avg: break;
    }
    return static_cast<T>(static_cast<Unsigned>(a) + static_cast<Unsigned>(b));
  }
}

template <class T>
__device__ __forceinline__ Elements<T> combine(ReduceOp op, Elements<T> total, std::uint64_t word) {
  const Elements<T> next = Elements<T>::widen(word);
#pragma unroll
  for (int i = 0; i < Elements<T>::kCount; ++i) {
    total.values[i] = combine(op, total.values[i], next.values[i]);
  }
  return total;
}

/// The hot case, specialised at compile time.
template <class T>
struct FloatSum {
  using Element = T;
  using Accumulator = Elements<T>;
  static constexpr bool kUnrolled = true;
  using Form = device::Marked;

  __device__ FloatSum(DataType, ReduceOp, int) {}
  __device__ int element_bytes() const { return sizeof(T); }
  __device__ Accumulator start(std::uint64_t word) const { return Accumulator::widen(word); }
  __device__ Accumulator add(Accumulator total, std::uint64_t word) const {
    return combine(ReduceOp::sum, total, word);
  }
  __device__ std::uint64_t finish(Accumulator total) const { return total.narrow(); }
};

/// Every other type and operator, chosen at run time to keep the binary small.
class AnyReduction {
 public:
  struct Accumulator {
    std::uint64_t words[4];
  };
  static constexpr bool kUnrolled = false;
  using Form = device::Flagged;

  __device__ AnyReduction(DataType type, ReduceOp op, int ranks)
      : type_(type), op_(op), ranks_(ranks) {}

  __device__ int element_bytes() const {
    return visit_scalar(type_, [](auto zero) { return static_cast<int>(sizeof(zero)); });
  }
  __device__ Accumulator start(std::uint64_t word) const { return start(type_, word); }
  __device__ Accumulator add(Accumulator total, std::uint64_t word) const {
    return add(type_, op_, total, word);
  }
  __device__ std::uint64_t finish(Accumulator total) const {
    return finish(type_, op_ == ReduceOp::avg ? ranks_ : 1, total);
  }

 private:
  /// An Accumulator has room for the elements of any type.
  template <class T>
  __device__ __forceinline__ static Accumulator erase_type(const Elements<T>& elements) {
    static_assert(sizeof(elements) <= sizeof(Accumulator));
    Accumulator total{};
    memcpy(&total, &elements, sizeof(elements));
    return total;
  }

  template <class T>
  __device__ __forceinline__ static Elements<T> elements_of(const Accumulator& total) {
    Elements<T> elements;
    memcpy(&elements, &total, sizeof(elements));
    return elements;
  }

  __device__ __noinline__ static Accumulator start(DataType type, std::uint64_t word) {
    return visit_scalar(type, [&]<class T>(T) { return erase_type(Elements<T>::widen(word)); });
  }

  __device__ __noinline__ static Accumulator add(DataType type, ReduceOp op, Accumulator total,
                                                 std::uint64_t word) {
    return visit_scalar(
        type, [&]<class T>(T) { return erase_type(combine(op, elements_of<T>(total), word)); });
  }

  __device__ __noinline__ static std::uint64_t finish(DataType type, int divisor,
                                                      Accumulator total) {
    return visit_scalar(type, [&]<class T>(T) {
      Elements<T> elements = elements_of<T>(total);
      if (divisor != 1) {
#pragma unroll
        for (auto& value : elements.values)
          value /= static_cast<typename Elements<T>::Wide>(divisor);
      }
      return elements.narrow();
    });
  }

  DataType type_;
  ReduceOp op_;
  int ranks_;
};

/// Moves bytes through the reduction loops unchanged, from a single source.
struct Passthrough {
  using Accumulator = std::uint64_t;

  __device__ explicit Passthrough(int element) : bytes(element) {}
  __device__ Passthrough(DataType, ReduceOp, int) : bytes(1) {}
  __device__ int element_bytes() const { return bytes; }
  __device__ Accumulator start(std::uint64_t word) const { return word; }
  __device__ Accumulator add(Accumulator total, std::uint64_t) const { return total; }
  __device__ std::uint64_t finish(Accumulator total) const { return total; }

  int bytes;
};

}  // namespace symmem::detail
