#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include <symmem/pool.hpp>

#include "backend/backend.hpp"
#include "memory/attachments.hpp"
#include "memory/free_list.hpp"
#include "memory/residence.hpp"
#include "runtime/queued_work.hpp"
#include "support/fork.hpp"

namespace symmem::detail {

/// A segment that a pool hands out in extents.
class PoolSegment : public std::enable_shared_from_this<PoolSegment> {
 public:
  /// Small extents have segments of their own, so that one that lives long pins no large segment.
  /// A reserved segment takes both kinds, and goes only when memory is short or at a trim.
  enum class Use : std::uint8_t { small_extents, large_extents, reserved };

  PoolSegment(std::shared_ptr<Segment> segment, Device device, Use use);

  /// Never the same for two segments of a process.
  const SegmentId id;
  const std::shared_ptr<Segment> memory;
  /// The pool hands out no part while that is not awake.
  Residence residence;
  /// Run when the pool lets go of the segment.
  Attachments on_release;

  /// Keeps the pool from handing out any part again: a peer that was given up on may still write.
  void quarantine() noexcept;
  [[nodiscard]] std::size_t used_bytes() const noexcept { return used_bytes_; }

 private:
  friend class PoolState;

  Use use_;
  std::atomic<bool> is_quarantined_ = false;
  std::atomic<std::size_t> used_bytes_ = 0;
};

class PoolState;

/// An extent in use. It returns to its pool when destroyed.
class Allocation {
 public:
  Allocation(std::shared_ptr<PoolState> owner, std::shared_ptr<PoolSegment> within, std::size_t at,
             std::size_t bytes, Stream on) noexcept;
  /// A piece that another allocator has cut from `source`. It has a rendezvous of its own.
  Allocation(std::shared_ptr<Allocation> source, std::size_t at, std::size_t bytes,
             Stream on) noexcept;
  ~Allocation();

  [[nodiscard]] std::byte* data() const noexcept { return segment->memory->data() + offset; }
  /// With its padding.
  [[nodiscard]] std::span<std::byte> extent() const noexcept;
  /// Whether it came through a fork, so that the parent and its other children have it too.
  [[nodiscard]] bool is_inherited() const noexcept { return process_.is_inherited(); }

  const std::shared_ptr<PoolState> pool;
  const std::shared_ptr<PoolSegment> segment;
  const std::size_t offset;
  /// As requested.
  const std::size_t size;
  Stream stream;
  /// Null unless this is a piece.
  const std::shared_ptr<Allocation> whole;
  /// Run before the extent can be handed out again.
  Attachments on_free;

 private:
  ForkStamp process_;
};

/// A caching allocator. Its choices depend only on the sizes asked for and on which extents are
/// free, so ranks that allocate alike get the same extents, as multicast and NCCL's windows need.
/// In a child of fork it starts empty.
class PoolState : public std::enable_shared_from_this<PoolState> {
 public:
  using Segments = std::vector<std::shared_ptr<PoolSegment>>;

  PoolState(const BackendEntry& backend, Device device, std::size_t limit);
  ~PoolState();

  [[nodiscard]] std::shared_ptr<Allocation> allocate(std::size_t bytes, Stream stream);
  /// Makes sure of an unused segment of that size, from which extents of any size can come.
  void reserve(std::size_t bytes);
  void trim();
  void set_limit(std::size_t bytes);

  [[nodiscard]] PoolStatistics statistics();
  [[nodiscard]] Device device() const noexcept { return device_; }
  [[nodiscard]] Backend backend() const noexcept { return backend_; }

  /// In order of creation.
  [[nodiscard]] Segments segments();
  /// While `observer` lives, an allocation that made a segment calls it, and fails if it throws.
  void observe_growth(const std::shared_ptr<const std::function<void()>>& observer);

 private:
  using Clock = std::chrono::steady_clock;
  /// A released segment's memory is free only once the peers' monitor threads have unmapped it.
  static constexpr std::chrono::milliseconds kTimeToUnmap{250};

  friend class Allocation;

  void empty_if_inherited() noexcept;
  FreeList& free_list(PoolSegment::Use use) { return free_lists_[static_cast<std::size_t>(use)]; }
  const FreeList::Extent* first_fit(PoolSegment::Use use, std::size_t extent_bytes);
  std::optional<FreeList::Extent> take_cached(std::size_t extent_bytes);
  void count_taken(const FreeList::Extent& extent);
  FreeList::Extent grow(std::size_t extent_bytes);
  std::shared_ptr<PoolSegment> make_segment(std::size_t bytes, PoolSegment::Use use);
  void add(const std::shared_ptr<PoolSegment>& segment, std::size_t taken_bytes);
  void announce_growth(std::shared_ptr<Allocation>& first);
  std::shared_ptr<Segment> obtain(std::size_t segment_bytes);
  void shrink_to(std::size_t reserved_bytes, std::optional<PoolSegment::Use> spared = {});
  void release(Segments segments) noexcept;
  void follow(const std::vector<Stream>& earlier, Stream stream);
  void free(const Allocation& allocation) noexcept;

  Backend backend_;
  Device device_;
  std::unique_ptr<Allocator> allocator_;
  /// Null on the host.
  const Runtime* gpu_;
  std::optional<QueuedWork> frees_;
  OncePerFork emptying_;

  /// One thread grows the pool at a time, without holding up those that find a cached extent.
  std::mutex growth_mutex_;
  /// Never held while a segment is made or released: both are slow, and the latter calls groups.
  std::mutex mutex_;
  /// In order of creation.
  Segments segments_;
  /// By PoolSegment::Use.
  std::array<FreeList, 3> free_lists_;
  /// Of the segments that have no extent in use.
  std::size_t unused_bytes_ = 0;
  Clock::time_point last_release_;
  /// The process's count of quarantines when this pool last looked for segments in one.
  std::uint64_t quarantines_seen_ = 0;
  std::size_t limit_;
  PoolStatistics statistics_;
  std::vector<std::weak_ptr<const std::function<void()>>> growth_observers_;
};

}  // namespace symmem::detail
