#pragma once

#include <cstdint>

#include "operations/messages/lone_call.hpp"
#include "operations/messages/stripe.hpp"
#include "operations/messages/work.hpp"

// Messages on a GPU. One kernel does all three things that a request needs: it posts messages to
// the stripes' tables, it moves whatever is in those, and it waits for the request to end. Since
// any kernel that waits moves all messages, no request needs a kernel or a stream of its own.
namespace symmem::detail {

/// What a block's first thread knows of its stripes.
struct Standing {
  /// The stripes that have yet to take the postings, one bit each.
  std::uint32_t unposted;
  bool has_failed = false;
  // Of the latest round of turns.
  int awaited = device::detail::kNobody;
  /// Whether another could do more, although the doorbell is silent.
  bool has_more = false;
};

template <class M, class Visit>
SYMMEM_INLINE void for_each_stripe(const M& machine, const Call& call, const Remote& remote,
                                   Visit visit) {
  SYMMEM_NO_UNROLL
  for (std::uint32_t number = machine.block(); number < call.layout.fifo_count;
       number += machine.blocks()) {
    visit(Stripe<M>{machine, call, {machine, call, remote, number}});
  }
}

/// Whether the kernel may post, and is the only one that does: otherwise the stripes could take two
/// kernels' messages in different orders. See Session::count_start(). In the first thread, it
/// borrows the block's stripes if `may_be_alone`, and sets the bits of their uses in `uses`.
template <class M>
SYMMEM_INLINE bool claim_stripes(const M& machine, const Call& call, const Remote& remote,
                                 bool may_be_alone, std::uint32_t& uses) {
  LaneHeader& header = *reinterpret_cast<LaneHeader*>(call.lane);
  Status status = Status::ok;
  if (machine.thread() == 0) {
    const std::uint64_t finished = machine.load_relaxed(&header.messages_finished);
    const std::uint64_t started =
        machine.add_relaxed(&header.messages_started, share_of_call(machine));
    const bool may_publish = device::detail::may_publish(machine, call.watch);
    if (may_be_alone) {
      for_each_stripe(machine, call, remote,
                      [&](const Stripe<M>& stripe) { uses |= stripe.borrow(); });
    }
    if (started >> kCallShift != finished >> kCallShift) status = Status::lane_busy;
    if (!may_publish) status = Status::stopped;
  }
  return machine.sync_all(
      device::detail::settle(machine, call.watch, {status, call.rank}, call.operation));
}

/// Posts and moves what can be, with the stripe's lock. A failure is looked for only in here: a
/// kernel that leaves because of one thus knows that no other still touches its request's memory.
template <class M>
SYMMEM_INLINE void take_turn(const M& machine, const Stripe<M>& stripe, Standing& standing) {
  using device::detail::kNobody;
  const auto& work = stripe.call.template as<MessageWork>();
  const std::uint32_t bit = 1U << stripe.slots.number;
  const auto awaited = [&] {
    if ((standing.unposted & bit) != 0) return stripe.oldest_peer();
    return work.waits ? stripe.awaited_by(work.request) : kNobody;
  };
  const bool is_first = machine.thread() == 0;
  std::uint32_t ticket = 0;
  bool has_failed = false;
  bool has_moved = false;
  bool goes_on = true;
  if (is_first) {
    ticket = stripe.lock();
    has_failed = device::has_failed(machine, stripe.call.watch);
    const bool posts = (standing.unposted & bit) != 0;
    if (posts && !has_failed && stripe.post(work.request, work.postings, work.count)) {
      standing.unposted &= ~bit;
    }
    goes_on = !has_failed && (posts || awaited() != kNobody);
  }
  // It also hands the table from the first thread to the others, and their ends of the stripe back.
  while (machine.sync_all(goes_on)) {
    if (!machine.sync_all(stripe.plan()) || !machine.sync_all(stripe.copy())) {
      has_failed = true;
      break;
    }
    stripe.tell();
    if (!is_first) continue;
    has_moved = stripe.retire();
    goes_on = has_moved && (standing.unposted & bit) == 0 && awaited() != kNobody &&
              !stripe.is_wanted(ticket);
  }
  if (!is_first) return;
  if (has_failed) {
    standing.has_failed = true;
  } else if (const int peer = awaited(); peer != kNobody) {
    standing.awaited = peer;
    standing.has_more = standing.has_more || has_moved;
  }
  stripe.unlock(ticket);
}

template <class M>
SYMMEM_INLINE bool serve_tables(const M& machine, const Call& call, const Remote& remote) {
  using namespace device::detail;
  Standing standing{call.as<MessageWork>().count != 0 ? ~0U : 0U};
  // As it was before the latest turns, so that no news during them is missed.
  std::uint64_t doorbell = ~std::uint64_t{0};
  const auto has_rung = [&] {
    const std::uint64_t before = doorbell;
    doorbell = 0;
    for_each_stripe(machine, call, remote,
                    [&](const Stripe<M>& stripe) { doorbell += stripe.doorbell(); });
    return doorbell != before;
  };
  do {
    standing.awaited = kNobody;
    standing.has_more = false;
    for_each_stripe(machine, call, remote,
                    [&](const Stripe<M>& stripe) { take_turn(machine, stripe, standing); });
    if (standing.awaited == kNobody || standing.has_more || standing.has_failed) continue;
    const Outcome outcome =
        wait_for(machine, call.watch, standing.awaited, has_rung, [](int) { return false; });
    settle(machine, call.watch, outcome, call.operation);
  } while (!machine.sync_all(standing.awaited == kNobody));
  return machine.sync_all(!standing.has_failed);
}

template <class M>
SYMMEM_INLINE bool post_and_serve(const M& machine, const Call& call, const Remote& remote) {
  const auto& work = call.as<MessageWork>();
  // Taking several stripes one after the other would tie a send to its receive.
  const bool has_one_stripe = machine.blocks() == static_cast<int>(call.layout.fifo_count);
  const bool may_be_alone = work.request == 0 && (work.count == 1 || has_one_stripe);
  HeadStart head_start;
  if (may_be_alone && has_one_stripe) {
    head_start.load(Slots<M>{machine, call, remote, static_cast<std::uint32_t>(machine.block())},
                    work);
  }
  std::uint32_t uses = StripeHeader::kUnused;
  if (work.count != 0 && !claim_stripes(machine, call, remote, may_be_alone, uses)) return false;
  head_start.is_current = uses == StripeHeader::kUnused;
  bool ok = true;
  if (machine.sync_all(may_be_alone && (uses & StripeHeader::kHasEntries) == 0)) {
    for_each_stripe(machine, call, remote, [&](const Stripe<M>& stripe) {
      ok = ok && LoneCall<M>(stripe.slots, work).run(head_start);
    });
  } else {
    ok = serve_tables(machine, call, remote);
  }
  if (ok && work.count != 0 && machine.thread() == 0) {
    machine.count(&reinterpret_cast<LaneHeader*>(call.lane)->messages_finished,
                  share_of_call(machine));
  }
  return ok;
}

/// The host's messages go through rings instead.
template <class M>
SYMMEM_INLINE bool move_messages(const M& machine, const Call& call, const Remote& remote) {
  if constexpr (M::kQueued) {
    return post_and_serve(machine, call, remote);
  } else {
    return false;
  }
}

/// The letters of a few messages between hosts, which lie one after the other at Call::output.
struct EnvelopeWork {
  static constexpr int kMost = 2;
  static constexpr std::size_t kPayloadBytes = 1024;
  static constexpr std::size_t kLetterBytes = kLinePair + kPayloadBytes;

