#pragma once

#include <string>

#include "backend/backend.hpp"

namespace symmem::detail {

struct BackendChoice {
  const BackendEntry* entry;
  /// For people.
  std::string reason;
};

/// The backend for `device` that the argument names, else the variables, else the best one here.
/// Throws if a named one is missing or belongs to the other kind of device.
BackendChoice choose_backend(Backend wanted, Device device);

}  // namespace symmem::detail
