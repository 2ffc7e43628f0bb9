#pragma once

#include "backend/backend.hpp"

namespace symmem::detail {

extern const BackendEntry kCudaBackend;

/// Completes the report on a GPU backend's own library: it also needs a GPU, and our kernels.
BackendInfo require_gpu(BackendInfo info);

}  // namespace symmem::detail
