#pragma once

#include <cstddef>
#include <cstdint>

#include "operations/messages/slots.hpp"

namespace symmem::detail {

/// What a call of small messages loads while it has yet to learn whether it is alone.
struct HeadStart {
  template <class M>
  SYMMEM_INLINE void load(const Slots<M>& slots, const MessageWork& work) {
    const Posting& send = work.postings[0];
    is_loaded = slots.is_small(send.envelope) && slots.is_small(work.postings[1].envelope);
    if (!is_loaded) return;
    first_word = slots.first_word(send);
    if (slots.machine.thread() != 0) return;
    rejected = slots.rejected();
    told = slots.told(send.peer);
    sent = slots.sent(send.peer);
    // Relaxed: it only decides whether packets are stored.
    heard = slots.machine.load_relaxed(slots.news(slots.call.rank, send.peer));
  }

  bool is_loaded = false;
  Words<1> first_word = {};

  // The first thread's.
  /// Whether no other kernel can have used the stripe since.
  bool is_current = false;
  std::uint16_t rejected = 0;
  std::uint64_t told = 0;
  StripeEnd::Sent sent = {};
  std::uint64_t heard = 0;
};

/// Nothing is posted until a blocking call has ended. So one that finds a stripe unused has its
/// slots to itself, and needs neither the table nor its lock, which would double its time.
template <class M>
class LoneCall {
 public:
  SYMMEM_INLINE LoneCall(const Slots<M>& slots, const MessageWork& work)
      : machine(slots.machine),
        slots_(slots),
        send_(work.postings[0]),
        receive_(work.postings[1]),
        sends_(send_.is_send ? 1 : 0),
        receives_(receive_.is_send ? 0 : 1) {}

  [[nodiscard]] SYMMEM_INLINE bool run(const HeadStart& head_start) {
    if (head_start.is_loaded) {
      first_word_ = head_start.first_word;
      rejected_ = head_start.rejected;
      if (!try_at_once(head_start)) return false;
    } else {
      first_word_ = slots_.first_word(send_);
      if (leads()) rejected_ = slots_.rejected();
      sends_ *= slots_.pieces(send_.envelope);
      receives_ *= slots_.pieces(receive_.envelope);
    }
    while (sent_.moved < sends_ || received_ < receives_) {
      if (!move_next()) return false;
    }
    return true;
  }

 private:
  struct Choice {
    SlotMove move;
    bool is_send;
  };

  [[nodiscard]] SYMMEM_INLINE bool leads() const { return machine.thread() == 0; }
  /// Where the first thread puts its choice for the others. No sync ends the reading of a send's
  /// in try_at_once(), so that has a place of its own.
  [[nodiscard]] SYMMEM_INLINE Choice& shared(bool is_early) const {
    return machine.template shared<Choice, 2>()[is_early ? 1 : 0];
  }

  /// The usual course of small messages, in half the instructions of move_next(), which does what
  /// this leaves. False if the call has failed.
  [[nodiscard]] SYMMEM_INLINE bool try_at_once(const HeadStart& early) {
    if (sends_ != 0) {
      News heard = News::in(early.heard);
      heard.asks = 0;  // Their tags need an acquire.
      const bool has_slot =
          !leads() || (early.is_current && choose_slot(early.told, early.sent, heard));
      if (leads() && has_slot) {
        shared(true).move = choice_.move;
        slots_.tell_at_once(send_.peer, to_tell_);
      }
      if (!machine.sync_all(has_slot)) return true;
      slots_.send_packets(send_, SlotMove{shared(true).move}, first_word_);
      sent_.moved = 1;
    }
    if (receives_ == 0) return true;
    bool has_come = !leads();
    SYMMEM_NO_UNROLL
    for (std::uint32_t polls = 0; !has_come && polls <= slots_.call.watch.spins; ++polls) {
      has_come = choose_receive();
    }
    if (leads()) shared(false).move = choice_.move;
    if (!machine.sync_all(has_come && ok_)) return true;
    if (!machine.sync_all(slots_.receive_packets(receive_, SlotMove{shared(false).move})))
      return false;
    if (leads()) slots_.tell_at_once(receive_.peer, to_tell_);
    received_ = 1;
    return true;
  }

