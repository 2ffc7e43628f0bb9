#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include <symmem/types.hpp>

#include "protocol/small_floats.hpp"

// Reductions of eight bytes at a time: start() with rank 0's, add() each later rank's, finish().
namespace symmem::detail {

/// The elements of one word, each in the type that it is accumulated in.
template <class T>
struct Elements {
  static constexpr bool kHalf = std::is_same_v<T, Float16> || std::is_same_v<T, BFloat16>;
  static constexpr int kCount = sizeof(std::uint64_t) / sizeof(T);
  using Wide = std::conditional_t<kHalf, float, T>;

  __device__ __forceinline__ static Elements widen(std::uint64_t word) {
    if constexpr (kHalf) {
      Elements wide;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        wide.values[i] = detail::widen(T{static_cast<std::uint16_t>(word >> (16 * i))});
      }
      return wide;
    } else {
      return bits_as<Elements>(word);
    }
  }

  /// Rounds to nearest even. The conversions give the canonical NaN by themselves.
  __device__ __forceinline__ std::uint64_t narrow() const {
    if constexpr (kHalf) {
      T rounded[kCount];
      detail::narrow(values[0], values[1], rounded);
      detail::narrow(values[2], values[3], rounded + 2);
      return bits_as<std::uint64_t>(rounded);
    } else {
      Elements result = *this;
      if constexpr (std::is_floating_point_v<T>) {
        constexpr std::uint64_t kCanonicalNan = ~std::uint64_t{0} >> (65 - 8 * sizeof(T));
#pragma unroll
        for (T& value : result.values) value = isnan(value) ? bits_as<T>(+kCanonicalNan) : value;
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
      default: return static_cast<T>(static_cast<Unsigned>(a) + static_cast<Unsigned>(b));
    }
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
    std::uint64_t words[2];
  };
  static constexpr bool kUnrolled = false;

  __device__ AnyReduction(DataType type, ReduceOp op, int ranks)
      : type_(type), op_(op), ranks_(ranks) {}

  __device__ int element_bytes() const {
    return visit(type_, [](auto zero) { return static_cast<int>(sizeof(zero)); });
  }
  __device__ Accumulator start(std::uint64_t word) const { return start(type_, word); }
  __device__ Accumulator add(Accumulator total, std::uint64_t word) const {
    return add(type_, op_, total, word);
  }
  __device__ std::uint64_t finish(Accumulator total) const {
    return finish(type_, op_ == ReduceOp::avg ? ranks_ : 1, total);
  }

 private:
  template <class Visitor>
  __device__ __forceinline__ static auto visit(DataType type, Visitor visitor) {
    switch (type) {
      case DataType::float32: return visitor(float{});
      case DataType::float64: return visitor(double{});
      case DataType::float16: return visitor(Float16{});
      case DataType::bfloat16: return visitor(BFloat16{});
      case DataType::int8: return visitor(std::int8_t{});
      case DataType::uint8: return visitor(std::uint8_t{});
      case DataType::int32: return visitor(std::int32_t{});
      default: return visitor(std::int64_t{});
    }
  }

  __device__ __noinline__ static Accumulator start(DataType type, std::uint64_t word) {
    return visit(type, [&](auto zero) {
      return bits_as<Accumulator>(Elements<decltype(zero)>::widen(word));
    });
  }

  __device__ __noinline__ static Accumulator add(DataType type, ReduceOp op, Accumulator total,
                                                 std::uint64_t word) {
    return visit(type, [&](auto zero) {
      return bits_as<Accumulator>(combine(op, bits_as<Elements<decltype(zero)>>(total), word));
    });
  }

  __device__ __noinline__ static std::uint64_t finish(DataType type, int divisor,
                                                      Accumulator total) {
    return visit(type, [&](auto zero) {
      using Typed = Elements<decltype(zero)>;
      auto elements = bits_as<Typed>(total);
      if (divisor != 1) {
#pragma unroll
        for (auto& value : elements.values) value /= static_cast<typename Typed::Wide>(divisor);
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
