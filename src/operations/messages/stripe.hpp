#pragma once

#include <cstddef>
#include <cstdint>

#include "operations/messages/slots.hpp"

namespace symmem::detail {

/// A stripe's table of the rank's pending messages, in the order of their posting, as one block
/// uses it. All but doorbell(), borrow() and lock() need the lock.
template <class M>
struct Stripe {
  const M& machine;
  const Call& call;
  Slots<M> slots;

  /// Changes with anything that could let a message move. Relaxed: it only says when to look.
  [[nodiscard]] SYMMEM_INLINE std::uint64_t doorbell() const {
    std::uint64_t sum = machine.load_relaxed(&header().posts);
    for (int peer = 0; peer < call.world_size; ++peer) {
      sum += machine.load_relaxed(slots.news(call.rank, peer));
    }
    return sum;
  }

  // In one thread.

  /// For a LoneCall, beside which nothing is posted, and which may have the slots unless there are
  /// entries. Gives StripeHeader::use.
  [[nodiscard]] SYMMEM_INLINE std::uint32_t borrow() const {
    const std::uint32_t use = machine.load_relaxed(&header().use);
    if (use == StripeHeader::kHadEntries) {
      // Pairs with unlock(), in the kernel that ended the last message. It also makes relaxed news
      // cover what that kernel wrote, as the start of a kernel does for those before.
      machine.fence();
      machine.store_relaxed(&header().use, StripeHeader::kUnused);
    }
    return use;
  }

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
    if (header().entries == 0 && machine.load_relaxed(&header().use) == StripeHeader::kHasEntries) {
      machine.store_release(&header().use, StripeHeader::kHadEntries);
    }
    machine.store_release(&header().serving, ticket + 1);
  }

  /// False if the table has no room for them.
  [[nodiscard]] SYMMEM_INLINE bool post(std::uint64_t request, const Posting* postings,
                                        int count) const {
    const int first = header().entries;
    if (first + count > static_cast<int>(call.layout.fifo_depth)) return false;
    const std::uint16_t rejected = slots.rejected();
    for (int index = 0; index < count; ++index) {
      StripeEntry& entry = table()[first + index];
      entry = {postings[index], request, {}, {kNoSlot, 0, 0, nullptr}};
      entry.posting.envelope.rejected = rejected;
    }
    header().entries = first + count;
    // The first messages of a batch may have ended before these.
    if (request != 0) machine.store_relaxed(ended(request), 0);
    machine.store_relaxed(&header().use, StripeHeader::kHasEntries);
    machine.store_relaxed(&header().posts, machine.load_relaxed(&header().posts) + 1);
    return true;
  }

  /// The peer of the request's first pending message, or kNobody.
  [[nodiscard]] SYMMEM_INLINE int awaited_by(std::uint64_t request) const {
    const StripeEntry* found =
        find([&](const StripeEntry& entry) { return entry.request == request; });
    return found == nullptr ? device::detail::kNobody : found->posting.peer;
  }
  /// Whom to blame if the table stays full.
  [[nodiscard]] SYMMEM_INLINE int oldest_peer() const {
    return header().entries == 0 ? call.rank : table()[0].posting.peer;
  }

  /// Counts the pieces that have moved, and drops the messages that have ended. False if none
  /// moved.
  [[nodiscard]] SYMMEM_INLINE bool retire() const {
    const int entries = header().entries;
    bool has_moved = false;
    int kept = 0;
    for (int index = 0; index < entries; ++index) {
      StripeEntry& entry = table()[index];
      const bool is_moving = entry.move.slot != kNoSlot;
      has_moved = has_moved || is_moving;
      if (is_moving) {
        entry.move.slot = kNoSlot;
        entry.progress.moved += entry.move.pieces();
      }
      if (!is_moving || entry.progress.moved < slots.pieces(entry.posting.envelope)) {
        if (kept++ != index) table()[kept - 1] = entry;
        continue;
      }
      const bool has_more = (kept > 0 && table()[kept - 1].request == entry.request) ||
                            (index + 1 < entries && table()[index + 1].request == entry.request);
      if (has_more || entry.request == 0) continue;
      // Release: whoever learns this may use the request's memory.
      machine.store_release(ended(entry.request), entry.request);
    }
    header().entries = kept;
    return has_moved;
  }

  // In all threads, with the block in step between them.

