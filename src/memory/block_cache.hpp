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
#include "memory/ledger.hpp"
#include "memory/pad_arena.hpp"
#include "memory/pool_state.hpp"
#include "memory/symmetric_space.hpp"

namespace symmem::detail {

/// One allocation as it is on every rank of a group.
struct SharedBlock : Region {
  Pad pad;
};

/// The blocks that have had their rendezvous in a group. One stays here after it is freed, so that
/// the next allocation of the same block needs no exchange.
class BlockCache : public std::enable_shared_from_this<BlockCache> {
 public:
  /// A rendezvous that has been exchanged. Nothing changes until commit().
  struct Draft {
    /// Null if all ranks had the block already, and only the view's size is new.
    std::shared_ptr<SharedBlock> block;
    PadArena::Draft pad;
    /// By rank.
    std::vector<std::vector<PadArena::Slot>> released_slots;
  };

  BlockCache(std::shared_ptr<SymmetricSpace> space, PadArena& pads, Ledger& ledger) noexcept
      : space_(std::move(space)), pads_(pads), ledger_(ledger) {}

  /// Local. Null unless the block has been exchanged with a view of this size.
  [[nodiscard]] std::shared_ptr<const SharedBlock> find(Allocation& allocation,
                                                        std::size_t view_bytes);

  /// Collective, one at a time with its commit().
  [[nodiscard]] Draft exchange(Step& step, const Allocation& allocation, std::size_t view_bytes);
  [[nodiscard]] std::shared_ptr<const SharedBlock> commit(Draft draft, Allocation& allocation,
                                                          std::size_t view_bytes);

  /// Forgets every block. Windows keep theirs.
  void clear() noexcept;

 private:
  struct Key {
    SegmentId segment;
    std::size_t offset;
    std::size_t bytes;
    auto operator<=>(const Key&) const = default;
  };
  struct Entry {
    std::shared_ptr<const SharedBlock> block;
    std::set<std::size_t> view_sizes;
    /// Whether an allocation that has had its rendezvous holds the block now.
    bool is_live = false;
    /// The ledger's number for its exchange.
    std::uint64_t number = 0;
  };
  using Blocks = std::vector<std::shared_ptr<const SharedBlock>>;

  static Key key_of(const Allocation& allocation) noexcept {
    return {allocation.segment->id, allocation.offset, allocation.size};
  }

  [[nodiscard]] Entry* find_usable(const Allocation& allocation);
  void activate(Entry& entry, Allocation& allocation);
  void deactivate(const Key& key) noexcept;
  void forget_segment(SegmentId segment) noexcept;
  void evict_into(Blocks& dropped);

  std::shared_ptr<SymmetricSpace> space_;
  PadArena& pads_;
  Ledger& ledger_;
  std::mutex mutex_;
  std::map<Key, Entry> entries_;
  std::set<SegmentId> watched_segments_;
};

}  // namespace symmem::detail
