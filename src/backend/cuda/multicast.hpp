#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "backend/backend.hpp"
#include "runtime/cuda/gpu.hpp"

// Multicast addresses. Each `why_no_multicast` gives a reason for people, or "" if there is none.
namespace symmem::detail::cu {

/// For one device. Creates no context.
std::string why_no_multicast(int device_index);

/// Collective: for the ranks' devices together.
std::string why_no_multicast(Step& step, const Gpu& gpu);

/// Collective: for the ranks' segments too, unless their devices have an `obstacle`.
std::string why_no_multicast(Step& step, const std::string& obstacle, const Segment* segment);

/// Collective. Two ranks that use the same GPU, if there are any.
std::optional<std::pair<int, int>> find_shared_gpu(Step& step, const Gpu& gpu);

/// Collective. Gives the mapping the address of one of the driver's multicast objects on all ranks,
/// or the reason on all. The segment is a whole allocation of the virtual-memory API, and
/// `handle_type` is how the ranks can share a handle.
void add_multicast(Mapping& mapping, Step& step, const Gpu& gpu, int rank, int handle_type,
                   const std::shared_ptr<Segment>& segment);

}  // namespace symmem::detail::cu
