#include "backend/cuda/multicast.hpp"

#include <algorithm>
#include <vector>

#include "backend/cuda/vmm.hpp"
#include "backend/together.hpp"
#include "bootstrap/agreement.hpp"
#include "runtime/cuda/driver.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"

namespace symmem::detail::cu {
namespace {

/// This rank's segment, bound into a multicast object that is mapped.
class BoundMulticast {
 public:
  /// Waits, with no deadline, until every rank has added its device to the object.
  BoundMulticast(const Gpu& gpu, Physical object, std::shared_ptr<Segment> segment)
      : segment_(std::move(segment)), mapped_(gpu, std::move(object), segment_->size()) {
    SYMMEM_CU(cuMulticastBindAddr, mapped_.physical().handle(), 0, address(segment_->data()),
              segment_->size(), 0);
  }
  BoundMulticast(const BoundMulticast&) = delete;
  BoundMulticast& operator=(const BoundMulticast&) = delete;
  ~BoundMulticast() {
    const ContextScope scope(mapped_.gpu());
    loaded_driver().cuMulticastUnbind(mapped_.physical().handle(), mapped_.gpu().ordinal(), 0,
                                      segment_->size());
  }

  [[nodiscard]] std::byte* data() const noexcept { return mapped_.data(); }

 private:
  /// Declared first: the object must go before the memory that it was bound to.
  std::shared_ptr<Segment> segment_;
  MappedMemory mapped_;
};

Physical create_object(int devices, std::size_t bytes, int handle_type) {
  const MulticastProperties wanted{static_cast<unsigned>(devices), bytes,
                                   static_cast<unsigned long long>(handle_type), 0};
  std::size_t granularity = 0;
  SYMMEM_CU(cuMulticastGetGranularity, &granularity, &wanted, kMulticastGranularityMinimum);
  if (bytes % granularity != 0) {
    fail(ErrorCode::unavailable, "a segment of ", format_size(bytes), " is no multiple of ",
         format_size(granularity));
  }
  MemoryHandle handle = 0;
  SYMMEM_CU(cuMulticastCreate, &handle, &wanted);
  return Physical(handle);
}

}  // namespace

std::string why_no_multicast(int device_index) {
  for (const char* name : {"SYMMEM_DISABLE_MULTICAST", "TORCH_SYMM_MEM_DISABLE_MULTICAST"}) {
    if (environment(name).value_or("0") != "0") return concat(name, " is set");
  }
  if (!driver_status().problem.empty()) return driver_status().problem;
  const Driver& functions = loaded_driver();
  if (functions.cuMulticastCreate == nullptr) return "the CUDA driver is older than 12.1";
  Ordinal ordinal = 0;
  int is_supported = 0;
  if (functions.cuDeviceGet(&ordinal, device_index) == kSuccess) {
    functions.cuDeviceGetAttribute(&is_supported, kAttributeMulticast, ordinal);
  }
  if (is_supported != 0) return "";
  return concat("CUDA device ", device_index, " has no multicast, which needs an NVSwitch");
}

std::string why_no_multicast(Step& step, const Gpu& gpu) {
  const std::vector<std::string> reasons = gather_values(step, why_no_multicast(gpu.index()));
  for (std::size_t rank = 0; rank < reasons.size(); ++rank) {
    if (!reasons[rank].empty()) return concat("on rank ", rank, ", ", reasons[rank]);
  }
  if (reasons.size() == 1) return "the group has one rank";
  const auto sharers = find_shared_gpu(step, gpu);
  return sharers ? concat("ranks ", sharers->first, " and ", sharers->second, " share a GPU") : "";
}

std::string why_no_multicast(Step& step, const std::string& obstacle, const Segment* segment) {
  if (!obstacle.empty()) return obstacle;
  const std::size_t bytes = segment != nullptr ? segment->size() : 0;
  const std::vector<std::size_t> sizes = gather_values(step, bytes);
  if (std::ranges::count(sizes, bytes) == std::ssize(sizes)) return "";
  return "the ranks' segments differ in size; allocate alike on every rank";
}

std::optional<std::pair<int, int>> find_shared_gpu(Step& step, const Gpu& gpu) {
  const std::vector<Uuid> uuids = gather_values(step, gpu.uuid());
  for (int rank = 0; rank < std::ssize(uuids); ++rank) {
    const auto first = static_cast<int>(std::ranges::find(uuids, uuids[rank]) - uuids.begin());
    if (first != rank) return std::pair(first, rank);
  }
  return std::nullopt;
}

void add_multicast(Mapping& mapping, Step& step, const Gpu& gpu, int rank, int handle_type,
                   const std::shared_ptr<Segment>& segment) {
  const ContextScope scope(gpu);
  std::optional<Physical> object;
  std::shared_ptr<BoundMulticast> bound;
  try {
    Message offer;
    together(step, [&] {
      if (rank != 0) return;
      object.emplace(
          create_object(static_cast<int>(mapping.peers.size()), segment->size(), handle_type));
      offer = object->offer(handle_type);
    });
    offer = step.gather(offer).front();
    together(step, [&] {
      if (rank != 0) object.emplace(Physical::import(offer));
      SYMMEM_CU(cuMulticastAddDevice, object->handle(), gpu.ordinal());
    });
    together(step,
             [&] { bound = std::make_shared<BoundMulticast>(gpu, std::move(*object), segment); });
  } catch (const Error& error) {
    mapping.multicast_reason = error.what();
    return;
  }
  mapping.multicast = bound->data();
  mapping.multicast_owner = std::move(bound);
}

}  // namespace symmem::detail::cu
