#include "memory/window_cache.hpp"

#include <algorithm>
#include <string>
#include <utility>

#include "support/errors.hpp"
#include "support/wire.hpp"

namespace symmem::detail {
namespace {

/// Each costs a pad.
constexpr std::size_t kMostFreedWindows = 1024;

struct Offer {
  std::size_t allocation_bytes = 0;
  std::size_t view_bytes = 0;
  /// Of the extent, if this rank has it already.
  Location known = kOrdinaryMemory;
  std::uint64_t is_live = 0;
};

template <class... Parts>
[[noreturn]] void raise_mismatch(int rank, const Parts&... parts) {
  throw Error(ErrorCode::mismatch, concat(parts...), rank);
}

void compare_sizes(const std::vector<Offer>& offers) {
  const Offer& first = offers.front();
  for (int rank = 1; rank < std::ssize(offers); ++rank) {
    const Offer& theirs = offers[rank];
    if (theirs.view_bytes != first.view_bytes) {
      raise_mismatch(rank, "rank 0 gave ", first.view_bytes, " bytes, but rank ", rank, " gave ",
                     theirs.view_bytes, "; give the same size on every rank");
    }
    if (theirs.allocation_bytes != first.allocation_bytes) {
      raise_mismatch(rank, "rank 0 gave a slice of an allocation of ", first.allocation_bytes,
                     " bytes, but rank ", rank, " of one of ", theirs.allocation_bytes,
                     "; allocate the same size on every rank");
    }
  }
}

/// Whether all ranks have this very extent. One that is in use cannot be paired anew.
bool is_known_to_all(const std::vector<Offer>& offers) {
  const auto live = std::ranges::find_if(offers, &Offer::is_live);
  const Location known = (live == offers.end() ? offers.front() : *live).known;
  const auto other =
      std::ranges::find_if(offers, [&](const Offer& offer) { return offer.known != known; });
  if (live != offers.end() && other != offers.end()) {
    const auto rank = static_cast<int>(other - offers.begin());
    raise_mismatch(rank, "rank ", live - offers.begin(),
                   " gave a buffer that has had its rendezvous, but rank ", rank,
                   " gave another; give the same buffer on every rank");
  }
  return other == offers.end() && known != kOrdinaryMemory;
}

}  // namespace

std::shared_ptr<const WindowState> WindowCache::find(Allocation& allocation,
                                                     std::size_t view_bytes) {
  const std::scoped_lock lock(mutex_);
  Entry* entry = find_usable(allocation);
  if (entry == nullptr || !entry->view_sizes.contains(view_bytes)) return nullptr;
  activate(*entry, allocation);
  return entry->window;
}

WindowCache::Entry* WindowCache::find_usable(const Allocation& allocation) {
  const auto found = entries_.find(key_of(allocation));
  if (found == entries_.end()) return nullptr;
  Entry& entry = found->second;
  return entry.is_live || !drift_.has_expiry_since(entry.number) ? &entry : nullptr;
}

WindowCache::Draft WindowCache::exchange(Step& step, const Allocation& allocation,
                                         std::size_t view_bytes) {
  Offer own{allocation.size, view_bytes};
  {
    const std::scoped_lock lock(mutex_);
    if (const Entry* entry = find_usable(allocation)) {
      own.known = entry->window->location;
      own.is_live = entry->is_live ? 1 : 0;
    }
  }
  Draft draft;
  std::vector<Offer> offers;
  for (const Message& message : step.gather({encode(own, pads_.released())})) {
    decode(message.bytes, offers.emplace_back(), draft.released_slots.emplace_back());
  }
  compare_sizes(offers);
  if (is_known_to_all(offers)) return draft;

  draft.window = std::make_shared<WindowState>(
      WindowState{space_->join(step, allocation.segment, allocation.offset, allocation.size), {}});
  draft.pad = pads_.prepare(step, draft.window->peers);
  return draft;
}

std::shared_ptr<const WindowState> WindowCache::commit(Draft draft, Allocation& allocation,
                                                       std::size_t view_bytes) {
  if (draft.window) draft.window->pad = pads_.commit(std::move(draft.pad));
  for (int rank = 0; rank < std::ssize(draft.released_slots); ++rank) {
    pads_.acknowledge(rank, draft.released_slots[rank]);
  }

  std::unique_lock lock(mutex_);
  const Key key = key_of(allocation);
  Entry& entry = entries_[key];
  Windows dropped;
  if (draft.window) {
    if (entry.window) dropped.push_back(std::move(entry.window));
    entry = {std::move(draft.window), {}, false, drift_.count() + 1};
  }
  entry.view_sizes.insert(view_bytes);
  activate(entry, allocation);
  if (watched_segments_.insert(key.segment).second) {
    allocation.segment->on_release.add([weak = weak_from_this(), segment = key.segment] {
      if (const auto self = weak.lock()) self->forget_segment(segment);
    });
  }
  std::shared_ptr<const WindowState> window = entry.window;
  evict_into(dropped);
  lock.unlock();
  if (!dropped.empty()) space_->release(std::make_shared<Windows>(std::move(dropped)));
  return window;
}

void WindowCache::clear() noexcept {
  std::unique_lock lock(mutex_);
  for (const auto& [key, entry] : entries_) {
    if (entry.is_live) space_->addresses.erase(AddressMap::Layer::allocation, *entry.window);
  }
  const auto dropped = std::exchange(entries_, {});
  lock.unlock();
}

void WindowCache::activate(Entry& entry, Allocation& allocation) {
  if (entry.is_live) return;
  allocation.on_free.add([weak = weak_from_this(), key = key_of(allocation)] {
    if (const auto self = weak.lock()) self->deactivate(key);
  });
  space_->addresses.insert(AddressMap::Layer::allocation, *entry.window);
  entry.is_live = true;
  drift_.record(entry.window->location, allocation.size);
}

void WindowCache::deactivate(const Key& key) noexcept {
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find(key);
  if (found == entries_.end()) return;
  found->second.is_live = false;
  space_->addresses.erase(AddressMap::Layer::allocation, *found->second.window);
}

void WindowCache::forget_segment(SegmentId segment) noexcept {
  auto dropped = std::make_shared<Windows>();
  std::unique_lock lock(mutex_);
  watched_segments_.erase(segment);
  auto entry = entries_.lower_bound({segment, 0, 0});
  for (; entry != entries_.end() && entry->first.segment == segment;
       entry = entries_.erase(entry)) {
    dropped->push_back(std::move(entry->second.window));
  }
  lock.unlock();
  space_->release(std::move(dropped));
}

/// Oldest first and only at an exchange, so that all ranks forget the same extents. Half go at
/// once, which keeps the sorting rare.
void WindowCache::evict_into(Windows& dropped) {
  if (entries_.size() <= kMostFreedWindows) return;
  std::map<Location, Key> freed;
  for (const auto& [key, entry] : entries_) {
    if (!entry.is_live) freed.emplace(entry.window->location, key);
  }
  if (freed.size() <= kMostFreedWindows) return;
  for (; freed.size() > kMostFreedWindows / 2; freed.erase(freed.begin())) {
    dropped.push_back(std::move(entries_.extract(freed.begin()->second).mapped().window));
  }
}

}  // namespace symmem::detail