  struct Header {
    Envelope envelope;
    /// Not after its sender has failed, nor once it has been read.
    bool is_valid;
  };

  /// Their peers are places on these hosts.
  Posting postings[kMost];
  int hosts[kMost];
  int count;
  /// Whether to write the sends' letters, or to check the receives'.
  bool are_sent;
};

template <class M>
SYMMEM_INLINE bool pass_envelopes(const M& machine, const Call& call, const Remote&) {
  const auto& work = call.as<EnvelopeWork>();
  bool all_ok = true;
  for (int slot = 0; slot < work.count; ++slot) {
    const Posting& message = work.postings[slot];
    if (message.is_send != work.are_sent) continue;
    std::byte* payload = call.output + slot * EnvelopeWork::kLetterBytes + kLinePair;
    auto& header = *reinterpret_cast<EnvelopeWork::Header*>(payload - kLinePair);
    bool ok = true;
    if (machine.thread() == 0) {
      ok = device::detail::may_publish(machine, call.watch);
      if (!message.is_send && !(header.is_valid && message.envelope.fits(header.envelope))) {
        ok = false;
        device::detail::report(machine, call.watch,
                               {header.is_valid ? Status::mismatch : Status::peer_gone,
                                Operation::receive, message.peer, work.hosts[slot] + 1, 0,
                                message.envelope.quoted(), header.envelope.quoted()});
      }
      device::detail::settle(machine, call.watch, {ok ? Status::ok : Status::stopped, call.rank},
                             call.operation);
      header = {message.envelope, ok && message.is_send};
    }
    ok = machine.sync_all(ok);
    all_ok = all_ok && ok;
    if (!ok || message.envelope.bytes > EnvelopeWork::kPayloadBytes) continue;
    machine.copy(message.is_send ? message.data : payload, message.is_send ? payload : message.data,
                 message.envelope.bytes, Reuse::soon);
  }
  return all_ok;
}

// clang-format off
#define SYMMEM_PROTOCOLS_messages(X) \
  X(move_messages, kBulkThreads, moving) \
  X(pass_envelopes, kBulkThreads, moving)
// clang-format on
SYMMEM_PROTOCOLS_messages(SYMMEM_DECLARE_PROTOCOL)

}  // namespace symmem::detail
