#pragma once

#include <cstddef>
#include <cstdint>

#include "operations/messages/work.hpp"
#include "protocol/collective.hpp"
#include "protocol/fifos.hpp"

// On a GPU every message is cut into stripes, which move independently. A stripe has three slots
// from each peer.
//
// A sender fills slots with pieces of its oldest message. A receiver empties them into the oldest
// receive with the piece's tag, and leaves a piece that has none. Two such pieces would stop all
// other tags, so the last free slot is kept for a tag that the receiver has asked for.
//
// A slot's label says what it holds, and is made of packets. So is a small message, which therefore
// needs no fence, and crosses once. Of a long message only the first pieces need pass through the
// slots' buffers: a receive into symmetric memory answers them with an invitation to write there.
namespace symmem::detail {

/// All that one rank tells another of a stripe. It is one word, so that one flag serves both ways.
struct News {
  /// Each slot's bit flips when the teller fills the hearer's slot, or empties its own.
  std::uint32_t filled;
  std::uint32_t emptied;
  /// The hearer's `filled` when the teller last looked. The asks hold only while that stands.
  std::uint32_t seen;
  /// The slots that the teller has emptied with an invitation.
  std::uint32_t invited;
  std::uint32_t asks;

  static constexpr std::uint32_t kSlots = (1U << kStripeSlots) - 1;
  /// The upper half of the word counts its changes.
  static constexpr std::uint64_t kChange = std::uint64_t{1} << 32;

  SYMMEM_INLINE static News in(std::uint64_t word) {
    const auto bits = static_cast<std::uint32_t>(word);
    return {bits & kSlots, bits >> 4 & kSlots, bits >> 8 & kSlots, bits >> 12 & kSlots, bits >> 16};
  }
  /// The word that has this news, and follows that one.
  [[nodiscard]] SYMMEM_INLINE std::uint64_t after(std::uint64_t word) const {
    const std::uint32_t bits = filled | emptied << 4 | seen << 8 | invited << 12 | asks << 16;
    return bits == word % kChange ? word : (word / kChange + 1) * kChange + bits;
  }
};

inline constexpr int kNoTag = -1;

/// What a slot holds.
struct SlotLabel {
  using Packed = Words<1>[StripeEnd::kLabelPackets];

  Envelope envelope;
  /// Counts the labels between the two ranks.
  std::uint64_t number;
  /// As in SlotMove.
  std::uint32_t flag;
  std::uint32_t direct;

  SYMMEM_INLINE static SlotLabel in(const Packed& words) {
    const std::uint64_t rest = words[1].values[0];
    return {{words[0].values[0], static_cast<std::int32_t>(rest),
             static_cast<std::uint16_t>(rest >> 32), static_cast<DataType>(rest >> 48)},
            words[2].values[0],
            static_cast<std::uint32_t>(words[3].values[0]),
            static_cast<std::uint32_t>(words[3].values[0] >> 32)};
  }
  SYMMEM_INLINE void pack(Packed& words) const {
    words[0] = {envelope.bytes};
    words[1] = {static_cast<std::uint32_t>(envelope.tag) | std::uint64_t{envelope.rejected} << 32 |
                static_cast<std::uint64_t>(envelope.type) << 48};
    words[2] = {number};
    words[3] = {flag | std::uint64_t{direct} << 32};
  }
};

/// For a packet that its news has overtaken.
template <class M>
SYMMEM_COLD bool await_message_packet(const M& machine, const Call& call, int sender,
                                      const device::Flagged form, const Packet* packet) {
  using namespace device::detail;
  const auto has_come = [&] { return form.have_arrived({machine.load_packet(packet)}); };
  return settle(machine, call.watch,
                wait_for(machine, call.watch, sender, has_come, [](int) { return false; }),
                call.operation);
}

/// One stripe's slots. One thread at a time deals with a peer: it hears the peer's news, decides
/// what `next` to tell it, and tells that once the block has copied.
template <class M>
struct Slots {
  const M& machine;
  const Call& call;
  const Remote& remote;
  std::uint32_t number;

