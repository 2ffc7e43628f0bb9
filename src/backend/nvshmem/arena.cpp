#include "backend/nvshmem/arena.hpp"

#include <algorithm>
#include <cstdint>
#include <vector>

#include "support/errors.hpp"
#include "support/text.hpp"

namespace symmem::detail::nvshmem {
namespace {

/// A byte for each granule and PE.
std::size_t table_bytes_for(std::size_t capacity, int pes) noexcept {
  return round_up(capacity / Arena::kGranularity * pes, 4 * kKiB);
}

}  // namespace

class Arena::Piece final : public Segment {
 public:
  Piece(Arena& arena, std::size_t offset, std::size_t bytes) noexcept
      : Segment(arena.base_ + offset, bytes), arena_(arena) {}
  ~Piece() override {
    const std::scoped_lock lock(arena_.mutex_);
    arena_.extents_.find(data() - arena_.base_)->second.is_freed = true;
  }

 private:
  Arena& arena_;
};

std::size_t Arena::bytes_needed(std::size_t capacity, int pes) noexcept {
  return table_bytes_for(capacity, pes) + capacity;
}

Arena::Arena(const cu::Gpu& gpu, std::byte* base, std::size_t capacity, int pe, int pes)
    : gpu_(gpu),
      base_(base),
      table_bytes_(table_bytes_for(capacity, pes)),
      end_(table_bytes_ + capacity),
      pe_(pe),
      pes_(pes) {
  gpu_.zero_now(base_, table_bytes_);
}

std::size_t Arena::available() {
  const std::scoped_lock lock(mutex_);
  std::size_t bytes = end_ - table_bytes_;
  for (const auto& [offset, extent] : extents_) bytes -= extent.is_freed ? 0 : extent.bytes;
  return bytes;
}

std::shared_ptr<Segment> Arena::allocate(std::size_t bytes) {
  std::unique_lock lock(mutex_);
  // What can be reclaimed depends on the peers' timing. Putting it off keeps the ranks' offsets
  // equal, which multicast needs.
  if (find_room(bytes) == end_) reclaim();
  const std::size_t offset = find_room(bytes);
  if (offset == end_) {
    fail(ErrorCode::out_of_memory, "cannot allocate ", format_size(bytes),
         ": the nvshmem backend's arena of ", format_size(end_ - table_bytes_),
         " has no such room; set SYMMEM_NVSHMEM_ARENA higher, or free memory on every rank");
  }
  extents_.emplace(offset, Extent{bytes, false});
  lock.unlock();
  return std::make_shared<Piece>(*this, offset, bytes);
}

std::shared_ptr<const void> Arena::hold(std::byte* peer_base, std::size_t offset) {
  std::byte* mark = peer_base + row_of(offset) + pe_;
  const auto write = [this, mark](std::uint8_t value) { gpu_.copy_now(&value, mark, 1); };
  std::unique_lock lock(mutex_);
  if (!holds_.contains(mark)) write(1);
  ++holds_[mark];
  lock.unlock();
  return {mark, [this, write](std::byte* held) {
            const std::scoped_lock releasing(mutex_);
            if (--holds_[held] != 0) return;
            holds_.erase(held);
            try {
              write(0);
            } catch (const Error&) {
              return;  // The peer loses the segment, which is the safe side.
            }
          }};
}

std::size_t Arena::row_of(std::size_t offset) const noexcept {
  return (offset - table_bytes_) / kGranularity * pes_;
}

/// The first gap that is large enough, or the end.
std::size_t Arena::find_room(std::size_t bytes) const noexcept {
  std::size_t start = table_bytes_;
  for (const auto& [offset, extent] : extents_) {
    if (offset - start >= bytes) return start;
    start = offset + extent.bytes;
  }
  return end_ - start >= bytes ? start : end_;
}

void Arena::reclaim() {
  std::vector<std::uint8_t> table(table_bytes_);
  gpu_.copy_now(base_, table.data(), table.size());
  std::erase_if(extents_, [&](const auto& entry) {
    const std::uint8_t* row = &table[row_of(entry.first)];
    return entry.second.is_freed && std::count(row, row + pes_, 0) == pes_;
  });
}

}  // namespace symmem::detail::nvshmem
