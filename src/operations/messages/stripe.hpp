#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/collective.hpp"
#include "protocol/fifos.hpp"

// On a GPU every message is cut into stripes, which move independently. A stripe has a table of the
// rank's pending messages, in the order of their posting, and three slots from each peer.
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
  [[nodiscard]] SYMMEM_INLINE std::uint32_t bits() const {
    return filled | emptied << 4 | seen << 8 | asks << 12;
  }
};

/// One block's use of a stripe. All but doorbell() and the lock's own functions need the lock.
template <class M>
struct Stripe {
  const M& machine;
  const Call& call;
  const Remote& remote;
  std::uint32_t number;

  /// Changes with anything that could let a message move. Relaxed: it only says when to look.
  [[nodiscard]] SYMMEM_INLINE std::uint64_t doorbell() const {
    std::uint64_t sum = machine.load_relaxed(&header().posts);
    for (int peer = 0; peer < call.world_size; ++peer) {
      sum += machine.load_relaxed(news(call.rank, peer));
    }
    return sum;
  }

  // In one thread.

  /// It needs no deadline: a holder is running, and waits for nothing.
  [[nodiscard]] SYMMEM_INLINE std::uint32_t lock() const {
    const std::uint32_t ticket = machine.add_relaxed(&header().tickets, 1);
    // Acquire: pairs with unlock(), in another kernel.
    while (machine.load_acquire(&header().serving) != ticket) machine.rest(1);
    return ticket;
  }
  [[nodiscard]] SYMMEM_INLINE bool is_wanted(std::uint32_t ticket) const {
    return machine.load_relaxed(&header().tickets) != ticket + 1;
  }
  SYMMEM_INLINE void unlock(std::uint32_t ticket) const {
    machine.store_release(&header().serving, ticket + 1);
  }

  /// False if the table has no room for them.
  [[nodiscard]] SYMMEM_INLINE bool post(std::uint64_t request, const Posting* postings,
                                        int count) const {
    int& entries = header().entries;
    if (entries + count > static_cast<int>(call.layout.fifo_depth)) return false;
    const auto* lane = reinterpret_cast<const LaneHeader*>(call.lane);
    for (int index = 0; index < count; ++index) {
      StripeEntry& entry = table()[entries++];
      entry = {postings[index], request, 0, kNoSlot};
      entry.posting.envelope.rejected =
          static_cast<std::uint16_t>(machine.load_relaxed(&lane->messages_rejected));
    }
    // The first messages of a batch may have ended before these.
    machine.store_relaxed(ended(request), 0);
    machine.store_relaxed(&header().posts, machine.load_relaxed(&header().posts) + 1);
    return true;
  }

  /// The peer of the request's first pending message, or kNobody.
  [[nodiscard]] SYMMEM_INLINE int awaited_by(std::uint64_t request) const {
    const int index = find([&](const StripeEntry& entry) { return entry.request == request; });
    return index < 0 ? device::detail::kNobody : table()[index].posting.peer;
  }
  /// Whom to blame if the table stays full.
  [[nodiscard]] SYMMEM_INLINE int oldest_peer() const {
    return header().entries == 0 ? call.rank : table()[0].posting.peer;
  }

  /// Counts the pieces that have moved, and drops the messages that have ended. False if none moved.
  [[nodiscard]] SYMMEM_INLINE bool retire() const {
    const int entries = header().entries;
    bool has_moved = false;
    int kept = 0;
    for (int index = 0; index < entries; ++index) {
      StripeEntry& entry = table()[index];
      if (entry.slot != kNoSlot) {
        has_moved = true;
        entry.slot = kNoSlot;
        ++entry.moved;
      }
      if (entry.moved < pieces(entry)) {
        if (kept++ != index) table()[kept - 1] = entry;
        continue;
      }
      const bool has_more = (kept > 0 && table()[kept - 1].request == entry.request) ||
                            (index + 1 < entries && table()[index + 1].request == entry.request);
      // Release: whoever learns this may use the request's memory.
      if (!has_more && entry.request != 0) machine.store_release(ended(entry.request), entry.request);
    }
    header().entries = kept;
    return has_moved;
  }

  // In all threads, with the block in step between them.

