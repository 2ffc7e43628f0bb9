#pragma once

#include <vector>

#include "backend/backend.hpp"
#include "backend/nccl/nccl_api.hpp"
#include "runtime/cuda/gpu.hpp"

namespace symmem::detail {

extern const BackendEntry kNcclBackend;

namespace nccl {

/// Where NCCL has mapped each rank's part of a window, this rank's own too. Needs
/// kWithPeerPointers.
std::vector<std::byte*> peer_pointers(const cu::Gpu& gpu, WindowHandle window, int rank, int size);

}  // namespace nccl
}  // namespace symmem::detail
