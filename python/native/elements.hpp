#pragma once

#include <dlpack/dlpack.h>

#include <optional>

#include "arguments.hpp"

namespace symmem::python {

/// "float32", "bf16", numpy.float32, torch.float32 and so on.
DataType read_type(DTypeLike dtype);

DLDataType to_dlpack(DataType type) noexcept;
/// Nothing for a type that the library's table lacks.
std::optional<DataType> from_dlpack(DLDataType type) noexcept;

}  // namespace symmem::python
