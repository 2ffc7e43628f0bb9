#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/collective.hpp"

// The protocols that go through the switch. Call::input and Call::output are multicast addresses
// where a protocol says so; those are aligned to 16 bytes, as are the sizes.
//
// Every thread fences between the two names of the memory: after the opening exchange, for what was
// written before the call, and around the closing barrier, for what is written in it.
namespace symmem::detail {

template <class M, class Work>
SYMMEM_INLINE bool run_multicast(const M& machine, const Call& call, const Remote& remote,
                                 Work work) {
  if constexpr (M::kMulticast) {
    return run_collective(machine, call, remote, [&](Session<M>& session) {
      machine.fence_alias();
      work(machine);
      machine.fence_alias();
      const bool ok = session.barrier() && session.nobody_withdrew();
      machine.fence_alias();
      return ok;
    });
  } else {
    return false;
  }
}

/// The input is multicast: a receiver has the switch sum its block.
template <class M>
SYMMEM_INLINE bool multicast_reduce(const M& machine, const Call& call, const Remote& remote) {
  return run_multicast(machine, call, remote, [&](const auto& on) {
    const Piece piece(call, static_cast<std::size_t>(on.block()) * call.piece_bytes);
    if (!call.route.receives) return;
    on.multicast_sum(call.type, call.input + piece.begin, call.output + piece.begin, piece.bytes,
                     false);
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

/// The output is multicast, and is where this rank's block goes.
template <class M>
SYMMEM_INLINE bool multicast_gather(const M& machine, const Call& call, const Remote& remote) {
  return run_multicast(machine, call, remote, [&](const auto& on) {
    const Piece piece(call, static_cast<std::size_t>(on.block()) * call.piece_bytes);
    on.multicast_copy(call.input + piece.begin, call.output + piece.begin, piece.bytes);
  });
}

/// The self-test's kernel, which waits for nobody. Both are multicast: it sums the input, and
/// writes that to all.
template <class M>
SYMMEM_INLINE bool multicast_probe(const M& machine, const Call& call, const Remote&) {
  if constexpr (M::kMulticast) {
    machine.fence_alias();
    machine.multicast_sum(call.type, call.input, call.output, call.bytes, true);
    machine.fence_alias();
  }
  return M::kMulticast;
}

}  // namespace symmem::detail
