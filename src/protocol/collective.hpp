#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/call.hpp"
#include "protocol/session.hpp"

// The frames that protocols are written in. A protocol returns false if the call failed; the host
// has then been told why.
namespace symmem::detail {

/// All ranks `send` any payload, post their signature and compare. The exchange doubles as the
/// opening barrier, so the check costs no round trip. `body` must have the word of
/// Session::agreed() before it touches the caller's memory.
template <Exchange kExchange = Exchange::payload, class M, class Send, class Body>
SYMMEM_INLINE bool run_with_payload(const M& machine, const Call& call, const Remote& remote,
                                    Send send, Body body) {
  Session<M> session(machine, call, remote.lanes);
  send(session);
  session.heard_agreement = true;
  if (M::Mailbox::needs_thread(session)) {
    M::Mailbox::post(session);
    const std::uint64_t ticket = session.take_ticket();
    session.heard_agreement =
        M::Mailbox::template listen<kExchange>(session) && session.owns_lane(ticket);
  }
  if constexpr (kExchange == Exchange::payload && !M::Mailbox::kFlagsPayloads) {
    // A rank that planned otherwise sends its payload only now: see fall_back().
    if (session.heard_agreement && !session.heard_own_plan) [[unlikely]] {
      session.heard_agreement = session.barrier();
    }
  }
  if (!body(session)) return false;
  session.finish();
  return true;
}

/// For a `body` whose waits are all barriers. The next kernel is set up while its stores drain.
template <class M, class Body>
SYMMEM_INLINE bool run_to_end(Session<M>& session, Body body) {
  if (!body(session)) return false;
  session.machine.let_successor_start();
  return true;
}

/// `body` runs once all ranks have agreed.
template <class M, class Body>
SYMMEM_INLINE bool run_collective(const M& machine, const Call& call, const Remote& remote,
                                  Body body) {
  return run_with_payload<Exchange::barrier>(
      machine, call, remote, [](Session<M>&) {},
      [&](Session<M>& session) { return session.agreed() && run_to_end(session, body); });
}

/// For a protocol that works on the peers' operands in place: `direct` runs if all ranks have
/// agreed and planned alike, and otherwise `common` does, which calls fall_back().
template <Exchange kExchange, class M, class Direct, class Common>
SYMMEM_INLINE bool run_direct(const M& machine, const Call& call, const Remote& remote,
                              Direct direct, Common common) {
  return run_with_payload<kExchange>(
      machine, call, remote, [](Session<M>&) {},
      [&](Session<M>& session) {
        if (session.planned_alike()) [[likely]] {
          return run_to_end(session, direct);
        }
        return common(session);
      });
}

/// Joins the ranks that follow the CommonPlan. `send` and `receive` are the two halves of its
/// packet form, of which `receive` runs even if the call has failed, and `staged` is its other.
template <class M, class Send, class Receive, class Staged>
SYMMEM_INLINE bool fall_back(Session<M>& session, Send send, Receive receive, Staged staged) {
  const CommonPlan& plan = session.call.common;
  const bool agreed = session.agreed();
  session.machine.note_fallback();
  if (plan.algorithm != Algorithm::packet) {
    return agreed && (session.machine.block() >= plan.blocks || staged(session));
  }
  if (agreed) send(session);
  session.heard_agreement = agreed && (M::Mailbox::kFlagsPayloads || session.barrier());
  return receive(session);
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

/// Where a block's stretch of `bytes` starts, in the round that follows `done` of `total` bytes.
/// Blocks with caches of their own keep to one part of the whole, as the threads that wrote it did.
template <class M>
SYMMEM_INLINE std::size_t stretch_start(const M& machine, std::size_t blocks, std::size_t bytes,
                                        std::size_t done, std::size_t total) {
  const auto block = static_cast<std::size_t>(machine.block());
  if (!M::kPrivateCaches || blocks == 1) return done + block * bytes;
  const std::size_t rounds = (total + blocks * bytes - 1) / (blocks * bytes);
  return block * rounds * bytes + done / blocks;
}

/// The rank `step` places on, so that ranks start with different peers.
SYMMEM_INLINE int peer_at(const Call& call, int step) {
  const int peer = call.rank + step;
  return peer < call.world_size ? peer : peer - call.world_size;
}

/// See LaneLayout::has_links.
template <class M>
SYMMEM_INLINE bool pushes(const Session<M>& session) {
  return M::kPushFlags && session.call.layout.has_links;
}

/// Passes streams of `total` bytes through the staging area, `piece_bytes` a round for each of
/// the CommonPlan's blocks.
/// `pack(piece, slot)` fills the slots from this rank, and `unpack(piece, slot)` reads those to it;
/// `slot(sender, receiver)` is an address.
///
/// Rounds alternate between two halves. A rank passes a round's barrier only when all have unpacked
/// the round before, and the next call's signatures say the same of the last.
template <class M, class Pack, class Unpack>
SYMMEM_INLINE bool stream_through_staging(Session<M>& session, std::size_t total,
                                          std::size_t piece_bytes, Pack pack, Unpack unpack) {
  const Call& call = session.call;
  const auto block = static_cast<std::size_t>(session.machine.block());
  const auto blocks = static_cast<std::size_t>(call.common.blocks);
  std::size_t half = 0;
  for (std::size_t round = 0; round < total; round += blocks * piece_bytes) {
    const Piece piece(stretch_start(session.machine, blocks, piece_bytes, round, total),
                      piece_bytes, total);
    const auto slot = [&](int sender, int receiver) {
      return session.lanes[pushes(session) ? receiver : sender] + call.layout.staging + half +
             ((pushes(session) ? sender : receiver) * blocks + block) * piece_bytes;
    };
    pack(piece, slot);
    if (!session.barrier()) return false;
    unpack(piece, slot);
    half = call.layout.staging_bytes / 2 - half;
  }
  return true;
}

}  // namespace symmem::detail
