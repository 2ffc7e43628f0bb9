#pragma once

#include <cstddef>

#include "operations/routed/protocol.hpp"
#include "protocol/collective.hpp"
#include "protocol/multicast.hpp"

// The all-reduce's protocols, but for packets, which are the routed family's. Each element passes
// once through the machine's rank-order reduction, so the bits depend on neither the algorithm, the
// grid nor the size.
namespace symmem::detail {

/// Two-shot for memory that peers cannot reach, a chunk at a time. A rank's staging area mirrors
/// the chunk: the peers' slices hold its input, and its own slice its result. Each is overwritten
/// only after a barrier that its readers reach once they are done, so one area is enough.
///
/// Between private caches the result replaces the peers' inputs instead. A line then changes hands
/// twice a round, and no writer has to take it from its readers first, which halves the time.
template <class M>
SYMMEM_INLINE bool all_reduce_through_staging(Session<M>& session) {
  const M& machine = session.machine;
  const Call& call = session.call;
  const CommonPlan& plan = call.common;
  const std::size_t stretch = call.world_size * plan.piece_bytes;
  const auto staged = [&](int rank, int owner) {
    return session.lanes[rank] + call.layout.staging + machine.block() * stretch +
           owner * plan.piece_bytes;
  };
  for (std::size_t round = 0; round < call.bytes; round += plan.blocks * stretch) {
    const std::size_t start = stretch_start(machine, plan.blocks, stretch, round, call.bytes);
    const auto piece_of = [&](int owner) {
      return Piece(start + owner * plan.piece_bytes, plan.piece_bytes, call.bytes);
    };
    for (int step = 1; step < call.world_size; ++step) {
      const int owner = peer_at(call, step);
      const Piece piece = piece_of(owner);
      machine.copy(call.input + piece.begin, staged(call.rank, owner), piece.bytes, Reuse::soon);
    }
    if (!session.barrier()) return false;

    const Piece own = piece_of(call.rank);
    machine.reduce(
        [&](int rank) -> const std::byte* {
          return rank == call.rank ? call.input + own.begin : staged(rank, call.rank);
        },
        call.world_size,
        [&](int which) {
          if (which == (M::kPrivateCaches ? call.rank : 1)) return call.output + own.begin;
          return staged(M::kPrivateCaches ? which : call.rank, call.rank);
        },
        M::kPrivateCaches ? call.world_size : 2, own.bytes, Reuse::soon);
    if (!session.barrier()) return false;

    for (int step = 1; step < call.world_size; ++step) {
      const int owner = peer_at(call, step);
      const Piece piece = piece_of(owner);
      machine.copy(staged(M::kPrivateCaches ? call.rank : owner, owner), call.output + piece.begin,
                   piece.bytes, call.input == call.output ? Reuse::soon : Reuse::later);
    }
  }
  return true;
}

template <class M>
SYMMEM_INLINE bool all_reduce_staged(const M& machine, const Call& call, const Remote& remote) {
  return run_collective(machine, call, remote,
                        [](auto& session) { return all_reduce_through_staging(session); });
}

template <class M>
SYMMEM_INLINE bool all_reduce_in_common(Session<M>& session) {
  return fall_back_on_route<true>(session,
                                  [](auto& own) { return all_reduce_through_staging(own); });
}

/// Every rank reduces all of the inputs.
template <class M>
SYMMEM_INLINE bool all_reduce_one_shot(const M& machine, const Call& call, const Remote& remote) {
  return run_direct<Exchange::inputs>(
      machine, call, remote, [](auto& session) { return reduce_from_inputs(session); },
      [](auto& session) { return all_reduce_in_common(session); });
}

/// Every rank reduces one slice of the inputs and writes it to all outputs. Nobody else touches
/// that slice, so it works in place.
template <class M>
SYMMEM_INLINE bool all_reduce_two_shot(const M& machine, const Call& call, const Remote& remote) {
  const auto direct = [&](Session<M>& session) {
    const Piece piece(call, (machine.block() * call.world_size + call.rank) * call.piece_bytes);
    machine.reduce(
        [&](int rank) -> const std::byte* { return session.inputs()[rank] + piece.begin; },
        call.world_size, [&](int rank) { return session.outputs()[rank] + piece.begin; },
        call.world_size, piece.bytes, call.input == call.output ? Reuse::soon : Reuse::later);
    return session.barrier() && session.nobody_withdrew();
  };
  return run_direct<Exchange::operands>(
      machine, call, remote, direct, [](auto& session) { return all_reduce_in_common(session); });
}

/// With a multicast output, every rank has the switch sum one slice, and write it to all. Otherwise
/// each has it sum the whole.
template <class M>
SYMMEM_INLINE bool multicast_all_reduce(const M& machine, const Call& call, const Remote& remote) {
  return run_multicast(
      machine, call, remote,
      [&](const auto& on) {
        if (call.multicast_output == nullptr) return sum_in_switch(on, call);
        const Piece piece(call, static_cast<std::size_t>(call.rank * on.blocks() + on.block()) *
                                    call.piece_bytes);
        on.multicast_sum(call.type, call.multicast_input + piece.begin,
                         call.multicast_output + piece.begin, piece.bytes, true);
      },
      [](auto& session) { return all_reduce_in_common(session); });
}

// clang-format off
#define SYMMEM_PROTOCOLS_all_reduce(X) \
  X(all_reduce_two_shot, kBulkThreads, reducing) \
  X(all_reduce_staged, kBulkThreads, reducing) \
  X(all_reduce_one_shot, kBulkThreads, reducing) \
  X(multicast_all_reduce, kBulkThreads, floating)
// clang-format on
SYMMEM_PROTOCOLS_all_reduce(SYMMEM_DECLARE_PROTOCOL)

}  // namespace symmem::detail
