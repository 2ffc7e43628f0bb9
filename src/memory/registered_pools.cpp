#include "memory/registered_pools.hpp"

#include <algorithm>
#include <iterator>
#include <string>
#include <utility>

#include "bootstrap/agreement.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"

namespace symmem::detail {
namespace {

constexpr std::string_view kWindowsNeedAlike =
    "NCCL's windows need ranks to allocate, free and trim alike; do that, or register the pool "
    "as local";

}  // namespace

RegisteredPools::Draft RegisteredPools::prepare_admission(Step& step, Member& newcomer) {
  for (const Member& member : members_) {
    if (member.pool.lock() != newcomer.pool.lock()) continue;
    reject("the pool is registered with this group already; deregister it first");
  }
  require_agreement(step, "the registration",
                    concat(newcomer.registration == Registration::symmetric ? "symmetric" : "local",
                           newcomer.on_growth ? ", immediate" : ", deferred"),
                    "pass the same arguments on every rank");
  newcomer.number = admitted_ + 1;
  return prepare_sync(step, newcomer);
}

void RegisteredPools::admit(Member newcomer, Draft draft) {
  if (newcomer.on_growth) newcomer.pool.lock()->observe_growth(newcomer.on_growth);
  admitted_ = newcomer.number;
  members_.push_back(std::move(newcomer));
  commit(std::move(draft));
}

RegisteredPools::Member RegisteredPools::identify(Step& step, const PoolState& pool) const {
  const auto member = std::ranges::find_if(
      members_, [&](const Member& candidate) { return candidate.pool.lock().get() == &pool; });
  if (member == members_.end()) {
    reject("the pool is not registered with this group; call register_pool first");
  }
  require_agreement(step, "the pool", concat("registered pool number ", member->number),
                    "pass the same pool on every rank");
  return *member;
}

RegisteredPools::Draft RegisteredPools::prepare_sync(Step& step, const Member& member) {
  const std::shared_ptr<PoolState> pool = member.pool.lock();
  const PoolState::Segments segments = pool ? pool->segments() : PoolState::Segments();
  const PoolState::Segments added = unregistered(segments);
  if (member.registration == Registration::local) return draft_of(member, added);
  const bool has_windows = space_->registry() != nullptr;
  if (has_windows || always_compares_) compare_segments(step, segments);
  if (has_windows) {
    map_as_windows(step, added);
  } else {
    map_unmapped(step, added);
  }
  return draft_of(member, added);
}

void RegisteredPools::sync_locally(const PoolState& pool) {
  for (const Member& member : members_) {
    const std::shared_ptr<PoolState> candidate = member.pool.lock();
    if (candidate.get() != &pool || member.registration != Registration::local) continue;
    commit(draft_of(member, unregistered(candidate->segments())));
  }
}

PoolState::Segments RegisteredPools::unregistered(PoolState::Segments segments) const {
  std::erase_if(segments, [&](const auto& segment) { return region_of(segment->id) != nullptr; });
  return segments;
}

RegisteredPools::Draft RegisteredPools::draft_of(const Member& member,
                                                 const PoolState::Segments& added) {
  const bool is_symmetric = member.registration == Registration::symmetric;
  Draft draft;
  for (const std::shared_ptr<PoolSegment>& segment : added) {
    const Segment& memory = *segment->memory;
    Region region = is_symmetric ? space_->own(*segment)
                                 : Region{.local = memory.data(), .size = memory.size()};
    if (Registry* registry = is_symmetric ? nullptr : mapper_.registry()) {
      region.owners = {registry->register_locally(segment->memory)};
    }
    draft.push_back({segment, member.number, member.registration,
                     std::make_shared<const Region>(std::move(region))});
  }
  return draft;
}

/// The vendor's collectives take a window's segments to correspond.
void RegisteredPools::map_as_windows(Step& step, const PoolState::Segments& segments) {
  for (const std::shared_ptr<PoolSegment>& segment : segments) {
    const std::uint64_t window = space_->registry()->window_of(*segment->memory);
    require_agreement(step, "the pool's next segment",
                      window == 0 ? "a new one" : concat("that of NCCL's window ", window),
                      kWindowsNeedAlike);
    const bool is_mapped = window != 0 && space_->slot_of(*segment) != SymmetricSpace::kUnmapped;
    if (std::ranges::min(gather_values(step, int{is_mapped})) == 0) space_->map(step, segment);
  }
}

void RegisteredPools::map_unmapped(Step& step, PoolState::Segments segments) {
  std::erase_if(segments, [&](const auto& segment) {
    return space_->slot_of(*segment) != SymmetricSpace::kUnmapped;
  });
  segments.resize(std::ranges::max(gather_values(step, segments.size())));
  for (const std::shared_ptr<PoolSegment>& segment : segments) space_->map(step, segment);
}

RegisteredPools::Draft RegisteredPools::prepare_sync_of_all(Step& step) {
  if (members_.empty()) return {};
  // A pool that one rank has destroyed early is simply over, on all.
  std::string alive;
  for (const Member& member : members_) alive += member.pool.expired() ? '0' : '1';
  const std::vector<Message> everyones = step.gather({alive});
  Draft draft;
  for (std::size_t index = 0; index < members_.size(); ++index) {
    const auto has_it = [&](const Message& message) { return message.bytes.at(index) == '1'; };
    if (!std::ranges::all_of(everyones, has_it)) continue;
    std::ranges::move(prepare_sync(step, members_[index]), std::back_inserter(draft));
  }
  return draft;
}

void RegisteredPools::commit(Draft draft) {
  for (Added& added : draft) {
    const SegmentId id = added.segment->id;
    added.segment->on_release.add([weak = weak_from_this(), id] {
      const auto self = weak.lock();
      if (!self) return;
      for (Record& record : self->take_records([&](SegmentId key, auto) { return key == id; })) {
        self->space_->release(std::move(record.region));
      }
    });
    const std::scoped_lock lock(mutex_);
    if (added.registration == Registration::symmetric) {
      space_->addresses.insert(AddressMap::Layer::registered_segment, *added.region);
    }
    records_[id] = {added.member, added.registration, std::move(added.region)};
  }
}

void RegisteredPools::remove(const Member& member) {
  std::erase_if(members_, [&](const Member& other) { return other.number == member.number; });
  std::vector<SegmentId> segments;
  take_records([&](SegmentId segment, std::uint64_t number) {
    if (number == member.number) segments.push_back(segment);
    return number == member.number;
  });
  for (const SegmentId segment : segments) space_->unmap_unless_pinned(segment);
}

void RegisteredPools::clear() noexcept {
  members_.clear();
  take_records([](SegmentId, std::uint64_t) { return true; });
}

std::optional<Registration> RegisteredPools::registration_of(const void* address) const {
  const std::scoped_lock lock(mutex_);
  for (const auto& [id, record] : records_) {
    const std::uintptr_t offset = reinterpret_cast<std::uintptr_t>(address) -
                                  reinterpret_cast<std::uintptr_t>(record.region->local);
    if (offset < record.region->size) return record.registration;
  }
  return std::nullopt;
}

void RegisteredPools::compare_segments(Step& step, const PoolState::Segments& segments) const {
  std::string listing = concat(segments.size(), segments.size() == 1 ? " segment" : " segments");
  const char* separator = ": ";
  for (const std::shared_ptr<PoolSegment>& segment : segments) {
    const Registry* registry = space_->registry();
    const std::string window =
        registry != nullptr ? concat("as window ", registry->window_of(*segment->memory)) : "old";
    listing += concat(std::exchange(separator, ", "), segment->memory->size() >> 20, " MiB ",
                      region_of(segment->id) ? window : "new");
  }
  require_agreement(step, "the pool's segments", listing, kWindowsNeedAlike);
}

std::shared_ptr<const Region> RegisteredPools::region_of(SegmentId segment) const {
  const std::scoped_lock lock(mutex_);
  const auto found = records_.find(segment);
  return found == records_.end() ? nullptr : found->second.region;
}

template <class Predicate>
std::vector<RegisteredPools::Record> RegisteredPools::take_records(Predicate matches) {
  std::vector<Record> taken;
  const std::scoped_lock lock(mutex_);
  std::erase_if(records_, [&](const auto& entry) {
    if (!matches(entry.first, entry.second.member)) return false;
    space_->addresses.erase(AddressMap::Layer::registered_segment, *entry.second.region);
    taken.push_back(entry.second);
    return true;
  });
  return taken;
}

}  // namespace symmem::detail
