#pragma once

#include <cstddef>

#include "protocol/call.hpp"
#include "protocol/session.hpp"

namespace symmem::detail {

/// The frame of every collective. All ranks post their signature, with `payload_bytes` of input,
/// and compare; only then may `body` touch the caller's memory. The exchange doubles as the opening
/// barrier, so the check costs no round trip. False if the call failed; the host has been told why.
template <class M, class Body>
SYMMEM_INLINE bool run_collective(const M& machine, const Call& call, const Peers& lanes,
                                  std::size_t payload_bytes, Body body) {
  Session<M> session(machine, call, lanes);
  M::Mailbox::post(session, payload_bytes);
  if (!M::Mailbox::agree(session) || !body(session)) return false;
  session.finish();
  return true;
}

template <class M>
SYMMEM_INLINE bool run_barrier(const M& machine, const Call& call, const Peers& lanes) {
  return run_collective(machine, call, lanes, 0, [](Session<M>&) { return true; });
}

/// The bytes of a call that one block works on; empty past the end.
struct Piece {
  SYMMEM_INLINE Piece(const Call& call, std::size_t start)
      : begin(start), bytes(start < call.bytes ? call.bytes - start : 0) {
    if (bytes > call.piece_bytes) bytes = call.piece_bytes;
  }

  std::size_t begin;
  std::size_t bytes;
};

}  // namespace symmem::detail
