#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "backend/backend.hpp"
#include "runtime/runtime.hpp"

namespace symmem::detail {

/// A buffer's signal pad on every rank, and its pointer tables in this rank's device memory.
struct Pad {
  std::vector<std::uint32_t*> peers;
  std::byte* const* buffer_table = nullptr;
  std::uint32_t* const* pad_table = nullptr;
  /// Keeps the memory mapped, and gives the slot back when destroyed.
  std::shared_ptr<const void> lease;
};

/// The pads of one group. They lie apart from the data, in slots that all ranks pick alike. A slot
/// is used again only once every rank has let go of it.
class PadArena {
 public:
  using Slot = std::uint32_t;

  /// A pad in the making. Nothing in the arena changes until commit().
  struct Draft {
    Pad pad;
    Slot slot = 0;
    std::shared_ptr<const Mapping> new_chunk;
  };

  PadArena(const Allocator& allocator, Mapper& mapper, const Team& team, Device device,
           std::size_t pad_bytes);

  /// Collective. Zeroes this rank's pad and fills its tables.
  [[nodiscard]] Draft prepare(Step& step, std::span<std::byte* const> buffers);
  /// Once the step has succeeded on all ranks.
  [[nodiscard]] Pad commit(Draft draft);

  /// The slots that this rank has let go of, and has not yet told its peers about.
  [[nodiscard]] std::vector<Slot> released() const;
  /// Once every rank has learnt what released() gave on all, of which `own` are this rank's.
  void acknowledge(std::span<const Slot> slots, std::size_t own);

 private:
  struct Released {
    std::mutex mutex;
    std::vector<Slot> slots;
  };
  struct Lease;
  struct SlotState {
    std::shared_ptr<const Mapping> chunk;
    std::size_t offset;
    /// The ranks that still hold it.
    int holders = 0;
  };

  const Allocator& allocator_;
  Mapper& mapper_;
  const Team& team_;
  const Runtime& runtime_;
  std::size_t tables_offset_;
  std::size_t slot_bytes_;
  std::size_t next_chunk_bytes_;
  /// A slot as it starts out.
  std::vector<std::byte> image_;
  std::vector<SlotState> slots_;
  /// In the same order on every rank.
  std::vector<Slot> free_;
  std::shared_ptr<Released> released_ = std::make_shared<Released>();
};

}  // namespace symmem::detail
