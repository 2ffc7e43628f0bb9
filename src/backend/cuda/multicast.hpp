#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "backend/backend.hpp"
#include "runtime/cuda/gpu.hpp"

// Multicast addresses. Each `why_no_multicast` gives a reason for people, or "" if there is none.
namespace symmem::detail::cu {

class MulticastObject;

/// A segment's place in a multicast object: what a Mapping's `multicast_owner` is.
class MulticastBinding {
 public:
  MulticastBinding(std::shared_ptr<MulticastObject> object, std::size_t offset,
                   std::shared_ptr<Segment> segment);
  MulticastBinding(const MulticastBinding&) = delete;
  MulticastBinding& operator=(const MulticastBinding&) = delete;
  ~MulticastBinding();

  [[nodiscard]] std::byte* data() const noexcept;
  // Both are local, and keep the address.
  void bind();
  void unbind() noexcept;

 private:
  std::shared_ptr<Segment> segment_;
  std::shared_ptr<MulticastObject> object_;
  std::size_t offset_;
  bool is_bound_ = false;
};

/// For one device. Creates no context.
std::string why_no_multicast(int device_index);

/// Collective: for the ranks' devices together.
std::string why_no_multicast(Step& step, const Gpu& gpu);

/// Collective: for the ranks' segments too, unless their devices have an `obstacle`.
std::string why_no_multicast(Step& step, const std::string& obstacle, const Segment* segment);

/// Collective. Two ranks that use the same GPU, if there are any.
std::optional<std::pair<int, int>> find_shared_gpu(Step& step, const Gpu& gpu);

/// A switch has few slots for multicast objects, which all programs share. So a group makes just
/// one, as large as the GPU's memory, and binds each segment at an offset of its own. The object
/// ends with this and the last of its mappings.
class Multicast {
 public:
  /// Collective. `handle_type` is how the ranks can share a handle.
  Multicast(Step& step, const Gpu& gpu, const Team& team, int handle_type);

  /// Collective. Gives the mapping a multicast address on all ranks, or the reason on all. The
  /// segment is a whole allocation of the virtual-memory API.
  void add_to(Mapping& mapping, Step& step, const std::shared_ptr<Segment>& segment);

 private:
  void make_object(Step& step);

  const Gpu& gpu_;
  int rank_;
  int size_;
  int handle_type_;
  /// Why no segment can have multicast; empty if one may.
  std::string obstacle_;
  std::shared_ptr<MulticastObject> object_;
};

}  // namespace symmem::detail::cu
