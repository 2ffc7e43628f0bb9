#include "memory/residence.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <utility>

#include "runtime/runtime.hpp"
#include "support/errors.hpp"
#include "support/rounding.hpp"

namespace symmem::detail {
namespace {

/// In order, and apart from each other.
Ranges union_of(Ranges ranges) {
  std::ranges::sort(ranges, {}, [](std::span<std::byte> range) { return range.data(); });
  Ranges merged;
  for (const std::span<std::byte> range : ranges) {
    if (range.empty()) continue;
    if (merged.empty() || range.data() > std::to_address(merged.back().end())) {
      merged.push_back(range);
    } else if (std::to_address(range.end()) > std::to_address(merged.back().end())) {
      merged.back() = {merged.back().data(), std::to_address(range.end())};
    }
  }
  return merged;
}

std::size_t bytes_in(const Ranges& ranges) {
  std::size_t bytes = 0;
  for (const std::span<std::byte> range : ranges) bytes += range.size();
  return bytes;
}

}  // namespace

struct Residence::Claim {
  enum class State : std::uint8_t { awake, suspended, withdrawn };

  State state = State::awake;
  Terms terms = {};
};

/// A range's contents, in host memory.
class Residence::Copy {
 public:
  /// Mapped, and not from the heap, which might keep it from the system afterwards.
  explicit Copy(std::span<std::byte> range)
      : range_(range),
        data_(::mmap(nullptr, range.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1,
                     0)) {
    if (data_ == MAP_FAILED) fail_with_errno("keep the contents in host memory");
    ::madvise(data_, range_.size(), MADV_HUGEPAGE);
  }
  Copy(const Copy&) = delete;
  Copy& operator=(const Copy&) = delete;
  ~Copy() { ::munmap(data_, range_.size()); }

  void save(const Runtime& runtime) const { copy(runtime, range_.data(), data_); }
  void restore(const Runtime& runtime) const { copy(runtime, data_, range_.data()); }

 private:
  /// Pinned only meanwhile: a pool may drop the copy, and must not wait for the GPU then.
  void copy(const Runtime& runtime, const void* from, void* to) const {
    constexpr std::size_t kLeastPinnedBytes = 32 * kMiB;
    const auto pin =
        range_.size() < kLeastPinnedBytes ? nullptr : runtime.pin(data_, range_.size());
    runtime.copy_now(from, to, range_.size());
  }

  std::span<std::byte> range_;
  void* data_;
};

Residence::Residence(std::shared_ptr<Segment> segment, Device device) noexcept
    : segment_(std::move(segment)), device_(device) {}

Residence::~Residence() = default;

std::shared_ptr<Residence::Claim> Residence::claim() {
  auto claim = std::make_shared<Claim>();
  const std::scoped_lock lock(mutex_);
  std::erase_if(claims_, [](const auto& weak) { return weak.expired(); });
  claims_.push_back(claim);
  return claim;
}

void Residence::suspend(Claim& claim, const Terms& terms, std::size_t used_bytes) {
  const std::scoped_lock lock(mutex_);
  claim = {Claim::State::suspended, terms};
  is_awake_ = false;
  if (!has_memory_) return;
  Ranges known;
  Ranges kept;
  for (const std::weak_ptr<Claim>& weak : claims_) {
    const std::shared_ptr<Claim> each = weak.lock();
    if (!each) continue;
    if (each->state == Claim::State::awake) return;
    if (each->terms.known) std::ranges::copy(each->terms.known(), std::back_inserter(known));
    std::ranges::copy(each->terms.kept, std::back_inserter(kept));
  }
  if (bytes_in(union_of(known)) < used_bytes) return;
  kept = union_of(kept);
  if (!device_.is_cuda() && bytes_in(kept) == segment_->size()) return;  // A copy would free none.

  std::vector<std::shared_ptr<const Copy>> copies;
  for (const std::span<std::byte> range : kept) {
    copies.emplace_back(std::make_shared<Copy>(range))->save(Runtime::of(device_));
  }
  copies_ = std::move(copies);
  has_memory_ = false;
  static_cast<Reservation&>(*segment_).detach();
}

void Residence::resume(Claim& claim) {
  const std::scoped_lock lock(mutex_);
  bring_back();
  claim = {};
  is_awake_ = !has_suspended_claim();
}

void Residence::withdraw(Claim& claim, bool is_in_use) {
  const std::scoped_lock lock(mutex_);
  claim = {Claim::State::withdrawn};
  if (has_suspended_claim()) return;
  if (is_in_use) bring_back();
  is_awake_ = has_memory_;
}

bool Residence::has_suspended_claim() const {
  return std::ranges::any_of(claims_, [](const std::weak_ptr<Claim>& weak) {
    const std::shared_ptr<Claim> claim = weak.lock();
    return claim && claim->state == Claim::State::suspended;
  });
}

void Residence::bring_back() {
  if (has_memory_) return;
  auto& reservation = static_cast<Reservation&>(*segment_);
  reservation.attach();
  try {
    for (const std::shared_ptr<const Copy>& copy : copies_) copy->restore(Runtime::of(device_));
  } catch (const Error&) {
    reservation.detach();
    throw;
  }
  copies_.clear();
  has_memory_ = true;
}

std::shared_ptr<Segment> ScratchAllocator::allocate(std::size_t bytes) const {
  std::shared_ptr<Segment> segment = backend_->allocate(bytes);
  const std::scoped_lock lock(mutex_);
  std::erase_if(given_, [](const auto& weak) { return weak.expired(); });
  given_.push_back(segment);
  return segment;
}

std::shared_ptr<Segment> ScratchAllocator::allocate_lasting(std::size_t bytes) const {
  return backend_->allocate(round_up(bytes, granularity()));
}

std::vector<std::shared_ptr<Segment>> ScratchAllocator::segments() const {
  std::vector<std::shared_ptr<Segment>> segments;
  const std::scoped_lock lock(mutex_);
  for (const std::weak_ptr<Segment>& weak : given_) {
    if (std::shared_ptr<Segment> segment = weak.lock()) segments.push_back(std::move(segment));
  }
  return segments;
}

}  // namespace symmem::detail
