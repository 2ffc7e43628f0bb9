#pragma once

#include <cstddef>

#include "protocol/collective.hpp"
#include "protocol/multicast.hpp"

// The all-reduce algorithms that share the work out; the routed family has the others. Each element
// passes once through the machine's rank-order reduction, so the bits depend on neither the
// algorithm, the grid nor the size.
namespace symmem::detail {

/// Every rank reduces one slice of the inputs and writes it to all outputs. Nobody else touches
/// that slice, so it works in place.
template <class M>
SYMMEM_INLINE bool all_reduce_two_shot(const M& machine, const Call& call, const Remote& remote) {
  return run_collective(machine, call, remote, [&](Session<M>& session) {
    const Piece piece(call, (call.rank * machine.blocks() + machine.block()) * call.piece_bytes);
    machine.reduce([&](int rank) -> const std::byte* { return remote.inputs[rank] + piece.begin; },
                   call.world_size, [&](int rank) { return remote.outputs[rank] + piece.begin; },
                   call.world_size, piece.bytes,
                   call.input == call.output ? Reuse::soon : Reuse::later);
    return session.barrier() && session.nobody_withdrew();
  });
}

/// Two-shot for memory that peers cannot reach, a chunk at a time. A rank's staging area mirrors
/// the chunk: the peers' slices hold its input, and its own slice its result. Each is overwritten
/// only after a barrier that its readers reach once they are done, so one area is enough.
template <class M>
SYMMEM_INLINE bool all_reduce_staged(const M& machine, const Call& call, const Remote& remote) {
  return run_collective(machine, call, remote, [&](Session<M>& session) {
    const auto position = [&](int owner) {
      return static_cast<std::size_t>(owner * machine.blocks() + machine.block()) *
             call.piece_bytes;
    };
    const auto staged = [&](int rank, int owner) {
      return remote.lanes[rank] + call.layout.staging + position(owner);
    };
    const std::size_t round_bytes =
        static_cast<std::size_t>(call.world_size * machine.blocks()) * call.piece_bytes;
    for (std::size_t round = 0; round < call.bytes; round += round_bytes) {
      for (int step = 1; step < call.world_size; ++step) {
        const int owner = peer_at(call, step);
        const Piece piece(call, round + position(owner));
        machine.copy(call.input + piece.begin, staged(call.rank, owner), piece.bytes, Reuse::soon);
      }
      if (!session.barrier()) return false;

      const Piece own(call, round + position(call.rank));
      machine.reduce(
          [&](int rank) -> const std::byte* {
            return rank == call.rank ? call.input + own.begin : staged(rank, call.rank);
          },
          call.world_size,
          [&](int which) {
            return which == 0 ? staged(call.rank, call.rank) : call.output + own.begin;
          },
          2, own.bytes, Reuse::soon);
      if (!session.barrier()) return false;

      for (int step = 1; step < call.world_size; ++step) {
        const int owner = peer_at(call, step);
        const Piece piece(call, round + position(owner));
        machine.copy(staged(owner, owner), call.output + piece.begin, piece.bytes, Reuse::later);
      }
    }
    return true;
  });
}

/// Both are multicast: every rank has the switch sum one slice, and write it to all.
template <class M>
SYMMEM_INLINE bool multicast_all_reduce(const M& machine, const Call& call, const Remote& remote) {
  return run_multicast(machine, call, remote, [&](const auto& on) {
    const Piece piece(
        call, static_cast<std::size_t>(call.rank * on.blocks() + on.block()) * call.piece_bytes);
    on.multicast_sum(call.type, call.input + piece.begin, call.output + piece.begin, piece.bytes,
                     true);
  });
}

// clang-format off
#define SYMMEM_PROTOCOLS_all_reduce(X) \
  X(all_reduce_two_shot, kBulkThreads, reducing) \
  X(all_reduce_staged, kBulkThreads, reducing) \
  X(multicast_all_reduce, kBulkThreads, moving)
// clang-format on
SYMMEM_PROTOCOLS_all_reduce(SYMMEM_DECLARE_PROTOCOL)

}  // namespace symmem::detail
