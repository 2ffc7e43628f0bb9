#include "memory/window_cache.hpp"

#include <algorithm>

#include "bootstrap/agreement.hpp"
#include "support/errors.hpp"
#include "support/wire.hpp"

namespace symmem::detail {
namespace {

/// Short, so that it travels with the step's opening.
struct Offer {
  std::size_t allocation_bytes = 0;
  std::size_t view_offset = 0;
  std::size_t view_bytes = 0;
  /// Of the allocation's window, if it has one already.
  std::uint64_t number = 0;
  std::size_t offset = 0;
  SymmetricSpace::Slot slot = SymmetricSpace::kUnmapped;
  std::uint32_t is_capturing = 0;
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

/// Whether all ranks have this very window. An allocation that has one cannot be paired anew.
bool is_known_to_all(const std::vector<Offer>& offers) {
  const auto known = std::ranges::find_if(offers, &Offer::number);
  if (known == offers.end()) return false;
  const auto other = std::ranges::find_if(
      offers, [&](const Offer& offer) { return offer.number != known->number; });
  if (other == offers.end()) return true;
  const auto rank = static_cast<int>(other - offers.begin());
  raise_mismatch(rank, "rank ", known - offers.begin(),
                 " gave a buffer that has had its rendezvous, but rank ", rank,
                 " gave another; give the same buffer on every rank");
}

/// The owner of a communicator runs NCCL's collectives, which would take its offset for the peers'.
void require_one_place(const std::vector<SymmetricSpace::Place>& places) {
  for (int rank = 1; rank < std::ssize(places); ++rank) {
    if (places[rank] == places[0]) continue;
    raise_mismatch(rank, "the buffer lies at offset ", places[0].offset, " of segment ",
                   places[0].slot, " on rank 0, but at ", places[rank].offset, " of segment ",
                   places[rank].slot, " on rank ", rank, "; windows on your NCCL communicator ",
                   "need ranks to allocate and free alike, so do that, or use the cuda backend");
  }
}

}  // namespace

WindowCache::WindowCache(std::shared_ptr<SymmetricSpace> space, PadArena& pads,
                         RegisteredPools& pools, Device device)
    : space_(std::move(space)), pads_(pads), pools_(pools) {
  if (device.is_cuda()) frees_ = std::make_unique<QueuedWork>(Runtime::of(device));
}

std::shared_ptr<const WindowState> WindowCache::find(const Allocation& allocation,
                                                     std::size_t view_bytes) {
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find(&allocation);
  if (found == entries_.end()) return nullptr;
  const Entry& entry = found->second;
  return std::ranges::binary_search(entry.view_sizes, view_bytes) ? entry.window : nullptr;
}

WindowCache::Draft WindowCache::exchange(Step& step, const Request& request) {
  const Allocation& allocation = request.allocation;
  Offer own{allocation.size,     request.view_offset,
            request.view_bytes,  0,
            allocation.offset,   space_->slot_of(*allocation.segment),
            request.is_capturing};
  {
    const std::scoped_lock lock(mutex_);
    const auto found = entries_.find(&allocation);
    if (found != entries_.end() && found->second.window) own.number = found->second.window->number;
  }
  Draft draft;
  std::vector<PadArena::Slot> released = pads_.released();
  draft.own_released_pads = released.size();
  const std::vector<Message> messages = step.gather({encode(own, released)});
  std::vector<Offer> offers(messages.size());
  std::vector<SymmetricSpace::Place> places(messages.size());
  for (std::size_t rank = 0; rank < messages.size(); ++rank) {
    decode(messages[rank].bytes, offers[rank], released);
    draft.released_pads.insert(draft.released_pads.end(), released.begin(), released.end());
    places[rank] = {offers[rank].slot, offers[rank].offset};
  }
  compare_sizes(offers);
  draft.is_of_views =
      std::ranges::count(offers, own.view_offset, &Offer::view_offset) != std::ssize(offers);
  const bool is_known = !draft.is_of_views && is_known_to_all(offers);
  for (std::size_t rank = 0; draft.is_of_views && rank < places.size(); ++rank) {
    places[rank].offset += offers[rank].view_offset;
  }

  const auto capturing = std::ranges::find_if(offers, &Offer::is_capturing);
  const auto unmapped = std::ranges::find(offers, SymmetricSpace::kUnmapped, &Offer::slot);
  if (capturing == offers.end()) {
    draft.segments = pools_.prepare_sync_of_all(step);
  } else if (unmapped != offers.end()) {
    const auto rank = static_cast<int>(unmapped - offers.begin());
    throw Error(ErrorCode::invalid_argument,
                concat("the buffer of rank ", rank, " lies in a segment that is not mapped yet, ",
                       "and mapping cannot be captured in a graph; do it once before the capture ",
                       "begins, or reserve() room in a registered pool"),
                rank);
  }
  if (is_known) return draft;
  const bool is_borrowed = space_->registry() != nullptr && space_->registry()->is_borrowed();
  // Before mapping too, so that a refusal leaves no window over buffers that do not correspond.
  if (is_borrowed) require_one_place(places);
  if (unmapped != offers.end()) {
    map_new_segments(step, allocation, places);
    if (is_borrowed) require_one_place(places);
  }

  draft.window = std::make_shared<WindowState>();
  Region& region = *draft.window;
  region = space_->pair(places, draft.is_of_views ? request.view_bytes : allocation.size,
                        draft.window->why_no_multicast);
  region.number = windows_made_ + 1;
  draft.pad = pads_.prepare(step, region.peers);
  return draft;
}

void WindowCache::map_new_segments(Step& step, const Allocation& allocation,
                                   std::vector<SymmetricSpace::Place>& places) {
  // Asked again, since registered pools have just mapped theirs.
  const SymmetricSpace::Slot own = space_->slot_of(*allocation.segment);
  const std::vector<SymmetricSpace::Slot> slots = gather_values(step, own);
  constexpr SymmetricSpace::Slot kUnmapped = SymmetricSpace::kUnmapped;
  SymmetricSpace::Slot added = kUnmapped;
  if (std::ranges::count(slots, kUnmapped) != 0) {
    added = space_->map(step, own == kUnmapped ? allocation.segment : nullptr);
  }
  for (std::size_t rank = 0; rank < slots.size(); ++rank) {
    places[rank].slot = slots[rank] == kUnmapped ? added : slots[rank];
  }
}

std::shared_ptr<const WindowState> WindowCache::commit(Draft draft, const Request& request) {
  Allocation& allocation = request.allocation;
  pools_.commit(std::move(draft.segments));
  if (draft.window) {
    draft.window->pad = pads_.commit(std::move(draft.pad));
    space_->pin(*allocation.segment);
    ++windows_made_;
  }
  pads_.acknowledge(draft.released_pads, draft.own_released_pads);

  std::unique_lock lock(mutex_);
  const auto [place, is_new] = entries_.try_emplace(&allocation);
  Entry& entry = place->second;
  lock.unlock();
  if (is_new) {
    allocation.on_free.add([weak = weak_from_this(), &allocation] {
      if (const auto self = weak.lock()) self->forget(allocation);
    });
  }
  lock.lock();
  if (draft.window && request.is_capturing) captured_pads_.push_back(draft.window->pad.lease);
  if (draft.is_of_views) {
    auto& windows = entry.view_windows;
    const auto unused = std::partition(windows.begin(), windows.end(),
                                       [](const auto& window) { return window.use_count() > 1; });
    Entry dropped{.view_windows = {unused, windows.end()}};
    windows.erase(unused, windows.end());
    entry.view_windows.push_back(draft.window);
    lock.unlock();
    release(std::move(dropped), allocation.stream);
    return draft.window;
  }
  if (draft.window) {
    entry.window = std::move(draft.window);
    // A piece's window may outlive the caller's use of that range, which is then cut anew.
    if (!allocation.whole) space_->addresses.insert(AddressMap::Layer::window, *entry.window);
  }
  entry.view_sizes.insert(std::ranges::lower_bound(entry.view_sizes, request.view_bytes),
                          request.view_bytes);
  return entry.window;
}

Ranges WindowCache::extents_in(const Segment& segment) {
  Ranges extents;
  const std::scoped_lock lock(mutex_);
  for (const auto& [allocation, entry] : entries_) {
    if (allocation->segment->memory.get() == &segment) extents.push_back(allocation->extent());
  }
  return extents;
}

void WindowCache::clear() noexcept {
  std::unique_lock lock(mutex_);
  for (const auto& [allocation, entry] : entries_) {
    if (entry.window) space_->addresses.erase(AddressMap::Layer::window, *entry.window);
  }
  const auto dropped = std::pair(std::exchange(entries_, {}), std::exchange(captured_pads_, {}));
  lock.unlock();
}

void WindowCache::forget(const Allocation& allocation) noexcept {
  std::unique_lock lock(mutex_);
  auto node = entries_.extract(&allocation);
  if (!node) return;
  Entry& entry = node.mapped();
  if (entry.window) space_->addresses.erase(AddressMap::Layer::window, *entry.window);
  lock.unlock();
  release(std::move(entry), allocation.stream);
}

/// Freeing is in stream order, so pads and mappings outlast the stream's work, and then the
/// group's.
void WindowCache::release(Entry entry, Stream stream) noexcept {
  if (!frees_) return;
  try {
    frees_->mark(stream);
    frees_->release_after(
        {nullptr, [space = space_, held = std::make_shared<Entry>(std::move(entry))](
                      const void*) mutable { space->release(std::move(held)); }});
  } catch (const std::exception&) {
    return;  // The GPU has failed, and runs nothing any more.
  }
}

}  // namespace symmem::detail
