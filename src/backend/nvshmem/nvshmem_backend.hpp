#pragma once

#include "backend/backend.hpp"

namespace symmem::detail {

extern const BackendEntry kNvshmemBackend;

}  // namespace symmem::detail
