#include "memory/pool_state.hpp"

#include <algorithm>
#include <exception>
#include <utility>

#include "support/errors.hpp"
#include "support/rounding.hpp"
#include "support/text.hpp"

namespace symmem::detail {
namespace {

constexpr std::size_t kExtentAlignment = 512;
constexpr std::size_t kLargestSmallExtent = kMiB;
constexpr std::size_t kSegmentMultiple = 2 * kMiB;
constexpr std::size_t kLargestExtent = std::size_t{1} << 56;

void check_size(std::size_t bytes) {
  if (bytes <= kLargestExtent) return;
  fail(ErrorCode::out_of_memory, "cannot allocate ", format_size(bytes), "; ask for less");
}

PoolSegment::Use use_for(std::size_t extent_bytes) {
  return extent_bytes <= kLargestSmallExtent ? PoolSegment::Use::small_extents
                                             : PoolSegment::Use::large_extents;
}

std::size_t extent_bytes_for(std::size_t bytes) {
  return round_up(std::max<std::size_t>(bytes, 1), kExtentAlignment);
}

SegmentId next_segment_id() {
  static std::atomic<SegmentId> last = 0;
  return ++last;
}

}  // namespace

PoolSegment::PoolSegment(std::shared_ptr<Segment> segment, Use use)
    : id(next_segment_id()), memory(std::move(segment)), use_(use), free_(memory->size()) {}

Allocation::Allocation(std::shared_ptr<PoolState> owner, std::shared_ptr<PoolSegment> within,
                       std::size_t at, std::size_t bytes, Stream on) noexcept
    : pool(std::move(owner)), segment(std::move(within)), offset(at), size(bytes), stream(on) {}

Allocation::~Allocation() {
  on_free.run();
  pool->free(*this);
}

PoolState::PoolState(const BackendEntry& backend, Device device, std::size_t limit)
    : backend_(backend.backend),
      device_(device),
      allocator_(backend.make_allocator(device)),
      limit_(limit) {
  if (device.is_cuda()) frees_ = std::make_unique<QueuedWork>(Runtime::of(device));
}

PoolState::~PoolState() {
  release(std::move(segments_));
}

std::shared_ptr<Allocation> PoolState::allocate(std::size_t bytes, Stream stream) {
  check_size(bytes);
  const std::size_t extent_bytes = extent_bytes_for(bytes);
  std::optional<Found> cached = take_cached(extent_bytes);
  Found found = cached ? std::move(*cached) : grow(extent_bytes);
  auto allocation = std::make_shared<Allocation>(shared_from_this(), std::move(found.segment),
                                                 found.extent.offset, bytes, stream);
  follow(found.extent.streams, stream);
  if (!cached) announce_growth();
  return allocation;
}

void PoolState::reserve(std::size_t bytes) {
  check_size(bytes);
  const std::scoped_lock growing(growth_mutex_);
  std::unique_lock lock(mutex_);
  const auto suffices = [&](const std::shared_ptr<PoolSegment>& segment) {
    return segment->use_ == PoolSegment::Use::reserved && segment->used_bytes_ == 0 &&
           !segment->is_quarantined_ && segment->memory->size() >= bytes;
  };
  if (bytes == 0 || std::ranges::any_of(segments_, suffices)) return;
  lock.unlock();
  const std::shared_ptr<PoolSegment> segment = make_segment(bytes, PoolSegment::Use::reserved);
  lock.lock();
  add(segment);
}

void PoolState::trim() {
  shrink_to(0);
}

void PoolState::set_limit(std::size_t bytes) {
  {
    const std::scoped_lock lock(mutex_);
    limit_ = bytes;
  }
  shrink_to(bytes);
}

PoolStatistics PoolState::statistics() const {
  const std::scoped_lock lock(mutex_);
  PoolStatistics statistics = statistics_;
  statistics.segments = segments_.size();
  return statistics;
}

PoolState::Segments PoolState::segments() const {
  const std::scoped_lock lock(mutex_);
  return segments_;
}

void PoolState::observe_growth(const std::shared_ptr<const std::function<void()>>& observer) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(growth_observers_, [](const auto& weak) { return weak.expired(); });
  growth_observers_.push_back(observer);
}

std::optional<PoolState::Found> PoolState::take_cached(std::size_t extent_bytes) {
  const PoolSegment::Use use = use_for(extent_bytes);
  const std::scoped_lock lock(mutex_);
  for (const std::shared_ptr<PoolSegment>& segment : segments_) {
    if (segment->use_ != use && segment->use_ != PoolSegment::Use::reserved) continue;
    if (segment->is_quarantined_) continue;
    if (std::optional<FreeList::Extent> extent = segment->free_.take(extent_bytes)) {
      ++statistics_.cache_hits;
      return take(segment, std::move(*extent), extent_bytes);
    }
  }
  return std::nullopt;
}

PoolState::Found PoolState::take(const std::shared_ptr<PoolSegment>& segment,
                                 FreeList::Extent extent, std::size_t extent_bytes) {
  segment->used_bytes_ += extent_bytes;
  statistics_.used_bytes += extent_bytes;
  statistics_.peak_used_bytes = std::max(statistics_.peak_used_bytes, statistics_.used_bytes);
  ++statistics_.allocations;
  return {segment, std::move(extent)};
}

