#pragma once

#include <array>
#include <complex>
#include <cstdint>
#include <type_traits>

#include <symmem/device/config.hpp>
#include <symmem/types.hpp>

// What a reduction does with each type, as it follows from the table of types.
namespace symmem::detail {

inline constexpr std::array kReduceOps = {ReduceOp::sum,    ReduceOp::avg,    ReduceOp::product,
                                          ReduceOp::min,    ReduceOp::max,    ReduceOp::bit_and,
                                          ReduceOp::bit_or, ReduceOp::bit_xor};

constexpr bool is_bitwise(ReduceOp op) noexcept {
  return op == ReduceOp::bit_and || op == ReduceOp::bit_or || op == ReduceOp::bit_xor;
}

constexpr bool has_operator(DataType type, ReduceOp op) noexcept {
  if (static_cast<std::size_t>(op) >= kReduceOps.size()) return false;
  switch (info_of(type).kind) {
    case TypeKind::invalid: break;
    case TypeKind::boolean: return op != ReduceOp::avg;
    case TypeKind::integer: return true;
    case TypeKind::floating: return !is_bitwise(op);
    case TypeKind::complex: return op == ReduceOp::sum || op == ReduceOp::avg;
  }
  return false;
}

/// The types that models compute in, which have kernels of their own and which the switch sums.
inline constexpr std::array kModelFloats = {DataType::float32, DataType::float16,
                                            DataType::bfloat16};

constexpr bool is_model_float(DataType type) noexcept {
  return type == kModelFloats[0] || type == kModelFloats[1] || type == kModelFloats[2];
}

/// Release 0.1 moved all but its eight types as bytes, so its programs may pair those with bytes.
constexpr bool may_pair_with_bytes(DataType type) noexcept {
  constexpr std::size_t kTypesOfRelease01 = 8;
  return static_cast<std::size_t>(type) >= kTypesOfRelease01 && size_of(type) != 0;
}

template <class T>
struct ScalarOf : std::type_identity<T> {};
template <class T>
struct ScalarOf<std::complex<T>> : std::type_identity<T> {};
template <>
struct ScalarOf<bool> : std::type_identity<std::uint8_t> {};

/// What the loops see of an element: a complex number is two reals, and a bool is a byte.
template <class T>
using Scalar = typename ScalarOf<T>::type;

/// Such a scalar has widen() and narrow(), and is combined in float32.
template <class T>
concept NarrowFloat = std::is_class_v<T>;

/// Calls `visit` with a value of the type's Scalar. The type must be valid.
template <class Visit>
SYMMEM_INLINE auto visit_scalar(DataType type, Visit visit) {
  switch (type) {
#define SYMMEM_ROW(name, T, ...) \
  case DataType::name: return visit(Scalar<T>{});
    SYMMEM_DATA_TYPES(SYMMEM_ROW)  // NOLINT(bugprone-branch-clone)
#undef SYMMEM_ROW
  }
  __builtin_unreachable();
}

constexpr DataType scalar_type(DataType type) noexcept {
  constexpr std::array kScalars = {
#define SYMMEM_ROW(name, T, ...) *kDataTypeOf<Scalar<T>>,
      SYMMEM_DATA_TYPES(SYMMEM_ROW)
#undef SYMMEM_ROW
  };
  return kScalars[static_cast<std::size_t>(type)];
}

/// The operator on the type's scalars. As in PyTorch, bools add with "or" and multiply with "and".
constexpr ReduceOp scalar_operator(DataType type, ReduceOp op) noexcept {
  if (info_of(type).kind != TypeKind::boolean) return op;
  return op == ReduceOp::sum ? ReduceOp::max : op == ReduceOp::product ? ReduceOp::min : op;
}

/// The type of a sum before it is rounded.
constexpr DataType accumulator_type(DataType type) noexcept {
  return is_floating(type) && size_of(type) < sizeof(float) ? DataType::float32 : type;
}

}  // namespace symmem::detail
