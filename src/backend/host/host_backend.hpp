#pragma once

#include "backend/backend.hpp"

namespace symmem::detail {

extern const BackendEntry kHostBackend;

}  // namespace symmem::detail
