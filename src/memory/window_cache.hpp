#pragma once

#include <compare>
#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "memory/address_map.hpp"
#include "memory/drift_check.hpp"
#include "memory/pad_arena.hpp"
#include "memory/pool_state.hpp"
#include "memory/symmetric_space.hpp"

namespace symmem::detail {

/// One allocation as it is on every rank of a group.
struct WindowState : Region {
  Pad pad;
};

/// The extents that have had their rendezvous in a group. One stays here after it is freed, so that
/// the next allocation of the same extent needs no exchange.
class WindowCache : public std::enable_shared_from_this<WindowCache> {
 public:
  /// A rendezvous that has been exchanged. Nothing changes until commit().
  struct Draft {
    /// Null if all ranks had the extent already, and only the view's size is new.
    std::shared_ptr<WindowState> window;
    PadArena::Draft pad;
    /// By rank.
    std::vector<std::vector<PadArena::Slot>> released_slots;
  };

  WindowCache(std::shared_ptr<SymmetricSpace> space, PadArena& pads, DriftCheck& drift) noexcept
      : space_(std::move(space)), pads_(pads), drift_(drift) {}

  /// Local. Null unless the extent has been exchanged with a view of this size.
  [[nodiscard]] std::shared_ptr<const WindowState> find(Allocation& allocation,
                                                        std::size_t view_bytes);

  /// Collective, one at a time with its commit().
  [[nodiscard]] Draft exchange(Step& step, const Allocation& allocation, std::size_t view_bytes);
  [[nodiscard]] std::shared_ptr<const WindowState> commit(Draft draft, Allocation& allocation,
                                                          std::size_t view_bytes);

  /// Forgets every extent. Windows keep theirs.
  void clear() noexcept;

 private:
  struct Key {
    SegmentId segment;
    std::size_t offset;
    std::size_t bytes;
    auto operator<=>(const Key&) const = default;
  };
  struct Entry {
    std::shared_ptr<const WindowState> window;
    std::set<std::size_t> view_sizes;
    /// Whether an allocation that has had its rendezvous holds the extent now.
    bool is_live = false;
    /// The drift check's number for its exchange.
    std::uint64_t number = 0;
  };
  using Windows = std::vector<std::shared_ptr<const WindowState>>;

  static Key key_of(const Allocation& allocation) noexcept {
    return {allocation.segment->id, allocation.offset, allocation.size};
  }

  [[nodiscard]] Entry* find_usable(const Allocation& allocation);
  void activate(Entry& entry, Allocation& allocation);
  void deactivate(const Key& key) noexcept;
  void forget_segment(SegmentId segment) noexcept;
  void evict_into(Windows& dropped);

  std::shared_ptr<SymmetricSpace> space_;
  PadArena& pads_;
  DriftCheck& drift_;
  std::mutex mutex_;
  std::map<Key, Entry> entries_;
  std::set<SegmentId> watched_segments_;
};

}  // namespace symmem::detail
