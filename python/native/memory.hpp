#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include <symmem/symmem.hpp>

#include "elements.hpp"

namespace symmem::python {

/// The shape and type of a contiguous array.
struct Layout {
  std::vector<std::int64_t> shape;
  DataType type;

  /// `shape` is an int or a sequence of them.
  static Layout read(nb::handle shape, DTypeLike dtype);
  [[nodiscard]] std::size_t count() const noexcept;
  [[nodiscard]] std::size_t bytes() const noexcept { return count() * size_of(type); }
};

/// Python's Buffer: an allocation, or a rank's part of a window.
struct Array {
  std::byte* data;
  Device device;
  Layout layout;
  /// Only this rank's own memory can have a rendezvous.
  Buffer<std::byte> own = {};
  std::shared_ptr<const void> keeps_alive = {};

  static Array of(const Buffer<std::byte>& buffer, Layout layout) {
    return {buffer.data(), buffer.device(), std::move(layout), buffer};
  }
};

/// Python's Window.
struct ArrayWindow {
  Group group;
  Window<std::byte> bytes;
  Layout layout;
};

Array allocate(const Pool& pool, nb::handle shape, DTypeLike dtype, StreamLike stream);

}  // namespace symmem::python
