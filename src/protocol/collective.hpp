#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/call.hpp"
#include "protocol/session.hpp"

// The frames that protocols are written in. A protocol returns false if the call failed; the host
// has then been told why.
namespace symmem::detail {

/// What follows a rank's post. `body` must have the word of Session::agreed() before it touches the
/// caller's memory.
template <class M, class Body>
SYMMEM_INLINE bool listen_and_run(Session<M>& session, Body body, bool reads_peers = false) {
  session.heard_agreement = M::Mailbox::listen(session, reads_peers) && session.owns_lane();
  if (!body(session)) return false;
  session.finish();
  return true;
}

/// All ranks `send` any payload, post their signature and compare. The exchange doubles as the
/// opening barrier, so the check costs no round trip.
template <class M, class Send, class Body>
SYMMEM_INLINE bool run_with_payload(const M& machine, const Call& call, const Remote& remote,
                                    Send send, Body body, bool reads_peers = false) {
  Session<M> session(machine, call, remote.lanes);
  send(session);
  M::Mailbox::post(session);
  session.count_start();
  return listen_and_run(session, body, reads_peers);
}

/// `body` runs once all ranks have agreed.
template <class M, class Body>
SYMMEM_INLINE bool run_collective(const M& machine, const Call& call, const Remote& remote,
                                  Body body) {
  return run_with_payload(
      machine, call, remote, [](Session<M>&) {},
      [&](Session<M>& session) { return session.agreed() && body(session); }, true);
}

/// Up to `most` of `total` bytes, from `start`; empty past the end.
struct Piece {
  SYMMEM_INLINE Piece(std::size_t start, std::size_t most, std::size_t total)
      : begin(start), bytes(start < total ? total - start : 0) {
    if (bytes > most) bytes = most;
  }
  /// What one block works on of the call's bytes.
  SYMMEM_INLINE Piece(const Call& call, std::size_t start)
      : Piece(start, call.piece_bytes, call.bytes) {}

  std::size_t begin;
  std::size_t bytes;
};

/// The rank `step` places on, so that ranks start with different peers.
SYMMEM_INLINE int peer_at(const Call& call, int step) {
  const int peer = call.rank + step;
  return peer < call.world_size ? peer : peer - call.world_size;
}

/// Passes streams of `total` bytes through the staging area, `piece_bytes` per block and round.
/// `pack(piece, slot)` fills this rank's slots, and `unpack(piece, slot)` reads the peers';
/// `slot(n)` is the offset in a lane of the n-th.
///
/// Rounds alternate between two halves. A rank passes a round's barrier only when all have unpacked
/// the round before, and the next call's signatures say the same of the last.
template <class M, class Pack, class Unpack>
SYMMEM_INLINE bool stream_through_staging(Session<M>& session, std::size_t total,
                                          std::size_t piece_bytes, Pack pack, Unpack unpack) {
  const Call& call = session.call;
  const auto block = static_cast<std::size_t>(session.machine.block());
  const auto blocks = static_cast<std::size_t>(session.machine.blocks());
  std::size_t half = 0;
  for (std::size_t round = 0; round < total; round += blocks * piece_bytes) {
    const Piece piece(round + block * piece_bytes, piece_bytes, total);
    const auto slot = [&](int number) {
      return call.layout.staging + half + (number * blocks + block) * piece_bytes;
    };
    pack(piece, slot);
    if (!session.barrier()) return false;
    unpack(piece, slot);
    half = call.layout.staging_bytes / 2 - half;
  }
  return true;
}

}  // namespace symmem::detail
