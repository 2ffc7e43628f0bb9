#pragma once

#include <cstddef>

#include "protocol/collective.hpp"

// The all-reduce algorithms. Each element passes once through the machine's rank-order reduction,
// so the bits depend on neither the algorithm, the grid nor the size.
namespace symmem::detail {

/// Every rank receives every input through the mailbox. One exchange.
template <class M>
SYMMEM_INLINE bool all_reduce_packet(const M& machine, const Call& call, const Peers& lanes) {
  return run_collective(machine, call, lanes, call.bytes,
                        [](Session<M>& session) { return M::Mailbox::reduce(session); });
}

/// Every rank reads all inputs where they lie. In place, a result waits in the staging area until
/// the peers have read what it replaces.
template <class M>
SYMMEM_INLINE bool all_reduce_one_shot(const M& machine, const Call& call, const Remote& remote) {
  return run_collective(machine, call, remote.lanes, 0, [&](Session<M>& session) {
    const bool in_place = call.input == call.output;
    const std::size_t own = static_cast<std::size_t>(machine.block()) * call.piece_bytes;
    const std::size_t round_bytes = static_cast<std::size_t>(machine.blocks()) * call.piece_bytes;
    std::byte* staged = call.lane + call.layout.staging + own;
    for (std::size_t round = 0; round < call.bytes; round += round_bytes) {
      const Piece piece(call, round + own);
      std::byte* output = call.output + piece.begin;
      machine.reduce(
          [&](int rank) -> const std::byte* { return remote.inputs[rank] + piece.begin; },
          call.world_size, [&](int) { return in_place ? staged : output; }, 1, piece.bytes,
          in_place ? Reuse::soon : Reuse::later);
      if (!session.barrier()) return false;
      if (in_place) {
        machine.copy(staged, output, piece.bytes, Reuse::later);
        machine.sync();
      }
    }
    return true;
  });
}

/// Every rank reduces one slice of the inputs and writes it to all outputs. Nobody else touches
/// that slice, so it works in place.
template <class M>
SYMMEM_INLINE bool all_reduce_two_shot(const M& machine, const Call& call, const Remote& remote) {
  return run_collective(machine, call, remote.lanes, 0, [&](Session<M>& session) {
    const auto index = static_cast<std::size_t>(call.rank * machine.blocks() + machine.block());
    const Piece piece(call, index * call.piece_bytes);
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
SYMMEM_INLINE bool all_reduce_staged(const M& machine, const Call& call, const Peers& lanes) {
  return run_collective(machine, call, lanes, 0, [&](Session<M>& session) {
    const auto position = [&](int owner) {
      return static_cast<std::size_t>(owner * machine.blocks() + machine.block()) *
             call.piece_bytes;
    };
    const auto staged = [&](int rank, int owner) {
      return lanes[rank] + call.layout.staging + position(owner);
    };
    const auto peer_at = [&](int step) {
      const int peer = call.rank + step;
      return peer < call.world_size ? peer : peer - call.world_size;
    };
    const std::size_t round_bytes =
        static_cast<std::size_t>(call.world_size * machine.blocks()) * call.piece_bytes;
    for (std::size_t round = 0; round < call.bytes; round += round_bytes) {
      for (int step = 1; step < call.world_size; ++step) {
        const int owner = peer_at(step);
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
        const int owner = peer_at(step);
        const Piece piece(call, round + position(owner));
        machine.copy(staged(owner, owner), call.output + piece.begin, piece.bytes, Reuse::later);
      }
    }
    return true;
  });
}

}  // namespace symmem::detail
