#pragma once

#include <cstddef>

#include "operations/routed/fragments.hpp"
#include "operations/routed/packets.hpp"
#include "operations/routed/two_shot.hpp"
#include "protocol/collective.hpp"

// A Route's shards through the staging area. Remote::outputs has where each receiver's shard lies
// in this rank's input, or null.
namespace symmem::detail {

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
  // Receivers that read from the sender's lane can share one slot.
  const bool has_one_slot = route.is_shared && !pushes(session);
  const bool fans_out = route.is_shared && pushes(session) && route.receiver == kEveryRank;
  return stream_through_staging(
      session, call.bytes, call.common.piece_bytes,
      [&](const Piece& piece, auto slot) {
        for_each_fragment(
            machine, call, piece, packed, [&](const auto& group, int step, const Fragment& at) {
              const int first = peer_at(call, step + 1);
              const std::byte* shard = route.is_shared ? call.input : remote.outputs[first];
              if (shard == nullptr) return;
              const auto destination = [&](int index) {
                const int receiver = has_one_slot ? 0
                                     : route.receiver != kEveryRank
                                         ? route.receiver
                                         : peer_at(call, step + 1 + index);
                return slot(call.rank, receiver) + at.packed;
              };
              group.fan_out(shard + at.input, destination, fans_out ? call.world_size - 1 : 1,
                            at.bytes, Reuse::soon);
            });
      },
      [&](const Piece& piece, auto slot) {
        for_each_fragment(
            machine, call, piece, streams, [&](const auto& group, int step, const Fragment& at) {
              unpack(group, step, at, [&](int rank) -> const std::byte* {
                return rank == call.rank ? remote.outputs[rank] + at.input
                                         : slot(rank, has_one_slot ? 0 : call.rank) + at.packed;
              });
            });
      });
}

template <class M>
SYMMEM_INLINE bool reduce_through_staging(Session<M>& session, const Remote& remote) {
  const Call& call = session.call;
  if constexpr (M::kMulticast) {
    if (call.common.algorithm == Algorithm::multicast) return two_shot_in_switch(session);
  }
  if (call.common.has_two_shots) {
    return pushes(session) ? two_shot_by_pushing<true>(session) : two_shot_in_one_memory(session);
  }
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
  if (pushes(session) && call.common.has_two_shots) return two_shot_by_pushing<false>(session);
  return stream_route(session, remote, sender_count(call),
                      [&](const auto& group, int step, const Fragment& at, auto source) {
                        const int sender = sender_at(call, step);
                        group.copy(source(sender), output_for(call, sender) + at.output, at.bytes,
                                   Reuse::later);
                      });
}

}  // namespace symmem::detail
