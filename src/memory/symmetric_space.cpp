#include "memory/symmetric_space.hpp"

#include <algorithm>
#include <array>

#include "support/errors.hpp"
#include "support/rounding.hpp"
#include "support/wire.hpp"

namespace symmem::detail {

/// Every access is sequentially consistent: whoever sees the count also sees the bits before it.
struct SymmetricSpace::Notes {
  std::atomic<std::uint64_t> releases;
  /// A bit for each slot whose segment the rank has released.
  alignas(128) std::array<std::atomic<std::uint64_t>, kSegmentSlots / 64> released;

  [[nodiscard]] bool has_released(Slot slot) const {
    return (released[slot / 64] >> slot % 64 & 1) != 0;
  }
  void forget(Slot slot) { released[slot / 64] &= ~(std::uint64_t{1} << slot % 64); }
  void release(Slot slot) {
    released[slot / 64] |= std::uint64_t{1} << slot % 64;
    ++releases;
  }
};

SymmetricSpace::SymmetricSpace(const Team& team, Mapper& mapper, const Allocator& allocator,
                               const Runtime& runtime, std::shared_ptr<QueuedWork> queued,
                               Guards guards)
    : mapper_(mapper),
      runtime_(runtime),
      queued_(std::move(queued)),
      rank_(team.rank()),
      size_(team.size()),
      registry_(mapper.registry()),
      team_(&team),
      guards_(std::move(guards)),
      releases_seen_(size_) {
  static_assert(sizeof(Notes) <= kNoteBytes);
  const std::size_t bytes = kSegmentSlots * size_ * sizeof(std::uint64_t);
  if (queued_) {
    // Not ordinary memory, whose freeing would wait for the peers' kernels.
    const auto segment = allocator.allocate(round_up(bytes, allocator.granularity()));
    table_ = {segment, reinterpret_cast<std::uint64_t*>(segment->data())};
  } else {
    table_ = std::reinterpret_pointer_cast<std::uint64_t>(runtime_.allocate(bytes));
  }
  runtime_.zero_now(table_.get(), size_ * sizeof(std::uint64_t));
}

SymmetricSpace::Notes& SymmetricSpace::notes_of(int rank) const noexcept {
  return *reinterpret_cast<Notes*>(team_->notes(rank));
}

SymmetricSpace::Slot SymmetricSpace::slot_of(const PoolSegment& segment) const {
  for (auto draft = drafts_.rbegin(); draft != drafts_.rend(); ++draft) {
    if (draft->segment.get() == &segment) return draft->slot;
  }
  const std::scoped_lock lock(mutex_);
  const auto found = mapped_.find(segment.id);
  return found == mapped_.end() ? kUnmapped : found->second.slots.back();
}

/// Rank 0 chooses. All that it has seen released, the others see once they have its message.
SymmetricSpace::Slot SymmetricSpace::agree_on_slot(Step& step, std::size_t bytes,
                                                   std::vector<std::size_t>& sizes) {
  std::unique_lock lock(mutex_);
  const Slot proposed = free_slots_.empty() ? next_slot_ : *free_slots_.begin();
  lock.unlock();
  std::vector<Slot> slots;
  for (const Message& message : step.gather({encode(proposed, bytes)})) {
    decode(message.bytes, slots.emplace_back(), sizes.emplace_back());
  }
  if (slots.front() == kSegmentSlots) {
    fail(ErrorCode::out_of_memory, "the group has mapped segments ", kSegmentSlots - 1,
         " times, which is the limit; trim the pools, or reserve() larger segments");
  }
  sweep();
  return slots.front();
}

SymmetricSpace::Slot SymmetricSpace::map(Step& step, const std::shared_ptr<PoolSegment>& segment) {
  Row row;
  const Slot slot = agree_on_slot(step, segment ? segment->memory->size() : 0, row.sizes);
  const auto claim = segment ? segment->residence.claim() : nullptr;
  if (claim) segment->residence.resume(*claim);  // Other groups may have given its memory back.
  row.mapping = *mapper_.map(step, segment ? segment->memory : nullptr);
  // A window's addresses stay valid after close(), so the claim lasts as long as one does.
  std::shared_ptr<const void>& owner = row.mapping.owners[rank_];
  if (claim) owner = std::make_shared<Resources>(Resources{std::move(owner), claim});
  if (!no_multicast_reason.empty()) row.mapping.multicast = nullptr;
  row.own = {Location{slot} << kSlotShift, row.mapping.peers[rank_], row.sizes[rank_],
             row.mapping.multicast};
  // Both before the step ends: a peer may name the slot as soon as it has ended there. The mapper's
  // rounds have shown that every rank has swept the slot's last use.
  runtime_.copy_now(row.mapping.peers.data(), table_.get() + std::size_t{slot} * size_,
                    size_ * sizeof(std::uint64_t));
  const std::scoped_lock lock(mutex_);
  notes_of(rank_).forget(slot);
  drafts_.push_back({slot, segment, std::move(row), claim});
  free_slots_.erase(slot);
  next_slot_ = std::max(next_slot_, slot + 1);
  return slot;
}

void SymmetricSpace::commit() {
  if (drafts_.empty()) return;
  // Dropped last: if one is a segment's last reference, that unmaps it.
  auto drafts = std::exchange(drafts_, {});
  const std::scoped_lock lock(mutex_);
  for (auto& [slot, segment, drafted, claim] : drafts) {
    const Row& row = rows_[slot] = std::move(drafted);
    if (!segment) continue;
    Mapped& mapped = mapped_[segment->id];
    mapped.segment = segment;
    mapped.claim = claim;
    mapped.slots.push_back(slot);
    addresses.insert(AddressMap::Layer::segment, row.own);
    segment->on_release.add([weak = weak_from_this(), id = segment->id] {
      if (const auto self = weak.lock()) self->unmap(id);
    });
  }
  // A peer that ended the step sooner may have released its segment already.
  std::ranges::fill(releases_seen_, 0);
}

void SymmetricSpace::roll_back() noexcept {
  const auto drafts = std::exchange(drafts_, {});
  const std::scoped_lock lock(mutex_);
  for (const Draft& draft : drafts) free_slots_.insert(draft.slot);
}

Region SymmetricSpace::pair(std::span<const Place> places, std::size_t bytes,
                            std::string& why_no_multicast) {
  const std::scoped_lock lock(mutex_);
  const auto [slot, offset] = places[rank_];
  Region region{.location = (Location{slot} << kSlotShift) + offset, .size = bytes};
  region.peers.reserve(size_);
  region.owners.reserve(size_ + 1);
  bool lie_alike = true;
  for (int rank = 0; rank < size_; ++rank) {
    const Mapping& mapping = row_of(places[rank].slot).mapping;
    region.peers.push_back(mapping.peers[rank] + places[rank].offset);
    region.owners.push_back(mapping.owners[rank]);
    lie_alike = lie_alike && places[rank].slot == slot && places[rank].offset == offset;
  }
  region.local = region.peers[rank_];
  const Mapping& own = row_of(slot).mapping;
  if (own.multicast == nullptr) {
    why_no_multicast = own.multicast_reason;
  } else if (!lie_alike) {
    why_no_multicast =
        "the buffer lies at different places in the ranks' segments; allocate alike on every rank";
  } else {
    region.multicast = own.multicast + offset;
    // First, so that it goes before the memory that it is bound to.
    region.owners.insert(region.owners.begin(), own.multicast_owner);
  }
  return region;
}

const SymmetricSpace::Row& SymmetricSpace::row_of(Slot slot) const {
  for (const Draft& draft : drafts_) {
    if (draft.slot == slot) return draft.row;
  }
  const auto found = rows_.find(slot);
  if (found == rows_.end()) fail(ErrorCode::aborted, "the group has ended");
  return found->second;
}

Region SymmetricSpace::own(const PoolSegment& segment) const {
  const Slot slot = slot_of(segment);
  const std::scoped_lock lock(mutex_);
  return row_of(slot).own;
}

Region SymmetricSpace::whole(Location location) const {
  const std::scoped_lock lock(mutex_);
  const auto found = rows_.find(static_cast<Slot>(location >> kSlotShift));
  if (found == rows_.end()) return {};
  const Row& row = found->second;
  Region region = row.own;
  if (std::ranges::count(row.sizes, region.size) != size_) return region;
  region.number = region.location;
  region.peers = row.mapping.peers;
  region.owners = row.mapping.owners;
  return region;
}

SymmetricSpace::Claims SymmetricSpace::claims() const {
  Claims claims;
  const std::scoped_lock lock(mutex_);
  for (const auto& [id, entry] : mapped_) {
    if (auto segment = entry.segment.lock()) claims.emplace(std::move(segment), entry.claim);
  }
  return claims;
}

void SymmetricSpace::pin(const PoolSegment& segment) {
  const std::scoped_lock lock(mutex_);
  if (const auto found = mapped_.find(segment.id); found != mapped_.end()) {
    found->second.is_pinned = true;
  }
}

void SymmetricSpace::unmap_unless_pinned(SegmentId segment) noexcept {
  std::unique_lock lock(mutex_);
  const auto found = mapped_.find(segment);
  if (found == mapped_.end() || found->second.is_pinned) return;
  lock.unlock();
  unmap(segment);
}

void SymmetricSpace::unmap(SegmentId segment) noexcept {
  // A forked child must not speak for its parent, and may have inherited the lock held.
  if (process_.is_inherited()) return;
  std::unique_lock lock(mutex_);
  auto node = mapped_.extract(segment);
  if (!node) return;
  const bool has_ended = guards_.has_ended();
  // The peers hear of it only once this rank's queued calls, which may name the slots, have run.
  const auto resources = std::make_shared<Resources>();
  std::shared_ptr<Resources> dropped(resources.get(), [resources, weak = weak_from_this(),
                                                       slots = node.mapped().slots](Resources*) {
    resources->clear();
    if (const auto self = weak.lock()) self->announce_release(slots);
  });
  for (const Slot slot : node.mapped().slots) {
    Row& row = rows_.at(slot);
    addresses.erase(AddressMap::Layer::segment, row.own);
    for (int rank = 0; rank < size_; ++rank) {
      // The peers of a group that has ended announce nothing any more.
      if (rank == rank_ || has_ended) take_owner(row, rank, *dropped);
    }
  }
  lock.unlock();
  release(std::move(dropped));
  if (registry_ == nullptr) sweep();
}

void SymmetricSpace::take_owner(Row& row, int rank, Resources& into) {
  if (row.mapping.multicast != nullptr)
    row.mapping.multicast_reason = "a rank has released its segment";
  row.mapping.multicast = nullptr;
  into.push_back(std::move(row.mapping.multicast_owner));
  into.push_back(std::move(row.mapping.owners[rank]));
}

void SymmetricSpace::announce_release(std::span<const Slot> slots) noexcept {
  const std::scoped_lock lock(mutex_);
  // A straggler may still be reading the memory, so it must stay mapped there.
  if (team_ == nullptr || guards_.has_failed()) return;
  for (const Slot slot : slots) notes_of(rank_).release(slot);
  team_->publish_notes();
}

void SymmetricSpace::sweep(
    void (QueuedWork::*drop)(std::shared_ptr<const void>) noexcept) noexcept {
  Resources dropped;
  std::unique_lock lock(mutex_);
  for (int rank = 0; team_ != nullptr && rank < size_; ++rank) {
    const Notes& notes = notes_of(rank);
    const std::uint64_t releases = notes.releases;
    if (std::exchange(releases_seen_[rank], releases) == releases) continue;
    for (auto entry = rows_.begin(); entry != rows_.end();) {
      auto& [slot, row] = *entry;
      if (row.sizes[rank] != 0 && notes.has_released(slot)) {
        row.sizes[rank] = 0;
        take_owner(row, rank, dropped);
      }
      const bool is_free = std::ranges::count(row.sizes, 0) == size_;
      if (is_free) {
        free_slots_.insert(slot);
        std::ranges::move(row.mapping.owners, std::back_inserter(dropped));
      }
      entry = is_free ? rows_.erase(entry) : std::next(entry);
    }
  }
  lock.unlock();
  if (queued_ && !dropped.empty())
    ((*queued_).*drop)(std::make_shared<Resources>(std::move(dropped)));
}

void SymmetricSpace::release(std::shared_ptr<const void> resource) const noexcept {
  if (queued_) queued_->release_after(std::move(resource));
}

void SymmetricSpace::quarantine() {
  std::unique_lock lock(mutex_);
  const auto mapped = mapped_;
  lock.unlock();
  for (const auto& [id, entry] : mapped) {
    if (const std::shared_ptr<PoolSegment> segment = entry.segment.lock()) segment->quarantine();
  }
}

void SymmetricSpace::close() noexcept {
  std::unique_lock lock(mutex_);
  team_ = nullptr;
  addresses.clear();
  mapped_.clear();
  const auto dropped = std::exchange(rows_, {});
  lock.unlock();
}

}  // namespace symmem::detail