  /// In whichever direction can.
  [[nodiscard]] SYMMEM_INLINE bool move_next() {
    using namespace device::detail;
    const Call& call = slots_.call;
    if (leads()) {
      const Outcome outcome = wait_for(
          machine, call.watch, sent_.moved < sends_ ? send_.peer : receive_.peer,
          [&] { return choose(); }, [](int) { return false; });
      ok_ = settle(machine, call.watch, outcome, call.operation) && ok_;
      shared(false) = choice_;
    }
    if (!machine.sync_all(ok_)) return false;
    const auto [move, is_send] = Choice{shared(false)};
    const Posting& message = is_send ? send_ : receive_;
    const bool ok = slots_.copy(message, is_send ? sent_.moved : received_, move, first_word_);
    if (!machine.sync_all(ok)) return false;
    sent_.moved += is_send ? move.pieces() : 0;
    received_ += is_send ? 0 : move.pieces();
    if (!leads()) return true;
    if (is_send ? move.flag == 0 : (News::in(to_tell_).invited >> move.slot & 1) != 0) {
      slots_.tell(message.peer, to_tell_);
    } else {
      slots_.tell_at_once(message.peer, to_tell_);
    }
    return true;
  }

  /// The directions take turns. True if there is a move, or the call has failed.
  SYMMEM_INLINE bool choose() {
    SYMMEM_NO_UNROLL
    for (int turn = 0; turn < 2; ++turn) {
      choice_.is_send = !choice_.is_send;
      if (choice_.is_send ? choose_send() : choose_receive()) return true;
    }
    return false;
  }

  SYMMEM_INLINE bool choose_send() {
    if (sent_.moved == sends_) return false;
    // Read ahead of the acquire, so that they take no time of their own.
    const std::uint64_t told = slots_.told(send_.peer);
    const StripeEnd::Sent sent = slots_.sent(send_.peer);
    return choose_slot(told, sent, slots_.hear(send_.peer));
  }

  SYMMEM_INLINE bool choose_slot(std::uint64_t told, StripeEnd::Sent sent, const News& heard) {
    News next = News::in(told);
    const int slot = slots_.find_empty(send_.peer, heard, next, [&](int tag) {
      return tag == kNoTag || tag == send_.envelope.tag;
    });
    if (slot == kNoSlot) return false;
    choice_.move = slots_.claim(send_.peer, stamped(send_), sent_, slot, sent, heard, next);
    to_tell_ = next.after(told);
    return true;
  }

  SYMMEM_INLINE bool choose_receive() {
    const bool is_held_back = receive_.is_in_place && sent_.moved <= received_;
    if (received_ == receives_ || is_held_back) return false;
    const int peer = receive_.peer;
    const std::uint64_t told = slots_.told(peer);
    const News heard = slots_.hear(peer);
    News next = News::in(told);
    const Envelope expected = stamped(receive_);
    SlotLabel label{};
    const int slot = slots_.find_full(
        peer, heard, next, [&](int tag) { return tag == expected.tag; }, label, ok_);
    if (slot != kNoSlot) {
      ok_ = ok_ && slots_.check(peer, expected, label.envelope);
      if (ok_) choice_.move = slots_.take(receive_, received_, slot, label, next);
      to_tell_ = next.after(told);
    } else if (ok_ && Slots<M>::must_ask(next) && next.asks == 0) {
      slots_.ask(peer, expected.tag, next);
      slots_.tell(peer, next.after(told));
    }
    return slot != kNoSlot || !ok_;
  }

  [[nodiscard]] SYMMEM_INLINE Envelope stamped(const Posting& message) const {
    return {message.envelope.bytes, message.envelope.tag, rejected_, message.envelope.type};
  }

  const M& machine;  // NOLINT(readability-identifier-naming): as all protocols call it.
  const Slots<M> slots_;
  const Posting& send_;
  const Posting& receive_;
  Words<1> first_word_ = {};
  // In pieces.
  std::size_t sends_;
  std::size_t receives_;
  MessageProgress sent_ = {};
  std::size_t received_ = 0;

  // The first thread's.
  std::uint16_t rejected_ = 0;
  Choice choice_ = {};
  std::uint64_t to_tell_ = 0;
  bool ok_ = true;
};

}  // namespace symmem::detail
