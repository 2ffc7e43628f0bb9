#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/collective.hpp"
#include "protocol/fifos.hpp"

// On a GPU every message is cut into stripes, which move independently. A stripe has three slots
// from each peer.
//
// A sender fills slots with pieces of its oldest message. A receiver empties them into the oldest
// receive with the piece's tag, and leaves a piece that has none. Two such pieces would stop all
// other tags, so the last free slot is kept for a tag that the receiver has asked for.
namespace symmem::detail {

/// All that one rank tells another of a stripe. It is one word, so that one flag serves both ways.
struct News {
  /// Each slot's bit flips when the teller fills the hearer's slot, or empties its own.
  std::uint32_t filled;
  std::uint32_t emptied;
  /// The hearer's `filled` when the teller last looked. The asks hold only while that stands.
  std::uint32_t seen;
  std::uint32_t asks;

  static constexpr std::uint32_t kSlots = (1U << kStripeSlots) - 1;
  /// The upper half of the word counts its changes.
  static constexpr std::uint64_t kChange = std::uint64_t{1} << 32;

  SYMMEM_INLINE static News in(std::uint64_t word) {
    const auto bits = static_cast<std::uint32_t>(word);
    return {bits & kSlots, bits >> 4 & kSlots, bits >> 8 & kSlots, bits >> 12};
  }
  /// The word that has this news, and follows that one.
  [[nodiscard]] SYMMEM_INLINE std::uint64_t after(std::uint64_t word) const {
    const std::uint32_t bits = filled | emptied << 4 | seen << 8 | asks << 12;
    return bits == word % kChange ? word : (word / kChange + 1) * kChange + bits;
  }
};

inline constexpr int kNoTag = -1;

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
  SYMMEM_INLINE void tell(int peer, std::uint64_t word) const {
    end(call.rank, peer).told = word;
    // Release: covers the label and the asks, and the block's copies, which a sync has gathered.
    machine.store_release(news(peer, call.rank), word);
  }
  /// For news of nothing but an emptied slot.
  SYMMEM_INLINE void tell_emptied(int peer, std::uint64_t word) const {
    end(call.rank, peer).told = word;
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
    const int slot = (empty & 1) != 0 ? 0 : (empty & 2) != 0 ? 1 : 2;
    if (!is_one_slot(empty)) return slot;
    const std::uint32_t asked = heard.seen == next.filled ? heard.asks : 0;
    SYMMEM_NO_UNROLL
    for (std::uint32_t ask = 0; ask < asked; ++ask) {
      const int tag = asks(call.rank, peer)[ask];
      if (tag != kNoTag && has_send(tag)) return slot;
    }
    return kNoSlot;
  }
  /// The label has the number that StripeEnd::pieces_sent gives.
  SYMMEM_INLINE void claim(int peer, int slot, const StripeEnd::Label& label, News& next) const {
    end(peer, call.rank).labels[slot] = label;
    end(call.rank, peer).pieces_sent = label.number + 1;
    next.filled ^= 1U << slot;
  }

  /// The slot with the oldest piece for which `is_wanted(tag)` holds, or kNoSlot.
  template <class IsWanted>
  [[nodiscard]] SYMMEM_INLINE int find_full(int peer, const News& heard, News& next,
                                            IsWanted is_wanted, StripeEnd::Label& found) const {
    if (next.seen != heard.filled) next.asks = 0;
    next.seen = heard.filled;
    int chosen = kNoSlot;
    for (int slot = 0; slot < kStripeSlots; ++slot) {
      if ((full(next) >> slot & 1) == 0) continue;
      const StripeEnd::Label label = end(call.rank, peer).labels[slot];
      if (chosen != kNoSlot && found.number < label.number) continue;
      if (!is_wanted(label.envelope.tag)) continue;
      chosen = slot;
      found = label;
    }
    return chosen;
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
    const StripeEnd::Label* labels = end(call.rank, peer).labels;
    for (int slot = 0; slot < kStripeSlots; ++slot) {
      if ((full(next) >> slot & 1) != 0 && labels[slot].envelope.tag == tag) tag = kNoTag;
    }
    asks(peer, call.rank)[next.asks++] = tag;
  }

  /// Every stripe carries at least one piece of a message, and so compares its envelope.
  [[nodiscard]] SYMMEM_INLINE std::size_t pieces(const Posting& message) const {
    const std::size_t bytes = message.envelope.bytes;
    const std::size_t round = std::size_t{call.layout.fifo_half_bytes} * call.layout.fifo_count;
    return bytes <= round ? 1 : (bytes + round - 1) / round;
  }
  /// In all threads.
  SYMMEM_INLINE void copy(const Posting& message, std::size_t piece, int slot) const {
    const std::size_t bytes = message.envelope.bytes;
    const std::uint32_t unit = call.layout.fifo_count * kLinePair;
    std::uint32_t each = call.layout.fifo_half_bytes;
    if (bytes < std::size_t{each} * call.layout.fifo_count) {
      each = (static_cast<std::uint32_t>(bytes) + unit - 1) / unit * kLinePair;
    }
    const Piece part{(piece * call.layout.fifo_count + number) * each, each, bytes};
    const bool is_send = message.is_send;
    const int sender = is_send ? call.rank : message.peer;
    const std::size_t fifo = static_cast<std::size_t>(sender) * call.layout.fifo_count + number;
    std::byte* buffer = remote.lanes[is_send ? message.peer : call.rank] +
                        call.layout.fifo_buffers +
                        (fifo * kStripeSlots + slot) * call.layout.fifo_half_bytes;
    std::byte* own = message.data + part.begin;
    machine.copy(is_send ? own : buffer, is_send ? buffer : own, part.bytes,
                 is_send ? Reuse::soon : Reuse::later);
  }

  /// What the envelopes of the messages that are posted now must say.
  [[nodiscard]] SYMMEM_INLINE std::uint16_t rejected() const {
    const auto* lane = reinterpret_cast<const LaneHeader*>(call.lane);
    return static_cast<std::uint16_t>(machine.load_relaxed(&lane->messages_rejected));
  }

  [[nodiscard]] SYMMEM_INLINE StripeLayout layout() const {
    return {static_cast<std::size_t>(call.world_size), call.layout.fifo_depth};
  }
  template <class T>
  [[nodiscard]] SYMMEM_INLINE T* part(int rank, std::size_t offset) const {
    return reinterpret_cast<T*>(remote.lanes[rank] + call.layout.fifos + layout().stripe(number) +
                                offset);
  }
  [[nodiscard]] SYMMEM_INLINE std::uint64_t* news(int hearer, int teller) const {
    return part<std::uint64_t>(hearer, StripeLayout::news()) + teller;
  }
  [[nodiscard]] SYMMEM_INLINE StripeEnd& end(int rank, int peer) const {
    return part<StripeEnd>(rank, layout().ends())[peer];
  }

 private:
  static_assert(kStripeSlots == 3);

  /// Or none.
  SYMMEM_INLINE static bool is_one_slot(std::uint32_t slots) { return (slots & (slots - 1)) == 0; }
  SYMMEM_INLINE static std::uint32_t full(const News& next) { return next.seen ^ next.emptied; }

  [[nodiscard]] SYMMEM_INLINE std::int32_t* asks(int sender, int receiver) const {
    return part<std::int32_t>(sender, layout().asks()) +
           static_cast<std::size_t>(receiver) * call.layout.fifo_depth;
  }
};

}  // namespace symmem::detail
