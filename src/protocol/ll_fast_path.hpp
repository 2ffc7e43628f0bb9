#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/ll_mailbox.hpp"

namespace symmem::detail {

inline constexpr int kMostFastPathRanks = 8;

/// What Call::uses_fast_path may be, for a Route's packets on so many workers in all.
inline bool suits_fast_path(const Call& call, std::size_t workers) {
  const Route& route = call.route;
  const std::uintptr_t bits = reinterpret_cast<std::uintptr_t>(call.input) |
                              reinterpret_cast<std::uintptr_t>(call.output) | route.output_step |
                              call.bytes;
  return route.is_shared && route.sender == kEveryRank && route.receiver == kEveryRank &&
         call.world_size <= kMostFastPathRanks && call.bytes <= workers * LLMailbox::kWordBytes &&
         bits % LLMailbox::kWordBytes == 0;
}

/// A short way through the smallest all-reduces and all-gathers, where a GPU's time goes by the
/// instructions on one warp's path. Each thread has one word, of the input or of the signature, and
/// all run the same few instructions to trade it with every rank.
///
/// It sends the very packets that LLMailbox would, so each rank may choose for itself. It never
/// reports a fault: if a peer is late or anything is amiss, the usual way takes over and finds out.
template <class M>
class LLFastPath {
 public:
  /// Before the session exists, so that the input is on its way while the epoch is.
  SYMMEM_INLINE LLFastPath(const M& machine, const Call& call)
      : at_(LLMailbox::first_byte(machine)),
        index_(LLMailbox::listener(machine)),
        uses_fast_path_(call.uses_fast_path &&
                        machine.threads() - machine.workers() >= Signature::kWords),
        has_data_(at_ < static_cast<std::uint32_t>(call.bytes)) {
    if (uses_fast_path_ && has_data_)
      own_ = machine.template load<1, true>(call.input + at_, kWordBytes);
    if (!uses_fast_path_ && has_data_ && call.input != nullptr) machine.prefetch(call.input + at_);
    if (uses_fast_path_ && index_ < Signature::kWords) own_ = {call.signature.words[index_]};
  }

  /// If so, run() stands in for sending the blocks, posting and counting the start.
  [[nodiscard]] SYMMEM_INLINE bool can_run(const Session<M>& session) const {
    return uses_fast_path_ && !session.failed_before() && !LLMailbox::must_scrub(session);
  }

  /// False if the usual way must go on from listening. Otherwise the call is finished, and each
  /// thread with data has called `use(machine, at, words)` with the ranks' words at that byte.
  template <class Use>
  [[nodiscard]] SYMMEM_INLINE bool run(Session<M>& session, Use use) const {
    if (session.call.world_size <= 2) return run_among<2>(session, use);
    if (session.call.world_size <= 4) return run_among<4>(session, use);
    return run_among<kMostFastPathRanks>(session, use);
  }

 private:
  static constexpr std::uint32_t kWordBytes = LLMailbox::kWordBytes;

  template <int kRanks, class Use>
  SYMMEM_INLINE bool run_among(Session<M>& session, Use& use) const {
    const M& machine = session.machine;
    const Call& call = session.call;
    const bool listens = index_ < Signature::kWords;
    const LLMailbox::Column column =
        listens ? LLMailbox::signature_column(index_) : LLMailbox::payload_column(call, at_);
    const auto is_peer = [&](int rank) { return rank < call.world_size && rank != call.rank; };
    const std::uint32_t flag = LLMailbox::flag(session);
    const std::uint64_t word = index_ == 0 ? session.signature_word(0) : own_.values[0];
    const Packet own = Packet::of(word, flag);

    const bool sends = has_data_ || (listens && machine.block() == 0);
    SYMMEM_UNROLL
    for (int rank = 0; rank < kRanks; ++rank) {
      if (sends && is_peer(rank)) {
        machine.store_packet(LLMailbox::packet_of(session, session.lanes[rank], call.rank, column),
                             own);
      }
    }
    session.count_start();

    Packet packets[kRanks];
    SYMMEM_UNROLL
    for (Packet& packet : packets) packet = own;
    bool ok = true;
    std::uint32_t spins = call.watch.spins;
    do {
      SYMMEM_UNROLL
      for (int rank = 0; rank < kRanks; ++rank) {
        if ((has_data_ || listens) && is_peer(rank)) {
          packets[rank] =
              machine.load_packet(LLMailbox::packet_of(session, call.lane, rank, column));
        }
      }
      ok = true;
      SYMMEM_UNROLL
      for (const Packet& packet : packets) ok &= packet.has(flag);
    } while (!ok && spins-- != 0);

    Words<kRanks> words;
    SYMMEM_UNROLL
    for (int rank = 0; rank < kRanks; ++rank) {
      words.values[rank] = packets[rank].data();
      ok &= !listens || words.values[rank] == word;
    }
    // Nothing of the caller's is written until the listeners have spoken.
    if (!machine.sync_all(ok && session.is_alone_on_lane())) return false;
    if (has_data_) use(machine, at_, words);
    session.finish();
    return true;
  }

  std::uint32_t at_;
  /// Of this thread's word in the signature, if it has one.
  int index_;
  bool uses_fast_path_;
  bool has_data_;
  Words<1> own_ = {};
};

}  // namespace symmem::detail
