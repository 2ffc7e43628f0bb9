#pragma once

#include <optional>

namespace symmem::detail::cu {

/// The sources of exec/cuda, compiled.
struct Fatbins {
  const void* reducing;
  const void* floating;
  const void* moving;
};

/// Nothing in a build without nvcc.
std::optional<Fatbins> fatbins() noexcept;

}  // namespace symmem::detail::cu