  /// Chooses one piece each way for each peer. False in a thread that found a mismatch, or gave up.
  [[nodiscard]] SYMMEM_INLINE bool plan() const {
    bool ok = true;
    SYMMEM_NO_UNROLL
    for (int peer = machine.thread(); peer < call.world_size; peer += machine.threads()) {
      StripeEnd& own = slots.end(call.rank, peer);
      const std::uint64_t told = own.to_tell = slots.told(peer);
      if (find([&](const StripeEntry& entry) { return entry.posting.peer == peer; }) == nullptr)
        continue;
      const News heard = slots.hear(peer);
      News next = News::in(told);
      plan_send(peer, heard, next);
      ok = plan_receive(peer, heard, next) && ok;
      own.to_tell = next.after(told);
    }
    return ok;
  }

  /// False in a thread that gave up.
  [[nodiscard]] SYMMEM_INLINE bool copy() const {
    const int entries = header().entries;
    SYMMEM_NO_UNROLL
    for (int index = 0; index < entries; ++index) {
      const StripeEntry& entry = table()[index];
      if (entry.move.slot == kNoSlot) continue;
      const Posting& message = entry.posting;
      if (!slots.copy(message, entry.progress.moved, entry.move, slots.first_word(message))) {
        return false;
      }
    }
    return true;
  }

  SYMMEM_INLINE void tell() const {
    SYMMEM_NO_UNROLL
    for (int peer = machine.thread(); peer < call.world_size; peer += machine.threads()) {
      const StripeEnd& own = slots.end(call.rank, peer);
      if (own.to_tell != slots.told(peer)) slots.tell(peer, own.to_tell);
    }
  }

 private:
  SYMMEM_INLINE void plan_send(int peer, const News& heard, News& next) const {
    StripeEntry* send = nullptr;
    const int slot = slots.find_empty(peer, heard, next, [&](int tag) {
      send = oldest(peer, true, tag);
      return send != nullptr;
    });
    if (slot == kNoSlot) return;
    send->move = slots.claim(peer, send->posting.envelope, send->progress, slot, slots.sent(peer),
                             heard, next);
  }

  [[nodiscard]] SYMMEM_INLINE bool plan_receive(int peer, const News& heard, News& next) const {
    StripeEntry* receive = nullptr;
    const auto has_receive = [&](int tag) {
      StripeEntry* candidate = oldest(peer, false, tag);
      if (candidate == nullptr || is_held_back(candidate)) return false;
      receive = candidate;
      return true;
    };
    SlotLabel label{};
    bool ok = true;
    const int slot = slots.find_full(peer, heard, next, has_receive, label, ok);
    if (slot != kNoSlot) {
      if (!slots.check(peer, receive->posting.envelope, label.envelope)) return false;
      receive->move = slots.take(receive->posting, receive->progress.moved, slot, label, next);
    }
    if (slot != kNoSlot || !ok) return ok;
    std::uint32_t place = 0;
    for (int index = 0; Slots<M>::must_ask(next) && index < header().entries; ++index) {
      const Posting& posting = table()[index].posting;
      if (posting.peer == peer && !posting.is_send && place++ >= next.asks) {
        slots.ask(peer, posting.envelope.tag, next);
      }
    }
    return true;
  }

  /// Whether the receive's next piece would overwrite one that has yet to be sent.
  [[nodiscard]] SYMMEM_INLINE bool is_held_back(const StripeEntry* receive) const {
    if (!receive->posting.is_in_place || receive == table()) return false;
    const StripeEntry* send = receive - 1;
    return send->request == receive->request && send->progress.moved <= receive->progress.moved;
  }

  template <class Test>
  [[nodiscard]] SYMMEM_INLINE StripeEntry* find(Test test) const {
    const int entries = header().entries;
    for (int index = 0; index < entries; ++index) {
      if (test(table()[index])) return table() + index;
    }
    return nullptr;
  }
  [[nodiscard]] SYMMEM_INLINE StripeEntry* oldest(int peer, bool is_send, int tag) const {
    return find([&](const StripeEntry& entry) {
      return entry.posting.peer == peer && entry.posting.is_send == is_send &&
             (tag == kNoTag || entry.posting.envelope.tag == tag);
    });
  }

  [[nodiscard]] SYMMEM_INLINE StripeHeader& header() const {
    return *slots.template part<StripeHeader>(call.rank, 0);
  }
  [[nodiscard]] SYMMEM_INLINE StripeEntry* table() const {
    return slots.template part<StripeEntry>(call.rank, slots.layout().table());
  }
  [[nodiscard]] SYMMEM_INLINE std::uint64_t* ended(std::uint64_t request) const {
    std::byte* words = call.lane + call.layout.fifos + slots.layout().ended(request);
    return reinterpret_cast<std::uint64_t*>(words) + slots.number;
  }
};

}  // namespace symmem::detail
