#include "memory/pool_state.hpp"

#include <algorithm>
#include <exception>
#include <limits>
#include <thread>
#include <utility>

#include "bootstrap/deadline.hpp"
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

/// Grows whenever a segment in quarantine may have become ready to release, so that a pool need not
/// search its segments otherwise.
constinit std::atomic<std::uint64_t> quarantines = 0;

}  // namespace

PoolSegment::PoolSegment(std::shared_ptr<Segment> segment, Device device, Use use)
    : id(next_segment_id()), memory(std::move(segment)), residence(memory, device), use_(use) {}

void PoolSegment::quarantine() noexcept {
  is_quarantined_ = true;
  ++quarantines;
}

Allocation::Allocation(std::shared_ptr<PoolState> owner, std::shared_ptr<PoolSegment> within,
                       std::size_t at, std::size_t bytes, Stream on) noexcept
    : pool(std::move(owner)), segment(std::move(within)), offset(at), size(bytes), stream(on) {}

Allocation::Allocation(std::shared_ptr<Allocation> source, std::size_t at, std::size_t bytes,
                       Stream on) noexcept
    : pool(source->pool),
      segment(source->segment),
      offset(source->offset + at),
      size(bytes),
      stream(on),
      whole(std::move(source)) {}

Allocation::~Allocation() {
  if (is_inherited()) {
    abandon(on_free);
    return;
  }
  on_free.run();
  if (!whole) pool->free(*this);
}

std::span<std::byte> Allocation::extent() const noexcept {
  return {data(), whole ? size : extent_bytes_for(size)};
}

PoolState::PoolState(const BackendEntry& backend, Device device, std::size_t limit)
    : backend_(backend.backend),
      device_(device),
      allocator_(backend.make_allocator(device)),
      gpu_(device.is_cuda() ? &Runtime::of(device) : nullptr),
      limit_(limit) {
  if (gpu_ != nullptr) frees_.emplace(*gpu_);
}

PoolState::~PoolState() {
  empty_if_inherited();
  release(std::move(segments_));
}

/// The parent's segments stay mapped, for the buffers that the child has inherited.
void PoolState::empty_if_inherited() noexcept {
  emptying_.run([&] {
    abandon(frees_, growth_mutex_, mutex_, segments_, free_lists_, unused_bytes_, statistics_,
            growth_observers_);
    if (gpu_ != nullptr) frees_.emplace(*gpu_);
  });
}

std::shared_ptr<Allocation> PoolState::allocate(std::size_t bytes, Stream stream) {
  check_size(bytes);
  const std::size_t extent_bytes = extent_bytes_for(bytes);
  empty_if_inherited();
  std::optional<FreeList::Extent> cached = take_cached(extent_bytes);
  const FreeList::Extent extent = cached ? std::move(*cached) : grow(extent_bytes);
  auto allocation = std::make_shared<Allocation>(
      shared_from_this(), extent.segment->shared_from_this(), extent.place.offset, bytes, stream);
  follow(extent.streams, stream);
  if (!cached) announce_growth(allocation);
  return allocation;
}

void PoolState::reserve(std::size_t bytes) {
  check_size(bytes);
  empty_if_inherited();
  const std::scoped_lock growing(growth_mutex_);
  std::unique_lock lock(mutex_);
  const auto suffices = [&](const std::shared_ptr<PoolSegment>& segment) {
    return segment->use_ == PoolSegment::Use::reserved && segment->used_bytes_ == 0 &&
           !segment->is_quarantined_ && segment->residence.is_awake() &&
           segment->memory->size() >= bytes;
  };
  if (bytes == 0 || std::ranges::any_of(segments_, suffices)) return;
  lock.unlock();
  const std::shared_ptr<PoolSegment> segment = make_segment(bytes, PoolSegment::Use::reserved);
  lock.lock();
  add(segment, 0);
}

void PoolState::trim() {
  empty_if_inherited();
  shrink_to(0);
}

void PoolState::set_limit(std::size_t bytes) {
  empty_if_inherited();
  {
    const std::scoped_lock lock(mutex_);
    limit_ = bytes;
  }
  shrink_to(bytes);
}

PoolStatistics PoolState::statistics() {
  empty_if_inherited();
  const std::scoped_lock lock(mutex_);
  PoolStatistics statistics = statistics_;
  statistics.segments = segments_.size();
  return statistics;
}

PoolState::Segments PoolState::segments() {
  empty_if_inherited();
  const std::scoped_lock lock(mutex_);
  return segments_;
}

void PoolState::observe_growth(const std::shared_ptr<const std::function<void()>>& observer) {
  empty_if_inherited();
  const std::scoped_lock lock(mutex_);
  std::erase_if(growth_observers_, [](const auto& weak) { return weak.expired(); });
  growth_observers_.push_back(observer);
}

const FreeList::Extent* PoolState::first_fit(PoolSegment::Use use, std::size_t extent_bytes) {
  for (SegmentId from = 0;;) {
    const FreeList::Extent* range = free_list(use).first_fit(extent_bytes, from);
    if (range == nullptr) return nullptr;
    from = range->place.segment + 1;
    if (range->segment->is_quarantined_) {
      free_list(use).forget(range->place.segment);
    } else if (range->segment->residence.is_awake()) {
      return range;
    }
  }
}

