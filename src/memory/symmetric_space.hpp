#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "backend/backend.hpp"
#include "memory/address_map.hpp"
#include "memory/pool_state.hpp"
#include "runtime/queued_work.hpp"
#include "support/fork.hpp"

namespace symmem::detail {

/// Which segments the ranks of a group have mapped for each other, and what lies at a local
/// address.
///
/// Segments that are mapped together share a slot, with at most one of each rank. From then on each
/// lives its own life: a rank that releases one says so in its notes, and its peers then unmap it.
class SymmetricSpace : public std::enable_shared_from_this<SymmetricSpace> {
 public:
  using Slot = std::uint32_t;
  static constexpr Slot kUnmapped = 0;
  /// Its part of a rank's Team::notes(), at their start.
  static constexpr std::size_t kNoteBytes = 128 + kSegmentSlots / 8;

  /// What the group's health allows.
  struct Guards {
    /// Whether a peer may still be in a call that this rank has given up.
    std::function<bool()> has_failed;
    /// Whether this rank will touch no peer's memory in any call again.
    std::function<bool()> has_ended;
  };

  /// `queued` is the group's work on a GPU; null on the host.
  SymmetricSpace(const Team& team, Mapper& mapper, const Allocator& allocator,
                 const Runtime& runtime, std::shared_ptr<QueuedWork> queued, Guards guards);

  /// See Call::segments.
  [[nodiscard]] const std::uint64_t* table() const noexcept { return table_.get(); }
  [[nodiscard]] Slot slot_of(const PoolSegment& segment) const;
  /// Null unless the backend maps through a vendor's windows.
  [[nodiscard]] const Registry* registry() const noexcept { return registry_; }

  // In a set-up step, which ends with one of commit() and roll_back().

  /// Collective. Maps the segments in a new slot. A rank may give null.
  Slot map(Step& step, const std::shared_ptr<PoolSegment>& segment);
  void commit();
  void roll_back() noexcept;

  struct Place {
    Slot slot;
    std::size_t offset;

    bool operator==(const Place&) const = default;
  };
  /// Pairs a range of each rank. `why_no_multicast` is set if the result has none.
  [[nodiscard]] Region pair(std::span<const Place> places, std::size_t bytes,
                            std::string& why_no_multicast);
  /// One of this rank's segments, unpaired, so that it keeps none of the peers' mapped.
  [[nodiscard]] Region own(const PoolSegment& segment) const;
  /// The segment at a location, paired if every rank has one of its size in that slot.
  [[nodiscard]] Region whole(Location location) const;

  /// This rank's mapped segments, each with the group's claim on it.
  using Claims = std::map<std::shared_ptr<PoolSegment>, std::shared_ptr<Residence::Claim>>;
  [[nodiscard]] Claims claims() const;

  /// Keeps the segment mapped for as long as its pool has it.
  void pin(const PoolSegment& segment);
  void unmap_unless_pinned(SegmentId segment) noexcept;
  /// Unmaps what the peers have released: at once if nothing is queued, or else without waiting.
  void sweep() noexcept { sweep(&QueuedWork::release_after); }
  /// The same for a thread that must never wait for the GPU's driver.
  void sweep_in_background() noexcept { sweep(&QueuedWork::release_later); }

  /// Drops `resource` once no queued call of the group can be using it.
  void release(std::shared_ptr<const void> resource) const noexcept;
  /// After a failure: no pool may hand out again what a straggler can still reach.
  void quarantine();
  /// Unmaps all that no window holds, and forgets the team. No call may be running or queued.
  void close() noexcept;

  AddressMap addresses;
  /// Why the group uses no multicast address, even where a mapping has one; empty if it does.
  std::string no_multicast_reason;

 private:
  struct Notes;
  using Resources = std::vector<std::shared_ptr<const void>>;

  struct Row {
    Mapping mapping;
    /// By rank; 0 once that rank has released its segment, or if it gave none.
    std::vector<std::size_t> sizes;
    Region own;
  };

  struct Mapped {
    std::weak_ptr<PoolSegment> segment;
    /// More than one only if it was mapped before it became a vendor's window. New calls use the
    /// last.
    std::vector<Slot> slots;
    bool is_pinned = false;
    std::shared_ptr<Residence::Claim> claim;
  };

  /// What map() has added in the present step.
  struct Draft {
    Slot slot;
    std::shared_ptr<PoolSegment> segment;
    Row row;
    std::shared_ptr<Residence::Claim> claim;
  };

  [[nodiscard]] Notes& notes_of(int rank) const noexcept;
  [[nodiscard]] const Row& row_of(Slot slot) const;
  static void take_owner(Row& row, int rank, Resources& into);
  [[nodiscard]] Slot agree_on_slot(Step& step, std::size_t bytes, std::vector<std::size_t>& sizes);
  void unmap(SegmentId segment) noexcept;
  void announce_release(std::span<const Slot> slots) noexcept;
  void sweep(void (QueuedWork::*drop)(std::shared_ptr<const void>) noexcept) noexcept;

  Mapper& mapper_;
  const Runtime& runtime_;
  const std::shared_ptr<QueuedWork> queued_;
  const int rank_;
  const int size_;
  const ForkStamp process_;
  const Registry* const registry_;
  std::shared_ptr<std::uint64_t> table_;
  std::vector<Draft> drafts_;

  /// Guards the rest, which pools and the monitor change from other threads.
  mutable std::mutex mutex_;
  /// Null once closed.
  const Team* team_;
  Guards guards_;
  std::map<Slot, Row> rows_;
  std::map<SegmentId, Mapped> mapped_;
  /// Slots below `next_slot_` that every rank has released.
  std::set<Slot> free_slots_;
  Slot next_slot_ = 1;
  /// By rank, how many of its releases this one has seen.
  std::vector<std::uint64_t> releases_seen_;
};

}  // namespace symmem::detail