  [[nodiscard]] SYMMEM_INLINE News hear(int peer) const {
    // Acquire: pairs with tell().
    return News::in(machine.load_acquire(news(call.rank, peer)));
  }
  // Relaxed: the lock orders these, but a HeadStart reads them while another kernel may have it.
  [[nodiscard]] SYMMEM_INLINE std::uint64_t told(int peer) const {
    return machine.load_relaxed(&end(call.rank, peer).told);
  }
  [[nodiscard]] SYMMEM_INLINE StripeEnd::Sent sent(int peer) const {
    const StripeEnd::Sent& own = end(call.rank, peer).sent;
    return {machine.load_relaxed(&own.labels), machine.load_relaxed(&own.packets)};
  }

  SYMMEM_INLINE void tell(int peer, std::uint64_t word) const {
    machine.store_relaxed(&end(call.rank, peer).told, word);
    // Release: covers the asks and invitations, and the block's copies, which a sync has gathered.
    machine.store_release(news(peer, call.rank), word);
  }
  /// For news of nothing but packets, or of a slot that was emptied without an invitation.
  SYMMEM_INLINE void tell_at_once(int peer, std::uint64_t word) const {
    machine.store_relaxed(&end(call.rank, peer).told, word);
    // Relaxed: a sync has ended the block's loads, and this carries on the thread's last release.
    machine.store_relaxed(news(peer, call.rank), word);
  }

  /// A slot that may be filled, or kNoSlot. It is for the send of the last call of `has_send(tag)`,
  /// which gets kNoTag if any will do.
  template <class HasSend>
  [[nodiscard]] SYMMEM_INLINE int find_empty(int peer, const News& heard, const News& next,
                                             HasSend has_send) const {
    const std::uint32_t empty = ~(next.filled ^ heard.emptied) & News::kSlots;
    if (empty == 0 || !has_send(kNoTag)) return kNoSlot;
    const int slot = lowest(empty);
    if (!is_one_slot(empty)) return slot;
    const std::uint32_t asked = heard.seen == next.filled ? heard.asks : 0;
    SYMMEM_NO_UNROLL
    for (std::uint32_t ask = 0; ask < asked; ++ask) {
      const int tag = asks(call.rank, peer)[ask];
      if (tag != kNoTag && has_send(tag)) return slot;
    }
    return kNoSlot;
  }
  /// Labels an empty slot for a send's next move.
  [[nodiscard]] SYMMEM_INLINE SlotMove claim(int peer, const Envelope& envelope,
                                             MessageProgress& progress, int slot,
                                             StripeEnd::Sent sent, const News& heard,
                                             News& next) const {
    SlotMove move{slot, 0, 0, nullptr};
    if (progress.moved == 0) progress.first_label = sent.labels;
    if (is_small(envelope)) {
      const std::uint64_t uses = sent.packets >> 16 * slot & 0xFFFF;
      const std::uint64_t now = (uses + 1) & 0xFFFF;
      sent.packets ^= (uses ^ now) << 16 * slot;
      move.flag = static_cast<std::uint32_t>(now) | 0x10000;  // Not 0, which packets start as.
    } else if ((heard.invited >> slot & 1) != 0) {
      follow(end(call.rank, peer).invitations[slot], peer, envelope, progress, move);
    }
    next.filled ^= 1U << slot;
    SlotLabel::Packed words;
    SlotLabel{envelope, sent.labels++, move.flag, move.direct}.pack(words);
    Packet* label = end(peer, call.rank).labels[slot];
    SYMMEM_UNROLL
    for (int i = 0; i < StripeEnd::kLabelPackets; ++i) {
      machine.store_packet(label + i, label_form(next.filled, slot).pack(words[i]));
    }
    machine.store_relaxed(&end(call.rank, peer).sent.labels, sent.labels);
    machine.store_relaxed(&end(call.rank, peer).sent.packets, sent.packets);
    return move;
  }