PoolState::Found PoolState::grow(std::size_t extent_bytes) {
  const std::scoped_lock growing(growth_mutex_);
  const std::shared_ptr<PoolSegment> segment = make_segment(extent_bytes, use_for(extent_bytes));
  segment->free_.take(extent_bytes);
  const std::scoped_lock lock(mutex_);
  add(segment);
  return take(segment, {0, {}}, extent_bytes);
}

void PoolState::add(const std::shared_ptr<PoolSegment>& segment) {
  segments_.push_back(segment);
  statistics_.reserved_bytes += segment->memory->size();
}

/// A request that must fail releases nothing: on one rank alone, that would set its pool apart.
std::shared_ptr<PoolSegment> PoolState::make_segment(std::size_t bytes, PoolSegment::Use use) {
  const std::size_t segment_bytes =
      round_up(round_up(bytes, kSegmentMultiple), allocator_->granularity());
  std::unique_lock lock(mutex_);
  const std::size_t limit = limit_;
  const std::size_t held = statistics_.reserved_bytes - unused_bytes();
  const std::size_t peak = std::max(statistics_.peak_used_bytes, statistics_.used_bytes + bytes);
  lock.unlock();
  if (held + segment_bytes > limit) {
    fail(ErrorCode::out_of_memory, "cannot allocate ", format_size(bytes), ": a segment of ",
         format_size(segment_bytes), " on top of the ", format_size(held),
         " in use would pass the pool's limit of ", format_size(limit),
         "; free buffers, or raise the limit");
  }
  // Sizes that vary leave segments that fit nothing. Those go once the cache is twice the need.
  shrink_to(2 * peak + 4 * kSegmentMultiple - segment_bytes, PoolSegment::Use::reserved);
  shrink_to(limit - segment_bytes);
  return std::make_shared<PoolSegment>(obtain(segment_bytes), use);
}

std::shared_ptr<Segment> PoolState::obtain(std::size_t segment_bytes) {
  try {
    return allocator_->allocate(segment_bytes);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::out_of_memory) throw;
    const std::size_t available = std::min(segment_bytes, allocator_->available());
    const std::scoped_lock lock(mutex_);
    if (unused_bytes() == 0 || available + unused_bytes() < segment_bytes) throw;
  }
  trim();
  return allocator_->allocate(segment_bytes);
}

std::size_t PoolState::unused_bytes() const {
  std::size_t bytes = 0;
  for (const std::shared_ptr<PoolSegment>& segment : segments_) {
    if (segment->used_bytes_ == 0) bytes += segment->memory->size();
  }
  return bytes;
}

void PoolState::announce_growth() {
  std::unique_lock lock(mutex_);
  const auto observers = growth_observers_;
  lock.unlock();
  for (const auto& weak : observers) {
    if (const auto observer = weak.lock()) (*observer)();
  }
}

/// Releases unused segments, oldest first, and always those in quarantine.
void PoolState::shrink_to(std::size_t reserved_bytes, std::optional<PoolSegment::Use> spared) {
  Segments released;
  {
    const std::scoped_lock lock(mutex_);
    for (std::shared_ptr<PoolSegment>& segment : segments_) {
      if (segment->used_bytes_ != 0) continue;
      const bool is_surplus =
          statistics_.reserved_bytes > reserved_bytes && segment->use_ != spared;
      if (!is_surplus && !segment->is_quarantined_) continue;
      statistics_.reserved_bytes -= segment->memory->size();
      released.push_back(std::move(segment));
    }
    std::erase(segments_, nullptr);
  }
  release(std::move(released));
}

void PoolState::release(Segments segments) noexcept {
  for (std::shared_ptr<PoolSegment>& segment : segments) {
    if (frees_) frees_->release_after(std::move(segment));
  }
}

/// Waiting on the GPU, and not passing over an extent that is busy, keeps the choice independent of
/// timing.
void PoolState::follow(const std::vector<Stream>& earlier, Stream stream) {
  for (Stream other : earlier) frees_->follow({other, 0}, stream);
}

void PoolState::free(const Allocation& allocation) noexcept {
  const std::size_t extent_bytes = extent_bytes_for(allocation.size);
  PoolSegment& segment = *allocation.segment;
  std::unique_lock lock(mutex_, std::defer_lock);
  try {
    FreeList::Extent extent{allocation.offset, {}};
    if (frees_) {
      // Where one handle names each thread's own stream, the mark must cover the earlier ones too.
      frees_->follow({allocation.stream, 0}, allocation.stream);
      frees_->mark({allocation.stream, 0}, allocation.stream);
      extent.streams.push_back(allocation.stream);
    }
    lock.lock();
    segment.free_.give_back(std::move(extent), extent_bytes);
  } catch (const std::exception&) {
    segment.quarantine();  // Nothing says when the extent is safe to reuse.
    if (!lock) lock.lock();
  }
  segment.used_bytes_ -= extent_bytes;
  statistics_.used_bytes -= extent_bytes;
}

}  // namespace symmem::detail
