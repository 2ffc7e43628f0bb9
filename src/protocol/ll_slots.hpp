#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "protocol/collective.hpp"
#include "protocol/ll_mailbox.hpp"

namespace symmem::detail {

/// For code that takes any number of ranks, and operands at any alignment.
inline constexpr int kAnyRanks = 0;

inline constexpr int kAllUnrolledRanks = 2 | 4 | 8;

template <int kRanks>
struct Ranks {};

/// Calls `work(ranks)`: with the group's size if `may_unroll` and it is one of the powers of two in
/// M::kUnrolledRanks, and else with kAnyRanks. A small call's time goes by the instructions on one
/// warp's path. `kIsPlanned` says that the host has seen to both, where the machine has all sizes.
template <class M, bool kIsPlanned = false, class Work>
SYMMEM_INLINE bool with_ranks(const Call& call, bool may_unroll, Work work) {
  constexpr bool kIsSure = kIsPlanned && M::kUnrolledRanks == kAllUnrolledRanks;
  const int ranks = kIsSure || may_unroll ? call.world_size : kAnyRanks;
  if constexpr ((M::kUnrolledRanks & 2) != 0) {
    if (ranks == 2) return work(Ranks<2>{});
  }
  if constexpr ((M::kUnrolledRanks & 4) != 0) {
    if (ranks == 4) return work(Ranks<4>{});
  }
  if constexpr ((M::kUnrolledRanks & 8) != 0 && !kIsSure) {
    if (ranks == 8) return work(Ranks<8>{});
  }
  return work(Ranks<(kIsSure ? 8 : kAnyRanks)>{});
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
        others_(kRanks == kAnyRanks ? 0 : (1U << kRanks) - 1 - (1U << call_.rank)) {}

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
  [[nodiscard]] SYMMEM_INLINE std::uint32_t own_slot(int number, std::uint32_t at) const {
    return column(number, at) + call_.rank * kChunkBytes;
  }

  SYMMEM_INLINE void send(int receiver, std::uint32_t slot, const Data& data) const {
    store(receiver, slot, form().pack(data));
  }

  SYMMEM_INLINE void send_to_peers(std::uint32_t slot, const Data& data) const {
    const Packet packet = form().pack(data);
    if constexpr (kRanks == kAnyRanks) {
      SYMMEM_NO_UNROLL
      for (int step = 1; step < ranks(); ++step) store(peer_at(call_, step), slot, packet);
    } else {
      SYMMEM_UNROLL
      for (int step = 1; step < kRanks; ++step) store(call_.rank ^ step, slot, packet);
    }
  }

  /// See device::detail::receive_packets(). Slot i is `step` after the one before, and `sender(i)`
  /// writes it.
  template <int kCount, class IsSent, class Sender>
  SYMMEM_INLINE bool receive(std::uint32_t first_slot, std::uint32_t step, IsSent is_sent,
                             Sender sender, const Data& own, Data (&data)[kCount]) const {
    std::byte* first = call_.lane + first_slot;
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
  SYMMEM_INLINE bool receive_in_order(std::uint32_t at, const Data& own, Add add) const {
    return receive_column(
        column(0, at), [](int) { return true; }, own,
        [&](int first, const Data(&data)[kBatch], bool ok) {
          SYMMEM_UNROLL
          for (int i = 0; i < kBatch; ++i) {
            if (i == 0 || first + i < ranks()) add(first + i, data[i]);
          }
          return ok;
        });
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

  SYMMEM_INLINE void store(int receiver, std::uint32_t slot, const Packet& packet) const {
    session_.machine.store_packet(reinterpret_cast<Packet*>(session_.lanes[receiver] + slot),
                                  packet);
  }

  const Session<M>& session_;
  const Call& call_;
  std::uint32_t area_;
  /// A bit for each peer, which a GPU turns into predicates at once.
  std::uint32_t others_;
};

}  // namespace symmem::detail
