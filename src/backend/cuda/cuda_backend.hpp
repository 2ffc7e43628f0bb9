#pragma once

#include "backend/backend.hpp"

namespace symmem::detail {

extern const BackendEntry kCudaBackend;

}  // namespace symmem::detail
