#include "memory/pad_arena.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "protocol/lane.hpp"
#include "runtime/runtime.hpp"
#include "support/rounding.hpp"

namespace symmem::detail {
namespace {

/// Chunks double in size, so that many buffers take few descriptors and mappings.
constexpr std::size_t kLeastChunkBytes = 512 * kKiB;
constexpr std::size_t kMostDoubledBytes = 4 * kMiB;

}  // namespace

struct PadArena::Lease {
  Lease(std::shared_ptr<const Mapping> in, std::shared_ptr<Released> list, Slot number) noexcept
      : chunk(std::move(in)), released(std::move(list)), slot(number) {}
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease() {
    const std::scoped_lock lock(released->mutex);
    released->slots.push_back(slot);
  }

  std::shared_ptr<const Mapping> chunk;
  std::shared_ptr<Released> released;
  Slot slot;
};

PadArena::PadArena(const Allocator& allocator, Mapper& mapper, const Team& team, Device device,
                   std::size_t pad_bytes)
    : allocator_(allocator),
      mapper_(mapper),
      team_(team),
      runtime_(Runtime::of(device)),
      tables_offset_(round_up(pad_bytes, kLinePair)),
      slot_bytes_(round_up(tables_offset_ + 2 * sizeof(void*) * team.size(), kLinePair)),
      next_chunk_bytes_(
          round_up(std::max(slot_bytes_, kLeastChunkBytes), allocator.granularity())) {}

PadArena::Draft PadArena::prepare(Step& step, std::span<std::byte* const> buffers) {
  Draft draft;
  if (free_.empty()) draft.new_chunk = mapper_.map(step, allocator_.allocate(next_chunk_bytes_));
  draft.slot = free_.empty() ? static_cast<Slot>(slots_.size()) : free_.back();
  const Mapping& chunk = free_.empty() ? *draft.new_chunk : *slots_[draft.slot].chunk;
  const std::size_t offset = free_.empty() ? 0 : slots_[draft.slot].offset;
  draft.pad.peers.reserve(chunk.peers.size());
  for (std::byte* base : chunk.peers) {
    draft.pad.peers.push_back(reinterpret_cast<std::uint32_t*>(base + offset));
  }

  const std::size_t table_bytes = buffers.size_bytes();
  image_.resize(slot_bytes_);
  std::memcpy(&image_[tables_offset_], buffers.data(), table_bytes);
  std::memcpy(&image_[tables_offset_ + table_bytes], draft.pad.peers.data(), table_bytes);
  std::byte* own = chunk.peers[team_.rank()] + offset;
  // No peer signals before the step has ended, which it does after this write on every rank.
  runtime_.copy_now(image_.data(), own, image_.size());
  draft.pad.buffer_table = reinterpret_cast<std::byte* const*>(own + tables_offset_);
  draft.pad.pad_table = reinterpret_cast<std::uint32_t* const*>(own + tables_offset_ + table_bytes);
  return draft;
}

Pad PadArena::commit(Draft draft) {
  if (draft.new_chunk) {
    for (std::size_t at = 0; at + slot_bytes_ <= next_chunk_bytes_; at += slot_bytes_) {
      slots_.push_back({draft.new_chunk, at});
    }
    for (auto slot = static_cast<Slot>(slots_.size()); slot > draft.slot;) free_.push_back(--slot);
    if (next_chunk_bytes_ <= kMostDoubledBytes) next_chunk_bytes_ *= 2;
  }
  free_.pop_back();
  slots_[draft.slot].holders = team_.size();
  draft.pad.lease = std::make_shared<Lease>(slots_[draft.slot].chunk, released_, draft.slot);
  return std::move(draft.pad);
}

std::vector<PadArena::Slot> PadArena::released() const {
  const std::scoped_lock lock(released_->mutex);
  return released_->slots;
}

void PadArena::acknowledge(std::span<const Slot> slots, std::size_t own) {
  for (const Slot slot : slots) {
    if (--slots_[slot].holders == 0) free_.push_back(slot);
  }
  const std::scoped_lock lock(released_->mutex);
  released_->slots.erase(released_->slots.begin(),
                         released_->slots.begin() + static_cast<std::ptrdiff_t>(own));
}

}  // namespace symmem::detail
