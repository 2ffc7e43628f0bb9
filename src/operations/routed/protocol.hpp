#pragma once

#include <cstddef>
#include <cstdint>

#include "operations/routed/fragments.hpp"
#include "operations/routed/packets.hpp"
#include "operations/routed/staged.hpp"
#include "operations/routed/two_shot.hpp"
#include "protocol/collective.hpp"
#include "protocol/multicast.hpp"

// The protocols of every collective that a Route describes, the all-reduce too. A receiver either
// reduces its shards or moves them, and they reach it in one of these ways:
//   packet     through the mailbox
//   direct     read where they lie
//   two_shot   the same, by way of each slice's owner
//   staged     through the staging area
//   multicast  through the switch
// Unless the switch sums, each element passes once through the machine's rank-order reduction, so
// the bits depend on neither the algorithm, the grid nor the size.
namespace symmem::detail {

template <class M>
SYMMEM_INLINE bool reduce_packet(const M& machine, const Call& call, const Remote& remote) {
  return run_packets<true>(machine, call, remote);
}

template <class M>
SYMMEM_INLINE bool move_packet(const M& machine, const Call& call, const Remote& remote) {
  return run_packets<false>(machine, call, remote);
}

template <class M>
SYMMEM_INLINE bool sum_shared_packet(const M& machine, const Call& call, const Remote& remote) {
  return run_unrolled_packets<true, false>(machine, call, remote);
}

template <class M>
SYMMEM_INLINE bool sum_dealt_packet(const M& machine, const Call& call, const Remote& remote) {
  return run_unrolled_packets<true, true>(machine, call, remote);
}

template <class M>
SYMMEM_INLINE bool move_shared_packet(const M& machine, const Call& call, const Remote& remote) {
  return run_unrolled_packets<false, false>(machine, call, remote);
}

template <class M>
SYMMEM_INLINE bool reduce_staged(const M& machine, const Call& call, const Remote& remote) {
  return run_collective(machine, call, remote,
                        [&](auto& session) { return reduce_through_staging(session, remote); });
}

template <class M>
SYMMEM_INLINE bool move_staged(const M& machine, const Call& call, const Remote& remote) {
  return run_collective(machine, call, remote,
                        [&](auto& session) { return move_through_staging(session, remote); });
}

template <class M>
SYMMEM_INLINE bool reduce_in_common(Session<M>& session, const Remote& remote) {
  return fall_back_on_route<true>(session,
                                  [&](auto& own) { return reduce_through_staging(own, remote); });
}

template <class M>
SYMMEM_INLINE bool move_in_common(Session<M>& session, const Remote& remote) {
  return fall_back_on_route<false>(session,
                                   [&](auto& own) { return move_through_staging(own, remote); });
}

/// A result that replaces shared input waits in the staging area until the peers have read that.
template <class M>
SYMMEM_INLINE bool reduce_from_inputs(Session<M>& session) {
  const M& machine = session.machine;
  const Call& call = session.call;
  const Peers inputs = session.inputs();
  const bool is_held = call.route.overwrites_input;
  const std::size_t own = static_cast<std::size_t>(machine.block()) * call.piece_bytes;
  const std::size_t round_bytes = static_cast<std::size_t>(machine.blocks()) * call.piece_bytes;
  std::byte* held = call.lane + call.layout.staging + own;
  for (std::size_t round = 0; round < call.bytes; round += round_bytes) {
    const Piece piece(call, round + own);
    for_each_fragment(machine, call, piece, call.route.receives ? 1 : 0,
                      [&](const auto& group, int, const Fragment& at) {
                        group.reduce(
                            [&](int rank) -> const std::byte* { return inputs[rank] + at.input; },
                            call.world_size,
                            [&](int) { return is_held ? held : call.output + at.output; }, 1,
                            at.bytes, is_held ? Reuse::soon : Reuse::later);
                      });
    if (!session.barrier(Announces::end_of_reads)) return false;
    if (is_held) {
      machine.copy(held, call.output + piece.begin, piece.bytes, Reuse::later);
      machine.sync();
    }
  }
  return true;
}

template <class M>
SYMMEM_INLINE bool reduce_direct(const M& machine, const Call& call, const Remote& remote) {
  return run_direct<Exchange::inputs>(
      machine, call, remote, [](auto& session) { return reduce_from_inputs(session); },
      [&](auto& session) { return reduce_in_common(session, remote); });
}

template <class M>
SYMMEM_INLINE bool move_direct(const M& machine, const Call& call, const Remote& remote) {
  const auto direct = [&](Session<M>& session) {
    const Piece piece(call, static_cast<std::size_t>(machine.block()) * call.piece_bytes);
    // Where all read the same shards, the ranks' blocks of one number read the same bytes at the
    // same time, and a cache serves all but the first. Different blocks use different links.
    const bool in_step = M::kQueued && call.route.is_shared && machine.blocks() >= call.world_size;
    const int turn = in_step ? machine.block() + call.world_size - call.rank : 0;
    for_each_fragment(machine, call, piece, sender_count(call),
                      [&](const auto& group, int step, const Fragment& at) {
                        const int sender = sender_at(call, (step + turn) % call.world_size);
                        group.copy(session.inputs()[sender] + at.input,
                                   output_for(call, sender) + at.output, at.bytes, Reuse::later);
                      });
    return session.barrier(Announces::end_of_reads);
  };
  return run_direct<Exchange::inputs>(machine, call, remote, direct, [&](auto& session) {
    return move_in_common(session, remote);
  });
}

template <class M>
SYMMEM_INLINE bool reduce_two_shot(const M& machine, const Call& call, const Remote& remote) {
  return run_direct<Exchange::operands>(
      machine, call, remote, [](auto& session) { return two_shot_in_place<true>(session); },
      [&](auto& session) { return reduce_in_common(session, remote); });
}

template <class M>
SYMMEM_INLINE bool move_two_shot(const M& machine, const Call& call, const Remote& remote) {
  return run_direct<Exchange::operands>(
      machine, call, remote, [](auto& session) { return two_shot_in_place<false>(session); },
      [&](auto& session) { return move_in_common(session, remote); });
}

/// A receiver has the switch sum its shard of the multicast input. In an all-reduce with a
/// multicast output, each rank has it sum one slice, and write that to all.
template <class M>
SYMMEM_INLINE bool reduce_multicast(const M& machine, const Call& call, const Remote& remote) {
  return run_multicast(
      machine, call, remote,
      [&](const auto& on) {
        const bool to_all = call.multicast_output != nullptr;
        const Piece piece(call, (to_all ? on.block() * call.world_size + call.rank : on.block()) *
                                    call.piece_bytes);
        if (!call.route.receives) return;
        on.multicast_sum(call.type, call.multicast_input + piece.begin,
                         (to_all ? call.multicast_output : call.output) + piece.begin, piece.bytes,
                         to_all);
      },
      [&](auto& session) { return reduce_in_common(session, remote); });
}

/// The multicast output is where this rank's shard goes.
template <class M>
SYMMEM_INLINE bool move_multicast(const M& machine, const Call& call, const Remote& remote) {
  return run_multicast(
      machine, call, remote,
      [&](const auto& on) {
        const Piece piece(call, static_cast<std::size_t>(on.block()) * call.piece_bytes);
        if (call.route.sender != kEveryRank && call.route.sender != call.rank) return;
        on.multicast_copy(call.input + piece.begin, call.multicast_output + piece.begin,
                          piece.bytes);
      },
      [&](auto& session) { return move_in_common(session, remote); });
}

// clang-format off
#define SYMMEM_PROTOCOLS_routed(X) \
  X(reduce_packet, kBulkThreads, reducing) \
  X(sum_shared_packet, kPacketThreads, floating) \
  X(sum_dealt_packet, kPacketThreads, floating) \
  X(reduce_direct, kBulkThreads, reducing) \
  X(reduce_two_shot, kBulkThreads, reducing) \
  X(reduce_multicast, kBulkThreads, floating) \
  X(reduce_staged, kBulkThreads, reducing) \
  X(move_packet, kBulkThreads, moving) \
  X(move_shared_packet, kPacketThreads, moving) \
  X(move_direct, kBulkThreads, moving) \
  X(move_two_shot, kBulkThreads, moving) \
  X(move_multicast, kBulkThreads, moving) \
  X(move_staged, kBulkThreads, moving)
// clang-format on
SYMMEM_PROTOCOLS_routed(SYMMEM_DECLARE_PROTOCOL)

}  // namespace symmem::detail
