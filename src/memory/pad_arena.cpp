#include "memory/pad_arena.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "protocol/lane.hpp"
#include "runtime/runtime.hpp"
#include "support/rounding.hpp"

namespace symmem::detail {
namespace {

constexpr std::size_t kLeastChunkBytes = 512 * kKiB;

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
      device_(device),
      tables_offset_(round_up(pad_bytes, kLinePair)),
      slot_bytes_(round_up(tables_offset_ + 2 * sizeof(void*) * team.size(), kLinePair)),
      chunk_bytes_(round_up(std::max(slot_bytes_, kLeastChunkBytes), allocator.granularity())),
      slots_per_chunk_(chunk_bytes_ / slot_bytes_) {}

PadArena::Draft PadArena::prepare(Step& step, std::span<std::byte* const> buffers) {
  Draft draft;
  if (free_.empty()) draft.new_chunk = mapper_.map(step, allocator_.allocate(chunk_bytes_));
  draft.slot = free_.empty() ? static_cast<Slot>(holders_.size()) : *free_.begin();
  const Mapping& chunk = free_.empty() ? *draft.new_chunk : *chunks_[draft.slot / slots_per_chunk_];
  const std::size_t offset = draft.slot % slots_per_chunk_ * slot_bytes_;
  for (std::byte* base : chunk.peers) {
    draft.pad.peers.push_back(reinterpret_cast<std::uint32_t*>(base + offset));
  }

  const std::size_t table_bytes = buffers.size_bytes();
  std::vector<std::byte> image(slot_bytes_);
  std::memcpy(&image[tables_offset_], buffers.data(), table_bytes);
  std::memcpy(&image[tables_offset_ + table_bytes], draft.pad.peers.data(), table_bytes);
  std::byte* own = chunk.peers[team_.rank()] + offset;
  // No peer signals before the step has ended, which it does after this write on every rank.
  Runtime::of(device_).copy_now(image.data(), own, image.size());
  draft.pad.buffer_table = reinterpret_cast<std::byte* const*>(own + tables_offset_);
  draft.pad.pad_table = reinterpret_cast<std::uint32_t* const*>(own + tables_offset_ + table_bytes);
  return draft;
}

Pad PadArena::commit(Draft draft) {
  if (draft.new_chunk) {
    chunks_.push_back(std::move(draft.new_chunk));
    for (std::size_t added = 0; added < slots_per_chunk_; ++added) {
      free_.insert(static_cast<Slot>(holders_.size()));
      holders_.push_back(0);
    }
  }
  free_.erase(draft.slot);
  holders_[draft.slot] = team_.size();
  draft.pad.lease =
      std::make_shared<Lease>(chunks_[draft.slot / slots_per_chunk_], released_, draft.slot);
  return std::move(draft.pad);
}

std::vector<PadArena::Slot> PadArena::released() const {
  const std::scoped_lock lock(released_->mutex);
  return released_->slots;
}

void PadArena::acknowledge(int rank, std::span<const Slot> slots) {
  for (const Slot slot : slots) {
    if (--holders_[slot] == 0) free_.insert(slot);
  }
  if (rank != team_.rank()) return;
  const std::scoped_lock lock(released_->mutex);
  released_->slots.erase(released_->slots.begin(), released_->slots.begin() + std::ssize(slots));
}

}  // namespace symmem::detail
