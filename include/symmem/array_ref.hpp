#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <type_traits>
#include <utility>

#include <symmem/export.hpp>
#include <symmem/types.hpp>

// The operands of operations: elements, symmetric or ordinary, that they do not own.
namespace symmem {
namespace detail {

template <class Array>
using ElementOf =
    std::remove_const_t<std::remove_pointer_t<decltype(std::declval<Array&>().data())>>;

template <class Array, class Void>
concept ArrayOf = requires(Array& array, Void* data, std::size_t count) {
  data = array.data();
  count = array.size();
  requires std::is_trivially_copyable_v<ElementOf<Array>>;
};

template <class Array, class Void>
concept NumbersOf = ArrayOf<Array, Void> && kDataTypeOf<ElementOf<Array>>
.has_value();

SYMMEM_API void check_tile(std::size_t start, std::size_t count, std::size_t size,
                           const char* what);

}  // namespace detail

/// Contiguous numbers. Made implicitly from a Buffer, std::vector, std::array or std::span.
template <class Void>
struct BasicArrayRef {
  /// No elements, for an operand that this rank does not have.
  BasicArrayRef() = default;

  BasicArrayRef(Void* first, std::size_t elements, DataType element_type) noexcept
      : data(first), count(elements), type(element_type) {}

  template <detail::NumbersOf<Void> Array>
  BasicArrayRef(Array&& array) noexcept  // NOLINT(bugprone-forwarding-reference-overload)
      : BasicArrayRef(array.data(), array.size(), *kDataTypeOf<detail::ElementOf<Array>>) {
    if constexpr (requires { device = array.device(); }) device = array.device();
  }

  template <std::same_as<const void> Const>
  operator BasicArrayRef<Const>() const noexcept {
    BasicArrayRef<const void> constant(data, count, type);
    constant.device = device;
    return constant;
  }

  Void* data = nullptr;
  std::size_t count = 0;
  DataType type = DataType::uint8;
  /// Where the memory is, if known.
  std::optional<Device> device;
};

using ArrayRef = BasicArrayRef<void>;
using ConstArrayRef = BasicArrayRef<const void>;

/// What operations that only move data take: an ArrayRef, or an array of any other plain type, as
/// bytes.
template <class Void>
struct BasicDataRef : BasicArrayRef<Void> {
  BasicDataRef() = default;

  BasicDataRef(Void* first, std::size_t elements, DataType element_type) noexcept
      : BasicArrayRef<Void>(first, elements, element_type) {}

  template <class Other>
  requires std::is_convertible_v<Other*, Void*> BasicDataRef(const BasicArrayRef<Other>& array)
  noexcept : BasicDataRef(array.data, array.count, array.type) { this->device = array.device; }

  template <detail::ArrayOf<Void> Array, class T = detail::ElementOf<Array>>
  BasicDataRef(Array&& array) noexcept  // NOLINT(bugprone-forwarding-reference-overload)
      : BasicDataRef(array.data(), array.size() * (kDataTypeOf<T> ? 1 : sizeof(T)),
                     kDataTypeOf<T>.value_or(DataType::uint8)) {
    if constexpr (requires { this->device = array.device(); }) this->device = array.device();
  }
};

using DataRef = BasicDataRef<void>;
using ConstDataRef = BasicDataRef<const void>;

enum class Axis : std::uint8_t { rows, columns };

/// Rows of `columns` elements that start `stride` elements apart, from the start of `array`.
template <class Void>
struct BasicMatrixRef {
  /// No elements, for an operand that this rank does not have.
  BasicMatrixRef() = default;

  BasicMatrixRef(BasicArrayRef<Void> elements, std::size_t row_count, std::size_t column_count,
                 std::optional<std::size_t> row_stride = std::nullopt) noexcept
      : array(elements),
        rows(row_count),
        columns(column_count),
        stride(row_stride.value_or(column_count)) {}

  template <std::same_as<const void> Const>
  operator BasicMatrixRef<Const>() const noexcept {
    return {array, rows, columns, stride};
  }

  /// The part that starts at (`row`, `column`). Throws if it passes an edge.
  [[nodiscard]] BasicMatrixRef tile(std::size_t row, std::size_t column, std::size_t row_count,
                                    std::size_t column_count) const {
    detail::check_tile(row, row_count, rows, "rows");
    detail::check_tile(column, column_count, columns, "columns");
    BasicMatrixRef part(array, row_count, column_count, stride);
    if (row_count == 0 || column_count == 0) return part;
    const std::size_t skipped = row * stride + column;
    detail::check_tile(skipped, 1, array.count, "elements");
    using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
    part.array.data = static_cast<Byte*>(array.data) + skipped * size_of(array.type);
    part.array.count -= skipped;
    return part;
  }

  BasicArrayRef<Void> array;
  std::size_t rows = 0;
  std::size_t columns = 0;
  std::size_t stride = 0;
};

using MatrixRef = BasicMatrixRef<void>;
using ConstMatrixRef = BasicMatrixRef<const void>;

}  // namespace symmem
