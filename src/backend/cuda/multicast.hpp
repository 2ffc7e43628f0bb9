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

/// Collective: for the ranks' segments, of which this rank's has `bytes`.
std::string why_no_multicast(Step& step, std::size_t bytes);

/// Collective. Two ranks that use the same GPU, if there are any.
std::optional<std::pair<int, int>> find_shared_gpu(Step& step, const Gpu& gpu);

/// Gives a group's mappings multicast addresses through the driver's multicast objects.
class MulticastMaker {
 public:
  /// Collective. `handle_type` is how the ranks can share a handle.
  MulticastMaker(Step& step, const Gpu& gpu, int rank, int handle_type);

  /// Collective. Sets the address on all ranks, or the reason on all. The segment is a whole
  /// allocation of the virtual-memory API.
  void add_to(Mapping& mapping, Step& step, const std::shared_ptr<Segment>& segment) const;

 private:
  const Gpu& gpu_;
  int rank_;
  int handle_type_;
  std::string obstacle_;
};

}  // namespace symmem::detail::cu
