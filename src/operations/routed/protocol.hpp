#pragma once

#include <cstddef>
#include <cstdint>

#include "operations/routed/packets.hpp"
#include "protocol/collective.hpp"
#include "protocol/multicast.hpp"

// The protocols of every collective that a Route describes. A receiver either reduces its shards or
// moves them, and they reach it in one of three ways:
//   packet   through the mailbox, in one exchange
//   direct   read where they lie
//   staged   through the staging area
// Remote::outputs has where each receiver's shard lies in this rank's input, or null.
namespace symmem::detail {

/// The part of a piece that lies in one row.
struct Fragment {
  /// From the start of the piece, and of a shard in the input and in the output.
  std::size_t packed;
  std::size_t input;
  std::size_t output;
  std::size_t bytes;
};

/// Calls `work(group, stream, fragment)` for each row of the piece in each of `streams` shards. A
/// group is some of the block's threads, with the machine's reduce() and copy().
template <class M, class Work>
SYMMEM_INLINE void for_each_fragment(const M& machine, const Call& call, const Piece& piece,
                                     int streams, Work work) {
  if (piece.bytes == 0) return;
  const Route& route = call.route;
  const std::size_t end = piece.begin + piece.bytes;
  const bool is_one_row = route.row_bytes == call.bytes;
  const std::size_t first_row = is_one_row ? 0 : piece.begin / route.row_bytes;
  const std::size_t rows = is_one_row ? 1 : (end - 1) / route.row_bytes + 1 - first_row;
  const std::size_t longest = route.row_bytes < piece.bytes ? route.row_bytes : piece.bytes;
  machine.share_out(rows * streams, longest, [&](const auto& group, std::size_t item) {
    const std::size_t stream = rows == 1 ? item : item / rows;
    const std::size_t row = first_row + item - stream * rows;
    const std::size_t row_start = row * route.row_bytes;
    const std::size_t start = row_start < piece.begin ? piece.begin : row_start;
    const std::size_t column = start - row_start;
    work(group, static_cast<int>(stream),
         Fragment{start - piece.begin, row * route.input_pitch + column,
                  row * route.output_pitch + column,
                  Piece(start, route.row_bytes - column, end).bytes});
  });
}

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

/// `unpack(group, stream, fragment, source)` gets `source(rank)`: the fragment from that rank.
template <class M, class Unpack>
SYMMEM_INLINE bool stream_route(Session<M>& session, const Remote& remote, int streams,
                                Unpack unpack) {
  const M& machine = session.machine;
  const Call& call = session.call;
  const Route& route = call.route;
  const bool sends = route.sender == kEveryRank || route.sender == call.rank;
  const bool has_takers = call.world_size > 1 && route.receiver != call.rank;
  const int packed = !sends ? 0 : route.is_shared ? (has_takers ? 1 : 0) : call.world_size - 1;
  return stream_through_staging(
      session, call.bytes, call.common.piece_bytes,
      [&](const Piece& piece, auto slot) {
        for_each_fragment(
            machine, call, piece, packed, [&](const auto& group, int step, const Fragment& at) {
              const int receiver = route.is_shared ? 0 : peer_at(call, step + 1);
              const std::byte* shard = route.is_shared ? call.input : remote.outputs[receiver];
              if (shard == nullptr) return;
              group.copy(shard + at.input, call.lane + slot(receiver) + at.packed, at.bytes,
                         Reuse::soon);
            });
      },
      [&](const Piece& piece, auto slot) {
        const std::size_t own_slot = slot(route.is_shared ? 0 : call.rank);
        for_each_fragment(machine, call, piece, streams,
                          [&](const auto& group, int step, const Fragment& at) {
                            unpack(group, step, at, [&](int rank) -> const std::byte* {
                              return rank == call.rank ? remote.outputs[rank] + at.input
                                                       : remote.lanes[rank] + own_slot + at.packed;
                            });
                          });
      });
}

template <class M>
SYMMEM_INLINE bool reduce_through_staging(Session<M>& session, const Remote& remote) {
  const Call& call = session.call;
  return stream_route(session, remote, call.route.receives ? 1 : 0,
                      [&](const auto& group, int, const Fragment& at, auto source) {
                        group.reduce(
                            source, call.world_size, [&](int) { return call.output + at.output; },
                            1, at.bytes, Reuse::later);
                      });
}

template <class M>
SYMMEM_INLINE bool move_through_staging(Session<M>& session, const Remote& remote) {
  const Call& call = session.call;
  return stream_route(session, remote, sender_count(call),
                      [&](const auto& group, int step, const Fragment& at, auto source) {
                        const int sender = sender_at(call, step);
                        group.copy(source(sender), output_for(call, sender) + at.output, at.bytes,
                                   Reuse::later);
                      });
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

/// A receiver has the switch sum its shard of the multicast input.
template <class M>
SYMMEM_INLINE void sum_in_switch(const M& machine, const Call& call) {
  const Piece piece(call, static_cast<std::size_t>(machine.block()) * call.piece_bytes);
  if (!call.route.receives) return;
  machine.multicast_sum(call.type, call.multicast_input + piece.begin, call.output + piece.begin,
                        piece.bytes, false);
}

template <class M>
SYMMEM_INLINE bool multicast_reduce(const M& machine, const Call& call, const Remote& remote) {
  return run_multicast(
      machine, call, remote, [&](const auto& on) { sum_in_switch(on, call); },
      [&](auto& session) { return reduce_in_common(session, remote); });
}

/// The multicast output is where this rank's shard goes.
template <class M>
SYMMEM_INLINE bool multicast_gather(const M& machine, const Call& call, const Remote& remote) {
  return run_multicast(
      machine, call, remote,
      [&](const auto& on) {
        const Piece piece(call, static_cast<std::size_t>(on.block()) * call.piece_bytes);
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
  X(reduce_staged, kBulkThreads, reducing) \
  X(move_packet, kBulkThreads, moving) \
  X(move_shared_packet, kPacketThreads, moving) \
  X(move_direct, kBulkThreads, moving) \
  X(move_staged, kBulkThreads, moving) \
  X(multicast_reduce, kBulkThreads, floating) \
  X(multicast_gather, kBulkThreads, moving)
// clang-format on
SYMMEM_PROTOCOLS_routed(SYMMEM_DECLARE_PROTOCOL)

}  // namespace symmem::detail
