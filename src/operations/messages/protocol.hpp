#pragma once

#include <cstdint>

#include "operations/messages/stripe.hpp"

// Messages on a GPU. One kernel does all three things that a request needs: it posts messages to the
// stripes' tables, it moves whatever is in those, and it waits for the request to end. Since any
// kernel that waits moves all messages, no request needs a kernel or a stream of its own.
namespace symmem::detail {

struct MessageWork {
  static constexpr int kMostPostings = 2;

  /// Its number on the lane; 0 for a blocking call, of which there is one at a time.
  std::uint64_t request;
  Posting postings[kMostPostings];
  int count;
  /// If not, the kernel ends once they are posted.
  bool waits;
};

/// What a block's first thread knows of its stripes.
struct Standing {
  /// The stripes that have yet to take the postings, one bit each.
  std::uint32_t unposted;
  bool has_failed = false;
  // Of the latest round of turns.
  int awaited = device::detail::kNobody;
  bool has_moved = false;
};

/// Whether the kernel may post, and is the only one that does: otherwise the stripes could take two
/// kernels' messages in different orders. See Session::count_start().
template <class M>
SYMMEM_INLINE bool claim_tables(const M& machine, const Call& call, LaneHeader& header) {
  Status status = Status::ok;
  if (machine.thread() == 0) {
    const std::uint64_t finished = machine.load_relaxed(&header.messages_finished);
    const std::uint64_t started =
        machine.add_relaxed(&header.messages_started, share_of_call(machine));
    if (started >> kCallShift != finished >> kCallShift) status = Status::lane_busy;
    if (!device::detail::may_publish(machine, call.watch)) status = Status::stopped;
  }
  return machine.sync_all(
      device::detail::settle(machine, call.watch, {status, call.rank}, call.operation));
}

/// Posts and moves what can be, with the stripe's lock. A failure is looked for only in here: a
/// kernel that leaves because of one thus knows that no other still touches its request's memory.
template <class M>
SYMMEM_INLINE void take_turn(const M& machine, const Stripe<M>& stripe, Standing& standing) {
  using device::detail::kNobody;
  const Call& call = stripe.call;
  const MessageWork& work = call.as<MessageWork>();
  const std::uint32_t bit = 1U << stripe.number;
  const auto awaited = [&] {
    if ((standing.unposted & bit) != 0) return stripe.oldest_peer();
    return work.waits ? stripe.awaited_by(work.request) : kNobody;
  };
  const bool is_first = machine.thread() == 0;
  std::uint32_t ticket = 0;
  bool has_failed = false;
  bool goes_on = true;
  if (is_first) {
    ticket = stripe.lock();
    has_failed = device::has_failed(machine, call.watch);
    const bool posts = (standing.unposted & bit) != 0;
    if (posts && !has_failed && stripe.post(work.request, work.postings, work.count)) {
      standing.unposted &= ~bit;
    }
    goes_on = !has_failed && (posts || awaited() != kNobody);
  }
  // It also hands the table from the first thread to the others, and their ends of the stripe back.
  while (machine.sync_all(goes_on)) {
    if (!machine.sync_all(stripe.plan())) {
      standing.has_moved = true;  // So that the next turn comes at once, and sees the failure.
      break;
    }
    stripe.copy();
    machine.sync();
    stripe.tell();
    if (!is_first) continue;
    const bool has_moved = stripe.retire();
    standing.has_moved = standing.has_moved || has_moved;
    goes_on = has_moved && (standing.unposted & bit) == 0 && awaited() != kNobody &&
              !stripe.is_wanted(ticket);
  }
  if (!is_first) return;
  if (const int peer = awaited(); peer != kNobody) {
    standing.has_failed = standing.has_failed || has_failed;
    if (!has_failed) standing.awaited = peer;
  }
  stripe.unlock(ticket);
}

template <class M>
SYMMEM_INLINE bool move_messages(const M& machine, const Call& call, const Remote& remote) {
  using namespace device::detail;
  LaneHeader& header = *reinterpret_cast<LaneHeader*>(call.lane);
  const bool posts = call.as<MessageWork>().count != 0;
  if (posts && !claim_tables(machine, call, header)) return false;
  const auto for_each_stripe = [&](auto visit) {
    SYMMEM_NO_UNROLL
    for (std::uint32_t number = machine.block(); number < call.layout.fifo_count;
         number += machine.blocks()) {
      visit(Stripe<M>{machine, call, remote, number});
    }
  };
  const auto doorbell = [&] {
    std::uint64_t sum = 0;
    for_each_stripe([&](const Stripe<M>& stripe) { sum += stripe.doorbell(); });
    return sum;
  };

  const bool is_first = machine.thread() == 0;
  Standing standing{posts ? ~0U : 0U};
  do {
    // Read before the turns, so that no news during them is missed.
    const std::uint64_t before = is_first ? doorbell() : 0;
    standing.awaited = kNobody;
    standing.has_moved = false;
    for_each_stripe([&](const Stripe<M>& stripe) { take_turn(machine, stripe, standing); });
    if (standing.awaited == kNobody || standing.has_moved || standing.has_failed) continue;
    const Outcome outcome = wait_for(
        machine, call.watch, standing.awaited, [&] { return doorbell() != before; },
        [](int) { return false; });
    settle(machine, call.watch, outcome, call.operation);
  } while (!machine.sync_all(standing.awaited == kNobody));

  if (!machine.sync_all(!standing.has_failed)) return false;
  if (posts && is_first) machine.count(&header.messages_finished, share_of_call(machine));
  return true;
}

// clang-format off
#define SYMMEM_PROTOCOLS_messages(X) \
  X(move_messages, kBulkThreads, moving)
// clang-format on
SYMMEM_PROTOCOLS_messages(SYMMEM_DECLARE_PROTOCOL)

}  // namespace symmem::detail
