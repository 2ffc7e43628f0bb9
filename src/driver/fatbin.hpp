#pragma once

#include <cstddef>
#include <span>

namespace symmem::detail::cu {

/// The kernels of exec/cuda, compiled; empty in a build without nvcc.
std::span<const std::byte> fatbin() noexcept;

}  // namespace symmem::detail::cu
