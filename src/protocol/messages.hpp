#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/collective.hpp"

namespace symmem::detail {

/// This rank's end of one pipe to and from one peer. A pipe has two halves of buffer in its
/// receiver's lane, and its counters never wrap.
struct Pipe {
  // Written by the peer as a sender.
  alignas(kLinePair) std::uint64_t posted;
  Signature signatures[2];
  // Written by the peer as a receiver.
  alignas(kLinePair) std::uint64_t acknowledged;
  // This rank's own.
  alignas(kLinePair) std::uint64_t sent;
  std::uint64_t taken;
};

/// One block's use of the pipes with one number.
template <class M>
struct PipeUser {
  const M& machine;
  const Call& call;
  const Remote& remote;
  std::uint32_t number;

  /// Every pipe carries at least one piece of a message, so each receiving block sees its
  /// signature.
  [[nodiscard]] SYMMEM_INLINE std::size_t pieces(std::size_t bytes) const {
    const std::size_t round = std::size_t{call.layout.pipe_half_bytes} * call.layout.pipe_count;
    return bytes <= round ? 1 : (bytes + round - 1) / round;
  }

  [[nodiscard]] SYMMEM_INLINE Piece piece(std::size_t bytes, std::size_t index) const {
    const std::size_t unit = call.layout.pipe_count * kLinePair;
    std::size_t each = (bytes + unit - 1) / unit * kLinePair;
    if (each > call.layout.pipe_half_bytes) each = call.layout.pipe_half_bytes;
    return {(index * call.layout.pipe_count + number) * each, each, bytes};
  }

  [[nodiscard]] SYMMEM_INLINE bool send(std::size_t index) const {
    const int to = call.messages.to;
    Pipe& own = pipe(call.rank, to);
    const std::uint64_t sent = own.sent;
    // Acquire: the receiver has read the half that is about to be overwritten.
    if (!wait(to, [&] { return machine.load_acquire(&own.acknowledged) + 2 > sent; })) return false;
    const Piece part = piece(call.bytes, index);
    machine.copy(call.input + part.begin, buffer(to, call.rank, sent), part.bytes, Reuse::soon);
    machine.sync();
    if (machine.thread() == 0) {
      Pipe& theirs = pipe(to, call.rank);
      theirs.signatures[sent % 2] = with_rejections(call.signature);
      // Release: covers the signature, and the block's copy, which the sync has gathered.
      machine.store_release(&theirs.posted, sent + 1);
      own.sent = sent + 1;
    }
    machine.sync();
    return true;
  }

  [[nodiscard]] SYMMEM_INLINE bool receive(std::size_t index) const {
    const int from = call.messages.from;
    Pipe& own = pipe(call.rank, from);
    const std::uint64_t taken = own.taken;
    // Acquire: pairs with the release in send().
    if (!wait(from, [&] { return machine.load_acquire(&own.posted) > taken; })) return false;
    if (!is_expected(own.signatures[taken % 2])) return false;
    const Piece part = piece(call.messages.receive_bytes, index);
    machine.copy(buffer(call.rank, from, taken), call.output + part.begin, part.bytes,
                 Reuse::later);
    machine.sync();
    if (machine.thread() == 0) {
      machine.store_release(&pipe(from, call.rank).acknowledged, taken + 1);
      own.taken = taken + 1;
    }
    machine.sync();
    return true;
  }

  [[nodiscard]] SYMMEM_INLINE std::size_t index_of(int peer) const {
    return static_cast<std::size_t>(peer) * call.layout.pipe_count + number;
  }
  [[nodiscard]] SYMMEM_INLINE Pipe& pipe(int rank, int peer) const {
    return reinterpret_cast<Pipe*>(remote.lanes[rank] + call.layout.pipes)[index_of(peer)];
  }
  [[nodiscard]] SYMMEM_INLINE std::byte* buffer(int receiver, int sender,
                                                std::uint64_t count) const {
    return remote.lanes[receiver] + call.layout.pipe_buffers +
           (index_of(sender) * 2 + count % 2) * call.layout.pipe_half_bytes;
  }

  [[nodiscard]] SYMMEM_INLINE Signature with_rejections(Signature signature) const {
    const auto* header = reinterpret_cast<const LaneHeader*>(call.lane);
    signature.words[0] |= std::uint64_t{machine.load_relaxed(&header->messages_rejected)}
                          << kRejectedShift;
    return signature;
  }

  [[nodiscard]] SYMMEM_INLINE bool is_expected(const Signature& theirs) const {
    const Signature mine = with_rejections(call.messages.expected);
    if (mine.words[0] == theirs.words[0] && mine.words[1] == theirs.words[1]) return true;
    device::detail::report(
        machine, call.watch,
        {Status::mismatch, call.operation, call.messages.from, 0, 0, mine, theirs});
    return false;
  }

  template <class Ready>
  SYMMEM_INLINE bool wait(int peer, Ready ready) const {
    bool ok = true;
    if (machine.thread() == 0) {
      using namespace device::detail;
      ok = settle(machine, call.watch,
                  wait_for(machine, call.watch, peer, ready, [](int) { return false; }),
                  call.operation);
    }
    return machine.sync_all(ok);
  }
};

/// Whether the call may run, and has the lane's pipes to itself. See Session::count_start().
template <class M>
SYMMEM_INLINE bool claim_pipes(const M& machine, const Call& call, LaneHeader& header) {
  Status status = Status::ok;
  if (machine.thread() == 0) {
    if (M::kQueued) {
      const std::uint64_t finished = machine.load_relaxed(&header.messages_finished);
      const std::uint64_t started =
          machine.add_relaxed(&header.messages_started, share_of_call(machine));
      if (started >> kCallShift != finished >> kCallShift) status = Status::lane_busy;
    }
    if (!device::detail::may_publish(machine, call.watch)) status = Status::stopped;
  }
  return machine.sync_all(
      device::detail::settle(machine, call.watch, {status, call.rank}, call.operation));
}

/// Sends and receives by turns, a piece at a time, so that a ring of ranks always makes progress.
template <class M>
SYMMEM_INLINE bool send_receive(const M& machine, const Call& call, const Remote& remote) {
  LaneHeader& header = *reinterpret_cast<LaneHeader*>(call.lane);
  if (!claim_pipes(machine, call, header)) return false;
  for (std::uint32_t number = machine.block(); number < call.layout.pipe_count;
       number += machine.blocks()) {
    const PipeUser<M> pipes{machine, call, remote, number};
    const std::size_t sends = call.messages.to < 0 ? 0 : pipes.pieces(call.bytes);
    const std::size_t receives =
        call.messages.from < 0 ? 0 : pipes.pieces(call.messages.receive_bytes);
    for (std::size_t index = 0; index < sends || index < receives; ++index) {
      if (index < sends && !pipes.send(index)) return false;
      if (index < receives && !pipes.receive(index)) return false;
    }
  }
  if (M::kQueued && machine.thread() == 0)
    machine.count(&header.messages_finished, share_of_call(machine));
  return true;
}

}  // namespace symmem::detail
