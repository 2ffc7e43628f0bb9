#pragma once

#include <cstdint>

#include "protocol/collective.hpp"
#include "protocol/ll_mailbox.hpp"

// A small call's time goes by the instructions on one warp's path. So for the usual numbers of
// ranks there is unrolled code, in which data and signatures have a path each.
namespace symmem::detail {

/// For code that takes any number of ranks, and operands at any alignment.
inline constexpr int kAnyRanks = 0;

/// On a GPU, the powers of two up to this have such code. M::kUnrolledRanks says it for a machine.
inline constexpr int kMostUnrolledRanks = 8;

template <int kRanks>
struct Ranks {};

/// Calls `work(ranks)` with the group's size.
template <int kMost, int kRanks = 2, class Work>
SYMMEM_INLINE bool with_ranks(const Call& call, Work work) {
  if constexpr (kRanks < kMost) {
    if (call.world_size != kRanks) return with_ranks<kMost, 2 * kRanks>(call, work);
  }
  return work(Ranks<kRanks>{});
}

/// Whether run_unrolled() can run. For a GPU the plan has seen to that.
template <class M>
SYMMEM_INLINE bool can_unroll(const M& machine, const Call& call, bool suits_grid) {
  return M::kUnrolledRanks == kMostUnrolledRanks ||
         (call.world_size == M::kUnrolledRanks && machine.workers() < machine.threads() &&
          suits_grid);
}

/// run_with_payload() for a block whose last warp only listens, and leaves after Session::agreed().
/// The others call `with_packets(ranks, run)`, which calls `run(packets)`. Their `receive(session)`
/// also sends. Whole warps take each path, as a GPU's barrier needs.
template <class M, class WithPackets>
SYMMEM_INLINE bool run_unrolled(const M& machine, const Call& call, const Remote& remote,
                                WithPackets with_packets) {
  if (machine.thread() < machine.workers()) {
    const auto run = [&](const auto& packets) {
      Session<M> session(machine, call, remote.lanes);
      session.heard_agreement = !session.failed_before();
      return packets.receive(session);
    };
    return with_ranks<M::kUnrolledRanks>(call,
                                         [&](auto ranks) { return with_packets(ranks, run); });
  }
  machine.await_predecessor();
  Session<M> session(machine, call, remote.lanes);
  LLMailbox::post<M::kUnrolledRanks>(session);
  const std::uint64_t ticket = session.take_ticket();
  session.heard_agreement =
      LLMailbox::listen<Exchange::payload, M::kUnrolledRanks>(session) && session.owns_lane(ticket);
  // A worker may be alone in having seen an earlier failure. Any other cause is reported by now.
  if (!session.agreed()) return session.settle({Status::stopped, call.rank});
  // For a block without packets: see LLSlots::note_full_column().
  machine.let_successor_start();
  session.finish();
  return true;
}

}  // namespace symmem::detail