  /// The slot with the oldest piece for which `is_wanted(tag)` holds, or kNoSlot. It clears `ok` if
  /// it gave up on a label.
  template <class IsWanted>
  [[nodiscard]] SYMMEM_INLINE int find_full(int peer, const News& heard, News& next,
                                            IsWanted is_wanted, SlotLabel& found, bool& ok) const {
    if (next.seen != heard.filled) next.asks = 0;
    next.seen = heard.filled;
    int chosen = kNoSlot;
    SYMMEM_NO_UNROLL
    for (std::uint32_t slots = full(next); slots != 0; slots &= slots - 1) {
      const int slot = lowest(slots);
      SlotLabel::Packed words;
      if (!receive(peer, label_form(next.seen, slot), end(call.rank, peer).labels[slot], words)) {
        ok = false;
        return kNoSlot;
      }
      const SlotLabel label = SlotLabel::in(words);
      if (chosen != kNoSlot && found.number < label.number) continue;
      if (!is_wanted(label.envelope.tag)) continue;
      chosen = slot;
      found = label;
    }
    return chosen;
  }
  /// Gives that slot to a receive which fits its label, and has got so far.
  [[nodiscard]] SYMMEM_INLINE SlotMove take(const Posting& message, std::uint64_t moved, int slot,
                                            const SlotLabel& label, News& next) const {
    const SlotMove move{slot, label.flag, label.direct, nullptr};
    next.emptied ^= 1U << slot;
    next.invited &= ~(1U << slot);
    // In place, the rest of the memory is still to be sent.
    if (label.flag == 0 && message.location != kOrdinaryMemory && !message.is_in_place &&
        moved + move.pieces() < pieces(message.envelope)) {
      end(message.peer, call.rank).invitations[slot] = {label.number, message.location,
                                                        label.envelope.tag};
      next.invited |= 1U << slot;
    }
    return move;
  }
  /// Reports a mismatch.
  [[nodiscard]] SYMMEM_INLINE bool check(int peer, const Envelope& expected,
                                         const Envelope& sent) const {
    if (expected.fits(sent)) return true;
    device::detail::report(
        machine, call.watch,
        {Status::mismatch, Operation::receive, peer, 0, 0, expected.quoted(), sent.quoted()});
    return false;
  }

  /// After find_full() has found nothing: whether the peer sends no more unless it is asked.
  [[nodiscard]] SYMMEM_INLINE static bool must_ask(const News& next) {
    return !is_one_slot(full(next)) && full(next) != News::kSlots;
  }
  /// Adds a receive's tag to the asks, or kNoTag if it has a piece waiting. Until the peer fills
  /// another slot the list only grows, so the peer may be reading what is there.
  SYMMEM_INLINE void ask(int peer, int tag, News& next) const {
    SYMMEM_NO_UNROLL
    for (std::uint32_t slots = full(next); slots != 0; slots &= slots - 1) {
      // find_full() has seen it arrive.
      const Packet packet = machine.load_packet(&end(call.rank, peer).labels[lowest(slots)][1]);
      if (static_cast<std::int32_t>(packet.low) == tag) tag = kNoTag;
    }
    asks(peer, call.rank)[next.asks++] = tag;
  }

  [[nodiscard]] SYMMEM_INLINE bool is_small(const Envelope& message) const {
    return message.bytes <= call.as<MessageWork>().small_bytes;
  }
  /// Every stripe carries at least one piece of a message, and so compares its envelope.
  [[nodiscard]] SYMMEM_INLINE std::size_t pieces(const Envelope& message) const {
    const std::size_t round = std::size_t{call.layout.fifo_half_bytes} * call.layout.fifo_count;
    return message.bytes <= round ? 1 : (message.bytes + round - 1) / round;
  }

  // In all threads.