std::optional<FreeList::Extent> PoolState::take_cached(std::size_t extent_bytes) {
  const std::scoped_lock lock(mutex_);
  const FreeList::Extent* range = first_fit(use_for(extent_bytes), extent_bytes);
  const FreeList::Extent* reserved = first_fit(PoolSegment::Use::reserved, extent_bytes);
  if (reserved != nullptr && (range == nullptr || reserved->place < range->place)) range = reserved;
  if (range == nullptr) return std::nullopt;
  FreeList::Extent extent = free_list(range->segment->use_).take(*range, extent_bytes);
  ++statistics_.cache_hits;
  count_taken(extent);
  return extent;
}

void PoolState::count_taken(const FreeList::Extent& extent) {
  PoolSegment& segment = *extent.segment;
  if (segment.used_bytes_ == 0) unused_bytes_ -= segment.memory->size();
  segment.used_bytes_ += extent.bytes;
  statistics_.used_bytes += extent.bytes;
  statistics_.peak_used_bytes = std::max(statistics_.peak_used_bytes, statistics_.used_bytes);
  ++statistics_.allocations;
}

FreeList::Extent PoolState::grow(std::size_t extent_bytes) {
  const std::scoped_lock growing(growth_mutex_);
  const std::shared_ptr<PoolSegment> segment = make_segment(extent_bytes, use_for(extent_bytes));
  FreeList::Extent extent{{segment->id, 0}, extent_bytes, segment.get()};
  const std::scoped_lock lock(mutex_);
  add(segment, extent_bytes);
  count_taken(extent);
  return extent;
}

/// All but the first `taken_bytes` are free.
void PoolState::add(const std::shared_ptr<PoolSegment>& segment, std::size_t taken_bytes) {
  const std::size_t bytes = segment->memory->size();
  segments_.push_back(segment);
  statistics_.reserved_bytes += bytes;
  unused_bytes_ += bytes;
  if (taken_bytes == bytes) return;
  free_list(segment->use_)
      .give_back({{segment->id, taken_bytes}, bytes - taken_bytes, segment.get()});
}

/// A request that must fail releases nothing: on one rank alone, that would set its pool apart.
std::shared_ptr<PoolSegment> PoolState::make_segment(std::size_t bytes, PoolSegment::Use use) {
  const std::size_t segment_bytes =
      round_up(round_up(bytes, kSegmentMultiple), allocator_->granularity());
  std::unique_lock lock(mutex_);
  const std::size_t limit = limit_;
  const std::size_t held = statistics_.reserved_bytes - unused_bytes_;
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
  return std::make_shared<PoolSegment>(obtain(segment_bytes), device_, use);
}

std::shared_ptr<Segment> PoolState::obtain(std::size_t segment_bytes) {
  for (const Deadline deadline(kTimeToUnmap);; std::this_thread::sleep_for(kPollInterval)) {
    try {
      return allocator_->allocate(segment_bytes);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::out_of_memory || deadline.has_passed()) throw;
      const std::size_t available = std::min(segment_bytes, allocator_->available());
      const std::scoped_lock lock(mutex_);
      const bool has_just_released = Clock::now() - last_release_ < kTimeToUnmap;
      const bool can_trim = unused_bytes_ != 0 && available + unused_bytes_ >= segment_bytes;
      if (!can_trim && !has_just_released) throw;
    }
    trim();
  }
}

/// A segment that is refused goes again, or the next attempt would find it and tell nobody.
void PoolState::announce_growth(std::shared_ptr<Allocation>& first) {
  std::unique_lock lock(mutex_);
  const auto observers = growth_observers_;
  lock.unlock();
  try {
    for (const auto& weak : observers) {
      if (const auto observer = weak.lock()) (*observer)();
    }
  } catch (...) {
    std::exchange(first, nullptr)->segment->quarantine();
    shrink_to(std::numeric_limits<std::size_t>::max());
    throw;
  }
}

/// Releases unused segments, oldest first, and always those in quarantine.
void PoolState::shrink_to(std::size_t reserved_bytes, std::optional<PoolSegment::Use> spared) {
  Segments released;
  {
    const std::scoped_lock lock(mutex_);
    const std::uint64_t seen = std::exchange(quarantines_seen_, quarantines);
    const bool has_surplus = statistics_.reserved_bytes > reserved_bytes && unused_bytes_ != 0;
    if (!has_surplus && seen == quarantines_seen_) return;
    for (std::shared_ptr<PoolSegment>& segment : segments_) {
      if (segment->used_bytes_ != 0) continue;
      const bool is_surplus =
          statistics_.reserved_bytes > reserved_bytes && segment->use_ != spared;
      if (!is_surplus && !segment->is_quarantined_) continue;
      statistics_.reserved_bytes -= segment->memory->size();
      unused_bytes_ -= segment->memory->size();
      free_list(segment->use_).forget(segment->id);
      released.push_back(std::move(segment));
    }
    if (std::erase(segments_, nullptr) != 0) last_release_ = Clock::now();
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
    FreeList::Extent extent{{segment.id, allocation.offset}, extent_bytes, &segment};
    if (frees_) {
      // Where one handle names each thread's own stream, the mark must cover the earlier ones too.
      frees_->follow({allocation.stream, 0}, allocation.stream);
      frees_->mark({allocation.stream, 0}, allocation.stream);
      extent.streams.push_back(allocation.stream);
    }
    lock.lock();
    free_list(segment.use_).give_back(std::move(extent));
  } catch (const std::exception&) {
    segment.quarantine();  // Nothing says when the extent is safe to reuse.
    if (!lock) lock.lock();
  }
  segment.used_bytes_ -= extent_bytes;
  statistics_.used_bytes -= extent_bytes;
  if (segment.used_bytes_ != 0) return;
  unused_bytes_ += segment.memory->size();
  if (segment.is_quarantined_) ++quarantines;
}

}  // namespace symmem::detail
