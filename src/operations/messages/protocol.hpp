#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/collective.hpp"

namespace symmem::detail {

/// A message to one rank and one from another; the rank is -1 for a side that is absent. The Call's
/// signature and bytes are those of the one that is sent.
struct Messages {
  int to;
  int from;
  std::size_t receive_bytes;
  Signature expected;
};

/// One block's use of the fifos with one number.
template <class M>
struct FifoUser {
  const M& machine;
  const Call& call;
  const Remote& remote;
  std::uint32_t number;

  /// Every fifo carries at least one piece of a message, so each receiving block sees its
  /// signature.
  [[nodiscard]] SYMMEM_INLINE std::size_t pieces(std::size_t bytes) const {
    const std::size_t round = std::size_t{call.layout.fifo_half_bytes} * call.layout.fifo_count;
    return bytes <= round ? 1 : (bytes + round - 1) / round;
  }

  [[nodiscard]] SYMMEM_INLINE Piece piece(std::size_t bytes, std::size_t index) const {
    const std::size_t unit = call.layout.fifo_count * kLinePair;
    std::size_t each = (bytes + unit - 1) / unit * kLinePair;
    if (each > call.layout.fifo_half_bytes) each = call.layout.fifo_half_bytes;
    return {(index * call.layout.fifo_count + number) * each, each, bytes};
  }

  [[nodiscard]] SYMMEM_INLINE bool send(std::size_t index) const {
    const int to = call.as<Messages>().to;
    Fifo& own = fifo(call.rank, to);
    const std::uint64_t sent = own.sent;
    // Acquire: the receiver has read the half that is about to be overwritten.
    if (!wait(to, [&] { return machine.load_acquire(&own.acknowledged) + 2 > sent; })) return false;
    const Piece part = piece(call.bytes, index);
    machine.copy(call.input + part.begin, buffer(to, call.rank, sent), part.bytes, Reuse::soon);
    machine.sync();
    if (machine.thread() == 0) {
      Fifo& theirs = fifo(to, call.rank);
      theirs.signatures[sent % 2] = with_rejections(call.signature);
      // Release: covers the signature, and the block's copy, which the sync has gathered.
      machine.store_release(&theirs.posted, sent + 1);
      own.sent = sent + 1;
    }
    machine.sync();
    return true;
  }

  [[nodiscard]] SYMMEM_INLINE bool receive(std::size_t index) const {
    const int from = call.as<Messages>().from;
    Fifo& own = fifo(call.rank, from);
    const std::uint64_t taken = own.taken;
    // Acquire: pairs with the release in send().
    if (!wait(from, [&] { return machine.load_acquire(&own.posted) > taken; })) return false;
    if (!is_expected(own.signatures[taken % 2])) return false;
    const Piece part = piece(call.as<Messages>().receive_bytes, index);
    machine.copy(buffer(call.rank, from, taken), call.output + part.begin, part.bytes,
                 Reuse::later);
    machine.sync();
    if (machine.thread() == 0) {
      machine.store_release(&fifo(from, call.rank).acknowledged, taken + 1);
      own.taken = taken + 1;
    }
    machine.sync();
    return true;
  }

  [[nodiscard]] SYMMEM_INLINE std::size_t index_of(int peer) const {
    return static_cast<std::size_t>(peer) * call.layout.fifo_count + number;
  }
  [[nodiscard]] SYMMEM_INLINE Fifo& fifo(int rank, int peer) const {
    return reinterpret_cast<Fifo*>(remote.lanes[rank] + call.layout.fifos)[index_of(peer)];
  }
  [[nodiscard]] SYMMEM_INLINE std::byte* buffer(int receiver, int sender,
                                                std::uint64_t count) const {
    return remote.lanes[receiver] + call.layout.fifo_buffers +
           (index_of(sender) * 2 + count % 2) * call.layout.fifo_half_bytes;
  }

  [[nodiscard]] SYMMEM_INLINE Signature with_rejections(Signature signature) const {
    const auto* header = reinterpret_cast<const LaneHeader*>(call.lane);
    signature.words[0] |= std::uint64_t{machine.load_relaxed(&header->messages_rejected)}
                          << kRejectedShift;
    return signature;
  }

  [[nodiscard]] SYMMEM_INLINE bool is_expected(const Signature& theirs) const {
    const Signature mine = with_rejections(call.as<Messages>().expected);
    if (mine.words[0] == theirs.words[0] && mine.words[1] == theirs.words[1]) return true;
    device::detail::report(
        machine, call.watch,
        {Status::mismatch, call.operation, call.as<Messages>().from, 0, 0, mine, theirs});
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

/// Whether the call may run, and has the lane's fifos to itself. See Session::count_start().
template <class M>
SYMMEM_INLINE bool claim_fifos(const M& machine, const Call& call, LaneHeader& header) {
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
  if (!claim_fifos(machine, call, header)) return false;
  for (std::uint32_t number = machine.block(); number < call.layout.fifo_count;
       number += machine.blocks()) {
    const FifoUser<M> fifos{machine, call, remote, number};
    const std::size_t sends = call.as<Messages>().to < 0 ? 0 : fifos.pieces(call.bytes);
    const std::size_t receives =
        call.as<Messages>().from < 0 ? 0 : fifos.pieces(call.as<Messages>().receive_bytes);
    for (std::size_t index = 0; index < sends || index < receives; ++index) {
      if (index < sends && !fifos.send(index)) return false;
      if (index < receives && !fifos.receive(index)) return false;
    }
  }
  if (M::kQueued && machine.thread() == 0)
    machine.count(&header.messages_finished, share_of_call(machine));
  return true;
}

// clang-format off
#define SYMMEM_PROTOCOLS_messages(X) \
  X(send_receive, kBulkThreads, moving)
// clang-format on
SYMMEM_PROTOCOLS_messages(SYMMEM_DECLARE_PROTOCOL)

}  // namespace symmem::detail
