#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "protocol/collective.hpp"
#include "protocol/ll_mailbox.hpp"
#include "protocol/unrolled.hpp"

namespace symmem::detail {

/// nvcc would compute the value anew in each branch that uses it, in a polling loop too.
template <class T>
SYMMEM_INLINE T in_register(T value) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 8) {
    asm("" : "+l"(value));
  } else {
    asm("" : "+r"(value));
  }
#endif
  return value;
}

SYMMEM_INLINE bool is_two_shot(const Call& call) {
  return static_cast<std::uint32_t>(call.common.piece_bytes) <
         static_cast<std::uint32_t>(call.bytes);
}

/// A call's payload slots in the LLMailbox. A region holds CommonPlan::piece_bytes from each rank,
/// interleaved by chunks, so that a thread's slots lie at fixed distances. Region 0 is for inputs,
/// and a two-shot's results follow.
///
/// Data is polled for while the signatures are: a wait for data that a rank with another signature
/// never sends ends when the mismatch is reported. Whatever is sent must be received, since that
/// empties a marked slot.
template <class M, class Form, int kRanks>
class LLSlots {
 public:
  using Data = typename Form::Data;
  /// The senders whose packets one thread has in flight at once.
  static constexpr int kBatch = kRanks == kAnyRanks ? 4 : kRanks;

  SYMMEM_INLINE explicit LLSlots(const Session<M>& session)
      : session_(session),
        call_(session.call),
        area_(LLMailbox::area<Form>(session)),
        others_(kRanks == kAnyRanks ? 0 : in_register((1U << kRanks) - 1 - (1U << call_.rank))) {}

  /// Ranks start with different peers. Step 0 is this rank.
  static SYMMEM_INLINE int rank_at(const Call& call, int step) {
    return kRanks == kAnyRanks ? peer_at(call, step) : call.rank ^ step;
  }

  [[nodiscard]] SYMMEM_INLINE int ranks() const {
    return kRanks == kAnyRanks ? call_.world_size : kRanks;
  }

  /// Where in a lane a region starts.
  [[nodiscard]] SYMMEM_INLINE std::uint32_t region(int number) const {
    const auto piece = static_cast<std::uint32_t>(call_.common.piece_bytes) * kSpread;
    return area_ + number * ranks() * ((piece + kChunkBytes - 1) & -kChunkBytes);
  }

  /// Where in a lane rank 0's slot for byte `at` of its piece lies. The next rank's is a chunk on.
  [[nodiscard]] SYMMEM_INLINE std::uint32_t column(int number, std::uint32_t at) const {
    return region(number) + at * kSpread / kChunkBytes * kChunkBytes * ranks() +
           at * kSpread % kChunkBytes;
  }
  [[nodiscard]] SYMMEM_INLINE std::uint32_t own_slot(std::uint32_t column) const {
    return column + call_.rank * kChunkBytes;
  }

  SYMMEM_INLINE void send(int step, std::uint32_t slot, const Data& data) const {
    std::byte* lane = session_.lanes[rank_at(call_, step)];
    session_.machine.store_packet(reinterpret_cast<Packet*>(lane + slot), form().pack(data));
  }

  SYMMEM_INLINE void send_to_peers(std::uint32_t slot, const Data& data) const {
    if constexpr (kRanks == kAnyRanks) {
      SYMMEM_NO_UNROLL
      for (int step = 1; step < ranks(); ++step) send(step, slot, data);
    } else {
      SYMMEM_UNROLL
      for (int step = 1; step < kRanks; ++step) send(step, slot, data);
    }
  }

  /// See device::detail::receive_packets(). Slot i is `step` after the one before, and `sender(i)`
  /// writes it.
  template <int kCount, class IsSent, class Sender>
  SYMMEM_INLINE bool receive(std::uint32_t first_slot, std::uint32_t step, IsSent is_sent,
                             Sender sender, const Data& own, Data (&data)[kCount]) const {
    std::byte* first = in_register(call_.lane + first_slot);
    const auto slot = [&](int i) { return reinterpret_cast<Packet*>(first + i * step); };
    return device::detail::receive_packets(
        session_.machine, form(), call_.watch.spins, is_sent, slot,
        [&](int i) { return session_.await_packet(sender(i), form(), slot(i)); }, own, data);
  }

  /// Takes a column a batch at a time, from the peers for which `sends(rank)`, and calls
  /// `visit(first_rank, data, ok)`, which says whether to go on.
  template <class Sends, class Visit>
  SYMMEM_INLINE bool receive_column(std::uint32_t column, Sends sends, const Data& own,
                                    Visit visit) const {
    SYMMEM_NO_UNROLL
    for (int first = 0; first < (kRanks == kAnyRanks ? ranks() : 1); first += kBatch) {
      Data data[kBatch];
      const bool ok = receive(
          column + first * kChunkBytes, kChunkBytes,
          [&](int i) { return is_peer(first + i) && sends(first + i); },
          [&](int i) { return first + i; }, own, data);
      if (!visit(first, data, ok)) return false;
    }
    return true;
  }

  /// Calls `add(rank, data)` in rank order, with anything at all if it returns false.
  template <class Add>
  SYMMEM_INLINE bool receive_in_order(std::uint32_t column, const Data& own, Add add) const {
    return receive_column(
        column, [](int) { return true; }, own,
        [&](int first, const Data(&data)[kBatch], bool ok) {
          if (ok) note_full_column();
          SYMMEM_UNROLL
          for (int i = 0; i < kBatch; ++i) {
            if (i == 0 || first + i < ranks()) add(first + i, data[i]);
          }
          return ok;
        });
  }

  /// A thread has taken a batch, which without loops has a packet of every peer. So the blocks that
  /// this one waits for all run.
  SYMMEM_INLINE void note_full_column() const {
    if constexpr (kRanks != kAnyRanks) session_.machine.let_successor_start();
  }

  [[nodiscard]] SYMMEM_INLINE bool is_peer(int rank) const {
    if constexpr (kRanks == kAnyRanks) {
      return rank < ranks() && rank != call_.rank;
    } else {
      return (others_ >> rank & 1) != 0;
    }
  }

 private:
  static constexpr std::uint32_t kSpread = sizeof(Packet) / sizeof(Data);

  [[nodiscard]] SYMMEM_INLINE Form form() const {
    if constexpr (std::is_same_v<Form, Flagged>) {
      return LLMailbox::flagged_form(session_);
    } else {
      return {};
    }
  }

  const Session<M>& session_;
  const Call& call_;
  std::uint32_t area_;
  /// A bit for each peer, which a GPU turns into predicates at once.
  std::uint32_t others_;
};

}  // namespace symmem::detail