  /// This thread's first word of a small send, to be loaded before the slot is known.
  [[nodiscard]] SYMMEM_INLINE Words<1> first_word(const Posting& message) const {
    return message.is_send && is_small(message.envelope) ? word_of(message, machine.thread())
                                                         : Words<1>{};
  }
  /// False in a thread that gave up on a packet.
  [[nodiscard]] SYMMEM_INLINE bool copy(const Posting& message, std::uint64_t moved,
                                        const SlotMove& move, const Words<1>& first) const {
    if (move.flag == 0) return copy_pieces(message, moved, move), true;
    if (message.is_send) return send_packets(message, move, first), true;
    return receive_packets(message, move);
  }

  SYMMEM_INLINE void send_packets(const Posting& message, const SlotMove& move,
                                  Words<1> word) const {
    Packet* to = part<Packet>(message.peer, layout().packets(call.rank, move.slot));
    const bool scrubs = move.flag % kScrubEvery == 0;
    const auto is_sent = [&](std::uint32_t packet) {
      return scrubs ? packet < slot_packets() : left_at(message, packet) != 0;
    };
    SYMMEM_NO_UNROLL
    for (std::uint32_t packet = machine.thread(); is_sent(packet);) {
      machine.store_packet(to + packet, device::Flagged{move.flag}.pack(word));
      packet += machine.threads();
      word = word_of(message, packet);
    }
  }

  [[nodiscard]] SYMMEM_INLINE bool receive_packets(const Posting& message,
                                                   const SlotMove& move) const {
    Packet* from = part<Packet>(call.rank, layout().packets(message.peer, move.slot));
    SYMMEM_NO_UNROLL
    for (std::uint32_t packet = machine.thread(); left_at(message, packet) != 0;
         packet += machine.threads()) {
      Words<1> word[1];
      if (!receive(message.peer, {move.flag}, from + packet, word)) return false;
      machine.template store<1>(message.data + place_of(packet), word[0], left_at(message, packet));
    }
    return true;
  }

  /// What the envelopes of the messages that are posted now must say.
  [[nodiscard]] SYMMEM_INLINE std::uint16_t rejected() const {
    const auto* lane = reinterpret_cast<const LaneHeader*>(call.lane);
    return static_cast<std::uint16_t>(machine.load_relaxed(&lane->messages_rejected));
  }

  [[nodiscard]] SYMMEM_INLINE const StripeLayout& layout() const {
    return call.as<MessageWork>().layout;
  }
  template <class T>
  [[nodiscard]] SYMMEM_INLINE T* part(int rank, std::uint32_t offset) const {
    return reinterpret_cast<T*>(remote.lanes[rank] +
                                (call.layout.fifos + layout().stripe(number) + offset));
  }
  [[nodiscard]] SYMMEM_INLINE std::uint64_t* news(int hearer, int teller) const {
    return part<std::uint64_t>(hearer, StripeLayout::news()) + teller;
  }
  [[nodiscard]] SYMMEM_INLINE StripeEnd& end(int rank, int peer) const {
    return *part<StripeEnd>(rank, layout().end(peer));
  }

 private:
  static_assert(kStripeSlots == 3);

  /// A longer move would keep the block from the other direction, and from other messages.
  static constexpr std::uint32_t kMostDirectPieces = 16;
  /// A flag has 16 bits, so a packet left alone for 2^16 uses of its slot would match again.
  static constexpr std::uint32_t kScrubEvery = 1U << 15;
  static constexpr std::uint32_t kWordBytes = sizeof(Words<1>);

  SYMMEM_INLINE static int lowest(std::uint32_t slots) {
    return (slots & 1) != 0 ? 0 : (slots & 2) != 0 ? 1 : 2;
  }
  /// Or none.
  SYMMEM_INLINE static bool is_one_slot(std::uint32_t slots) { return (slots & (slots - 1)) == 0; }
  SYMMEM_INLINE static std::uint32_t full(const News& next) { return next.seen ^ next.emptied; }

  [[nodiscard]] SYMMEM_INLINE std::int32_t* asks(int sender, int receiver) const {
    return part<std::int32_t>(sender, layout().asks(receiver));
  }

  /// Each filling writes all of a label, so one bit tells it from the last.
  SYMMEM_INLINE static device::Flagged label_form(std::uint32_t filled, int slot) {
    return {2 | (filled >> slot & 1)};
  }

