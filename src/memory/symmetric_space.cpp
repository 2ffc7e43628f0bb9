#include "memory/symmetric_space.hpp"

#include <algorithm>
#include <utility>

#include "bootstrap/agreement.hpp"
#include "support/rounding.hpp"
#include "support/wire.hpp"

namespace symmem::detail {

Region SymmetricSpace::join(Step& step, const std::shared_ptr<PoolSegment>& segment,
                            std::size_t offset, std::size_t bytes) {
  std::vector<SegmentId> ids;
  std::vector<std::size_t> offsets;
  for (const Message& message : step.gather({encode(segment->id, offset, next_location_)})) {
    // A step that failed may have advanced some ranks and not others.
    Location proposed = 0;
    decode(message.bytes, ids.emplace_back(), offsets.emplace_back(), proposed);
    next_location_ = std::max(next_location_, proposed);
  }
  constexpr std::size_t kLocationMultiple = 4096;
  Region region{.location = round_up(next_location_ + 1, kLocationMultiple),
                .local = segment->memory->data() + offset,
                .size = bytes,
                .mapping = find_or_map(step, ids, segment)};
  next_location_ = region.location + bytes;
  for (std::size_t rank = 0; rank < offsets.size(); ++rank) {
    region.peers.push_back(region.mapping->peers[rank] + offsets[rank]);
  }
  const bool lie_alike = std::ranges::count(offsets, offset) == std::ssize(offsets);
  if (region.mapping->multicast != nullptr && lie_alike && no_multicast_reason.empty()) {
    region.multicast = region.mapping->multicast + offset;
  }
  return region;
}

std::shared_ptr<const Mapping> SymmetricSpace::find_or_map(
    Step& step, const std::vector<SegmentId>& ids, const std::shared_ptr<PoolSegment>& segment) {
  std::unique_lock lock(mutex_);
  std::shared_ptr<const Mapping> mapping = mapped_[ids].mapping.lock();
  lock.unlock();
  if (std::ranges::count(gather_values(step, mapping != nullptr), false) == 0) return mapping;

  mapping = mapper_.map(step, segment->memory);
  lock.lock();
  // A straggler keeps its own mapping, so an entry matters for as long as the segment lives.
  std::erase_if(mapped_, [](const auto& entry) { return entry.second.segment.expired(); });
  mapped_[ids] = {mapping, segment};
  return mapping;
}

void SymmetricSpace::release(std::shared_ptr<const void> resource) const noexcept {
  if (queued_) queued_->release_after(std::move(resource));
}

void SymmetricSpace::quarantine() {
  std::unique_lock lock(mutex_);
  const auto mapped = mapped_;
  lock.unlock();
  for (const auto& [ids, entry] : mapped) {
    if (const std::shared_ptr<PoolSegment> segment = entry.segment.lock()) segment->quarantine();
  }
}

}  // namespace symmem::detail