  /// Chooses one piece each way for each peer. False in a thread that found a mismatch.
  [[nodiscard]] SYMMEM_INLINE bool plan() const {
    bool ok = true;
    SYMMEM_NO_UNROLL
    for (int peer = machine.thread(); peer < call.world_size; peer += machine.threads()) {
      if (find([&](const StripeEntry& entry) { return entry.posting.peer == peer; }) < 0) continue;
      // Acquire: pairs with tell().
      const News heard = News::in(machine.load_acquire(news(call.rank, peer)));
      StripeEnd& own = end(call.rank, peer);
      News next = News::in(own.told);
      plan_send(peer, heard, next);
      ok = plan_receive(peer, heard, next) && ok;
      own.to_tell = next.bits();
    }
    return ok;
  }

  SYMMEM_INLINE void copy() const {
    const int entries = header().entries;
    SYMMEM_NO_UNROLL
    for (int index = 0; index < entries; ++index) {
      const StripeEntry& entry = table()[index];
      if (entry.slot == kNoSlot) continue;
      const Piece part = next_piece(entry);
      const bool is_send = entry.posting.is_send;
      const int peer = entry.posting.peer;
      std::byte* own = entry.posting.data + part.begin;
      std::byte* slot = buffer(is_send ? peer : call.rank, is_send ? call.rank : peer, entry.slot);
      machine.copy(is_send ? own : slot, is_send ? slot : own, part.bytes,
                   is_send ? Reuse::soon : Reuse::later);
    }
  }

  SYMMEM_INLINE void tell() const {
    SYMMEM_NO_UNROLL
    for (int peer = machine.thread(); peer < call.world_size; peer += machine.threads()) {
      StripeEnd& own = end(call.rank, peer);
      if (own.to_tell == own.told % News::kChange) continue;
      own.told = (own.told / News::kChange + 1) * News::kChange + own.to_tell;
      // Release: covers the label and the asks, and the block's copies, which a sync has gathered.
      machine.store_release(news(peer, call.rank), own.told);
    }
  }

 private:
  static constexpr int kNoTag = -1;

  SYMMEM_INLINE static bool is_one_slot(std::uint32_t slots) { return (slots & (slots - 1)) == 0; }

  SYMMEM_INLINE void plan_send(int peer, const News& heard, News& next) const {
    const std::uint32_t empty = ~(next.filled ^ heard.emptied) & News::kSlots;
    int index = empty == 0 ? -1 : oldest(peer, true, kNoTag);
    if (index >= 0 && is_one_slot(empty)) {
      index = -1;
      const std::uint32_t asked = heard.seen == next.filled ? heard.asks : 0;
      for (std::uint32_t ask = 0; ask < asked && index < 0; ++ask) {
        const int tag = asks(call.rank, peer)[ask];
        if (tag != kNoTag) index = oldest(peer, true, tag);
      }
    }
    if (index < 0) return;
    int slot = 0;
    while ((empty >> slot & 1) == 0) ++slot;
    table()[index].slot = slot;
    end(peer, call.rank).labels[slot] = {table()[index].posting.envelope,
                                         end(call.rank, peer).pieces_sent++};
    next.filled ^= 1U << slot;
  }

  [[nodiscard]] SYMMEM_INLINE bool plan_receive(int peer, const News& heard, News& next) const {
    if (next.seen != heard.filled) next.asks = 0;
    next.seen = heard.filled;
    const std::uint32_t full = heard.filled ^ next.emptied;
    const StripeEnd::Label* labels = end(call.rank, peer).labels;
    int chosen = kNoSlot;
    int index = -1;
    for (int slot = 0; slot < kStripeSlots; ++slot) {
      if ((full >> slot & 1) == 0) continue;
      if (chosen != kNoSlot && labels[chosen].number < labels[slot].number) continue;
      const int receive = oldest(peer, false, labels[slot].envelope.tag);
      if (receive < 0 || is_held_back(receive)) continue;
      chosen = slot;
      index = receive;
    }
    if (chosen == kNoSlot) {
      if (!is_one_slot(full) && full != News::kSlots) ask(peer, full, next);
      return true;
    }
    const Envelope& expected = table()[index].posting.envelope;
    if (!expected.fits(labels[chosen].envelope)) {
      device::detail::report(machine, call.watch,
                             {Status::mismatch, Operation::receive, peer, 0, 0, expected.quoted(),
                              labels[chosen].envelope.quoted()});
      return false;
    }
    table()[index].slot = chosen;
    next.emptied ^= 1U << chosen;
    return true;
  }

