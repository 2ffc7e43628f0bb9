#include "backend/cuda/multicast.hpp"

#include <algorithm>
#include <map>
#include <mutex>
#include <vector>

#include "backend/cuda/vmm.hpp"
#include "backend/together.hpp"
#include "bootstrap/agreement.hpp"
#include "runtime/cuda/driver.hpp"
#include "support/errors.hpp"
#include "support/rounding.hpp"
#include "support/text.hpp"
#include "support/wire.hpp"

namespace symmem::detail::cu {

/// The driver's object, mapped whole, and which of its offsets this rank has in use.
class MulticastObject {
 public:
  /// Waits, with no deadline, until every rank has added its device.
  MulticastObject(const Gpu& gpu, Physical physical, std::size_t bytes, std::size_t granule)
      : memory(gpu, std::move(physical), bytes), granularity(granule) {}

  /// The lowest offset, from `least` on, at which that many bytes are free on this rank.
  [[nodiscard]] std::size_t first_fit(std::size_t least, std::size_t bytes) const {
    const std::scoped_lock lock(mutex_);
    for (const auto& [begin, end] : used_) {
      if (begin < least + bytes) least = std::max(least, end);
    }
    return least;
  }
  void take(std::size_t offset, std::size_t bytes) {
    const std::scoped_lock lock(mutex_);
    used_[offset] = offset + bytes;
  }
  void give_back(std::size_t offset) noexcept {
    const std::scoped_lock lock(mutex_);
    used_.erase(offset);
  }

  const MappedMemory memory;
  const std::size_t granularity;

 private:
  mutable std::mutex mutex_;
  std::map<std::size_t, std::size_t> used_;
};

namespace {

/// Ranks release their segments at times of their own, so each may have to move the offset on.
std::size_t agree_on_offset(Step& step, const MulticastObject& object, std::size_t bytes) {
  if (bytes % object.granularity != 0) {
    fail(ErrorCode::unavailable, "a segment of ", format_size(bytes), " is no multiple of ",
         format_size(object.granularity));
  }
  for (std::size_t offset = 0; offset + bytes <= object.memory.size();) {
    const auto [lowest, highest] =
        std::ranges::minmax(gather_values(step, object.first_fit(offset, bytes)));
    offset = highest;
    if (lowest == highest && offset + bytes <= object.memory.size()) return offset;
  }
  fail(ErrorCode::out_of_memory, "the group's multicast addresses have no room for ",
       format_size(bytes), "; trim the pools");
}

}  // namespace

MulticastBinding::MulticastBinding(std::shared_ptr<MulticastObject> object, std::size_t offset,
                                   std::shared_ptr<Segment> segment)
    : segment_(std::move(segment)), object_(std::move(object)), offset_(offset) {
  bind();
  object_->take(offset_, segment_->size());
}

MulticastBinding::~MulticastBinding() {
  unbind();
  object_->give_back(offset_);
}

std::byte* MulticastBinding::data() const noexcept {
  return object_->memory.data() + offset_;
}

void MulticastBinding::bind() {
  if (is_bound_) return;
  const ContextScope scope(object_->memory.gpu());
  SYMMEM_CU(cuMulticastBindAddr, object_->memory.physical().handle(), offset_,
            address(segment_->data()), segment_->size(), 0);
  is_bound_ = true;
}

void MulticastBinding::unbind() noexcept {
  if (!std::exchange(is_bound_, false)) return;
  const MappedMemory& memory = object_->memory;
  const ContextScope scope(memory.gpu());
  loaded_driver().cuMulticastUnbind(memory.physical().handle(), memory.gpu().ordinal(), offset_,
                                    segment_->size());
}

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

Multicast::Multicast(Step& step, const Gpu& gpu, const Team& team, int handle_type)
    : gpu_(gpu),
      rank_(team.rank()),
      size_(team.size()),
      handle_type_(handle_type),
      obstacle_(why_no_multicast(step, gpu)) {}

void Multicast::make_object(Step& step) {
  std::optional<Physical> physical;
  MulticastProperties wanted{static_cast<unsigned>(size_), 0,
                             static_cast<unsigned long long>(handle_type_), 0};
  std::size_t granularity = 0;
  Message offer;
  together(step, [&] {
    if (rank_ != 0) return;
    std::size_t free = 0;
    std::size_t recommended = 0;
    SYMMEM_CU(cuMemGetInfo, &free, &wanted.bytes);
    SYMMEM_CU(cuMulticastGetGranularity, &granularity, &wanted, kMulticastGranularityMinimum);
    SYMMEM_CU(cuMulticastGetGranularity, &recommended, &wanted, kMulticastGranularityRecommended);
    wanted.bytes = round_up(wanted.bytes, recommended);
    MemoryHandle handle = 0;
    SYMMEM_CU(cuMulticastCreate, &handle, &wanted);
    offer = physical.emplace(handle).offer(handle_type_);
    offer.bytes += encode(wanted.bytes, granularity);
  });
  offer = step.gather(offer).front();
  together(step, [&] {
    FabricHandle handle{};
    decode(offer.bytes, handle, wanted.bytes, granularity);
    if (rank_ != 0) physical.emplace(Physical::import(offer));
    SYMMEM_CU(cuMulticastAddDevice, physical->handle(), gpu_.ordinal());
  });
  together(step, [&] {
    object_ =
        std::make_shared<MulticastObject>(gpu_, std::move(*physical), wanted.bytes, granularity);
  });
}

void Multicast::add_to(Mapping& mapping, Step& step, const std::shared_ptr<Segment>& segment) {
  mapping.multicast_reason = why_no_multicast(step, obstacle_, segment.get());
  if (!mapping.multicast_reason.empty()) return;
  const ContextScope scope(gpu_);
  const bool is_first = object_ == nullptr;
  std::shared_ptr<MulticastBinding> binding;
  try {
    if (is_first) make_object(step);
    const std::size_t offset = agree_on_offset(step, *object_, segment->size());
    together(step, [&] { binding = std::make_shared<MulticastBinding>(object_, offset, segment); });
  } catch (const Error& error) {
    mapping.multicast_reason = error.what();
    // The driver may claim the slot as late as the first binding.
    if (is_first) {
      object_.reset();
      obstacle_ = mapping.multicast_reason += "; the switch may have no multicast slot left";
    }
    return;
  }
  mapping.multicast = binding->data();
  mapping.multicast_owner = std::move(binding);
}

}  // namespace symmem::detail::cu
