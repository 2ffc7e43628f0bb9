#pragma once

#include <cstddef>
#include <cstdint>

#include "operations/messages/slots.hpp"

namespace symmem::detail {

/// Nothing is posted until a blocking call has ended. So one that finds a stripe unused has its
/// slots to itself, and needs neither the table nor its lock, which would double its time.
template <class M>
class LoneCall {
 public:
  /// For a call with one message, both are that one.
  SYMMEM_INLINE LoneCall(const Slots<M>& slots, const Posting& first, const Posting& last)
      : machine(slots.machine),
        slots_(slots),
        send_(first),
        receive_(last),
        sends_(first.is_send ? slots.pieces(first) : 0),
        receives_(last.is_send ? 0 : slots.pieces(last)) {}

  /// Moves a piece at a time, in whichever direction can.
  [[nodiscard]] SYMMEM_INLINE bool run() {
    using namespace device::detail;
    const Call& call = slots_.call;
    const bool is_first = machine.thread() == 0;
    if (is_first) rejected_ = slots_.rejected();
    Move& chosen = *machine.template shared<Move, 1>();
    while (sent_ < sends_ || received_ < receives_) {
      if (is_first) {
        const Outcome outcome = wait_for(
            machine, call.watch, sent_ < sends_ ? send_.peer : receive_.peer,
            [&] { return choose(); }, [](int) { return false; });
        ok_ = settle(machine, call.watch, outcome, call.operation) && ok_;
        chosen = move_;
      }
      if (!machine.sync_all(ok_)) return false;
      const Move move = chosen;
      slots_.copy(move.is_send ? send_ : receive_, move.is_send ? sent_++ : received_++, move.slot);
      machine.sync();
      if (!is_first) continue;
      if (!move.is_send && !has_data_to_cover_) {
        slots_.tell_emptied(receive_.peer, to_tell_);
      } else {
        slots_.tell(move.is_send ? send_.peer : receive_.peer, to_tell_);
      }
    }
    return true;
  }

 private:
  struct Move {
    int slot;
    bool is_send;
  };

  /// The directions take turns.
  SYMMEM_INLINE bool choose() {
    SYMMEM_NO_UNROLL
    for (int turn = 0; turn < 2; ++turn) {
      move_.is_send = !move_.is_send;
      move_.slot = move_.is_send ? choose_send() : choose_receive();
      if (move_.slot != kNoSlot) return true;
    }
    return false;
  }

  SYMMEM_INLINE int choose_send() {
    if (sent_ == sends_) return kNoSlot;
    const StripeEnd& own = slots_.end(slots_.call.rank, send_.peer);
    // Read ahead of the acquire, so that they take no time of their own.
    const std::uint64_t told = own.told;
    const std::uint64_t pieces_sent = own.pieces_sent;
    const News heard = slots_.hear(send_.peer);
    News next = News::in(told);
    const int slot = slots_.find_empty(send_.peer, heard, next, [&](int tag) {
      return tag == kNoTag || tag == send_.envelope.tag;
    });
    if (slot == kNoSlot) return kNoSlot;
    slots_.claim(send_.peer, slot, {stamped(send_), pieces_sent}, next);
    to_tell_ = next.after(told);
    return slot;
  }

  SYMMEM_INLINE int choose_receive() {
    const bool is_held_back = receive_.is_in_place && sent_ <= received_;
    if (received_ == receives_ || is_held_back) return kNoSlot;
    const int peer = receive_.peer;
    const std::uint64_t told = slots_.end(slots_.call.rank, peer).told;
    const News heard = slots_.hear(peer);
    News next = News::in(told);
    const Envelope expected = stamped(receive_);
    StripeEnd::Label label{};
    const int slot = slots_.find_full(
        peer, heard, next, [&](int tag) { return tag == expected.tag; }, label);
    if (slot != kNoSlot) {
      ok_ = slots_.check(peer, expected, label.envelope);
      next.emptied ^= 1U << slot;
      const bool has_released = sent_ != 0 && send_.peer == peer;
      has_data_to_cover_ = !has_released && (next.filled != heard.emptied || next.asks != 0);
      to_tell_ = next.after(told);
    } else if (Slots<M>::must_ask(next) && next.asks == 0) {
      slots_.ask(peer, expected.tag, next);
      slots_.tell(peer, next.after(told));
    }
    return slot;
  }

  [[nodiscard]] SYMMEM_INLINE Envelope stamped(const Posting& message) const {
    return {message.envelope.bytes, message.envelope.tag, rejected_, message.envelope.type};
  }

  const M& machine;  // NOLINT(readability-identifier-naming): as all protocols call it.
  const Slots<M> slots_;
  const Posting& send_;
  const Posting& receive_;
  // In pieces.
  const std::size_t sends_;
  const std::size_t receives_;
  std::size_t sent_ = 0;
  std::size_t received_ = 0;

  // The first thread's.
  std::uint16_t rejected_ = 0;
  Move move_ = {kNoSlot, false};
  std::uint64_t to_tell_ = 0;
  /// Whether that also speaks of what another kernel wrote, and the peer may have yet to read.
  bool has_data_to_cover_ = false;
  bool ok_ = true;
};

}  // namespace symmem::detail