  /// Names the tags of the receives from the peer that have no piece waiting. Until the peer fills
  /// another slot the list only grows, so the peer may be reading what is there.
  SYMMEM_INLINE void ask(int peer, std::uint32_t full, News& next) const {
    const StripeEnd::Label* labels = end(call.rank, peer).labels;
    std::uint32_t place = 0;
    for (int index = 0; index < header().entries; ++index) {
      const Posting& posting = table()[index].posting;
      if (posting.peer != peer || posting.is_send || place++ < next.asks) continue;
      int tag = posting.envelope.tag;
      for (int slot = 0; slot < kStripeSlots; ++slot) {
        if ((full >> slot & 1) != 0 && labels[slot].envelope.tag == tag) tag = kNoTag;
      }
      asks(peer, call.rank)[next.asks++] = tag;
    }
  }

  /// Whether the receive's next piece would overwrite one that has yet to be sent.
  [[nodiscard]] SYMMEM_INLINE bool is_held_back(int index) const {
    const StripeEntry& receive = table()[index];
    if (!receive.posting.is_in_place || index == 0) return false;
    const StripeEntry& send = table()[index - 1];
    return send.request == receive.request && send.moved <= receive.moved;
  }

  template <class Test>
  [[nodiscard]] SYMMEM_INLINE int find(Test test) const {
    const int entries = header().entries;
    for (int index = 0; index < entries; ++index) {
      if (test(table()[index])) return index;
    }
    return -1;
  }
  [[nodiscard]] SYMMEM_INLINE int oldest(int peer, bool is_send, int tag) const {
    return find([&](const StripeEntry& entry) {
      return entry.posting.peer == peer && entry.posting.is_send == is_send &&
             (tag == kNoTag || entry.posting.envelope.tag == tag);
    });
  }

  /// Every stripe carries at least one piece of a message, and so compares its envelope.
  [[nodiscard]] SYMMEM_INLINE std::size_t pieces(const StripeEntry& entry) const {
    const std::size_t bytes = entry.posting.envelope.bytes;
    const std::size_t round = std::size_t{call.layout.fifo_half_bytes} * call.layout.fifo_count;
    return bytes <= round ? 1 : (bytes + round - 1) / round;
  }
  [[nodiscard]] SYMMEM_INLINE Piece next_piece(const StripeEntry& entry) const {
    const std::size_t bytes = entry.posting.envelope.bytes;
    const std::size_t unit = call.layout.fifo_count * kLinePair;
    std::size_t each = (bytes + unit - 1) / unit * kLinePair;
    if (each > call.layout.fifo_half_bytes) each = call.layout.fifo_half_bytes;
    return {(entry.moved * call.layout.fifo_count + number) * each, each, bytes};
  }

  [[nodiscard]] SYMMEM_INLINE StripeLayout layout() const {
    return {static_cast<std::size_t>(call.world_size), call.layout.fifo_depth};
  }
  template <class T>
  [[nodiscard]] SYMMEM_INLINE T* part(int rank, std::size_t offset) const {
    return reinterpret_cast<T*>(remote.lanes[rank] + call.layout.fifos + layout().stripe(number) +
                                offset);
  }
  [[nodiscard]] SYMMEM_INLINE StripeHeader& header() const {
    return *part<StripeHeader>(call.rank, 0);
  }
  [[nodiscard]] SYMMEM_INLINE StripeEntry* table() const {
    return part<StripeEntry>(call.rank, layout().table());
  }
  [[nodiscard]] SYMMEM_INLINE std::uint64_t* news(int hearer, int teller) const {
    return part<std::uint64_t>(hearer, StripeLayout::news()) + teller;
  }
  [[nodiscard]] SYMMEM_INLINE StripeEnd& end(int rank, int peer) const {
    return part<StripeEnd>(rank, layout().ends())[peer];
  }
  [[nodiscard]] SYMMEM_INLINE std::int32_t* asks(int sender, int receiver) const {
    return part<std::int32_t>(sender, layout().asks()) +
           static_cast<std::size_t>(receiver) * call.layout.fifo_depth;
  }
  [[nodiscard]] SYMMEM_INLINE std::uint64_t* ended(std::uint64_t request) const {
    std::byte* words = call.lane + call.layout.fifos + layout().ended(request);
    return reinterpret_cast<std::uint64_t*>(words) + number;
  }
  [[nodiscard]] SYMMEM_INLINE std::byte* buffer(int receiver, int sender, int slot) const {
    const std::size_t fifo = static_cast<std::size_t>(sender) * call.layout.fifo_count + number;
    return remote.lanes[receiver] + call.layout.fifo_buffers +
           (fifo * kStripeSlots + slot) * call.layout.fifo_half_bytes;
  }
};

}  // namespace symmem::detail
