#pragma once

#include <cstddef>
#include <optional>
#include <type_traits>
#include <utility>

#include <symmem/types.hpp>

namespace symmem {
namespace detail {

template <class Array>
using ElementOf = std::remove_pointer_t<decltype(std::declval<Array&>().data())>;

template <class Array, class Void>
concept ArrayOf = requires(Array& array, Void* data, std::size_t count) {
  data = array.data();
  count = array.size();
  requires kDataTypeOf<std::remove_const_t<ElementOf<Array>>>
  .has_value();
};

}  // namespace detail

/// An operand of a collective: contiguous elements, symmetric or ordinary, that it does not own.
/// Made implicitly from a Buffer, std::vector, std::array or std::span.
template <class Void>
struct BasicArrayRef {
  BasicArrayRef(Void* first, std::size_t elements, DataType element_type) noexcept
      : data(first), count(elements), type(element_type) {}

  template <detail::ArrayOf<Void> Array>
  BasicArrayRef(Array&& array) noexcept  // NOLINT(bugprone-forwarding-reference-overload)
      : BasicArrayRef(array.data(), array.size(),
                      *kDataTypeOf<std::remove_const_t<detail::ElementOf<Array>>>) {
    if constexpr (requires { device = array.device(); }) device = array.device();
  }

  operator BasicArrayRef<const void>() const noexcept {
    BasicArrayRef<const void> constant(data, count, type);
    constant.device = device;
    return constant;
  }

  Void* data;
  std::size_t count;
  DataType type;
  /// Where the memory is, if known.
  std::optional<Device> device;
};

using ArrayRef = BasicArrayRef<void>;
using ConstArrayRef = BasicArrayRef<const void>;

}  // namespace symmem
