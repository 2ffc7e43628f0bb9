#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include <nanobind/ndarray.h>

#include "arguments.hpp"

namespace symmem::python {

/// An array's type of element, as DLPack knows it.
struct Element {
  nb::dlpack::dtype dlpack;

  /// "float32", "bf16", numpy.float32, torch.float32 and so on.
  static Element read(DTypeLike dtype);
  static Element of(DataType type);

  [[nodiscard]] std::size_t bytes() const noexcept { return (dlpack.bits * dlpack.lanes + 7) / 8; }
  [[nodiscard]] std::string name() const;
  /// Nothing if the library cannot compute with it.
  [[nodiscard]] std::optional<DataType> number() const noexcept;
};

}  // namespace symmem::python