  template <int kCount>
  [[nodiscard]] SYMMEM_INLINE bool receive(int sender, const device::Flagged& form, Packet* from,
                                           Words<1> (&words)[kCount]) const {
    const auto wait = [&](int i) {
      return await_message_packet(device::detail::for_cold_code(machine), call, sender, form,
                                  from + i);
    };
    return device::detail::receive_packets(
        machine, form, call.watch.spins, [](int) { return true; }, [&](int i) { return from + i; },
        wait, {}, words);
  }

  /// An invitation may answer an earlier message, or one with another tag.
  SYMMEM_INLINE void follow(const StripeEnd::Invitation& invitation, int peer,
                            const Envelope& envelope, const MessageProgress& progress,
                            SlotMove& move) const {
    if (invitation.tag != envelope.tag || invitation.label < progress.first_label) return;
    const std::uint64_t left = pieces(envelope) - progress.moved;
    move.direct = left < kMostDirectPieces ? static_cast<std::uint32_t>(left) : kMostDirectPieces;
    // Relaxed: every rank wrote the entry before any could name the segment.
    const std::uint64_t segment = machine.load_relaxed(
        call.segments + ((invitation.location >> kSlotShift) * call.world_size + peer));
    move.destination =
        reinterpret_cast<std::byte*>(segment + invitation.location % (Location{1} << kSlotShift));
  }

  SYMMEM_INLINE void copy_pieces(const Posting& message, std::uint64_t moved,
                                 const SlotMove& move) const {
    const bool is_send = message.is_send;
    if (move.direct != 0 && !is_send) return;
    const std::size_t bytes = message.envelope.bytes;
    const std::uint32_t unit = call.layout.fifo_count * kLinePair;
    std::uint32_t each = call.layout.fifo_half_bytes;
    if (bytes < std::size_t{each} * call.layout.fifo_count) {
      each = (static_cast<std::uint32_t>(bytes) + unit - 1) / unit * kLinePair;
    }
    const std::uint32_t fifo =
        (is_send ? call.rank : message.peer) * call.layout.fifo_count + number;
    std::byte* buffer = remote.lanes[is_send ? message.peer : call.rank] +
                        (call.layout.fifo_buffers +
                         (fifo * kStripeSlots + move.slot) * call.layout.fifo_half_bytes);
    SYMMEM_NO_UNROLL
    for (std::uint64_t piece = moved; piece < moved + move.pieces(); ++piece) {
      const Piece part{(piece * call.layout.fifo_count + number) * each, each, bytes};
      std::byte* own = message.data + part.begin;
      std::byte* theirs = move.direct != 0 ? move.destination + part.begin : buffer;
      machine.copy(is_send ? own : theirs, is_send ? theirs : own, part.bytes,
                   is_send && move.direct == 0 ? Reuse::soon : Reuse::later);
    }
  }

  // A small message fills the stripes' packets one stripe after the other.

  [[nodiscard]] SYMMEM_INLINE std::uint32_t slot_packets() const { return layout().slot_packets(); }
  /// Where a slot's packet lies in the message, and what is left from there; 0 past either's end.
  [[nodiscard]] SYMMEM_INLINE std::uint32_t place_of(std::uint32_t packet) const {
    return (number * slot_packets() + packet) * kWordBytes;
  }
  [[nodiscard]] SYMMEM_INLINE std::uint32_t left_at(const Posting& message,
                                                    std::uint32_t packet) const {
    const auto bytes = static_cast<std::uint32_t>(message.envelope.bytes);
    return packet < slot_packets() && place_of(packet) < bytes ? bytes - place_of(packet) : 0;
  }
  [[nodiscard]] SYMMEM_INLINE Words<1> word_of(const Posting& message, std::uint32_t packet) const {
    const std::uint32_t left = left_at(message, packet);
    return left == 0 ? Words<1>{} : machine.template load<1>(message.data + place_of(packet), left);
  }
};

}  // namespace symmem::detail
