#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/session.hpp"

namespace symmem::detail {

/// The mailbox for coherent caches and blocks of one thread. A rank writes its signature and
/// payload once, into its own lane, and every peer reads them there. A tiny payload shares the
/// flag's line, so that the whole call costs one line transfer. The first block posts and all
/// listen, so a call with a payload has one block.
///
/// Calls go round a ring of slots. A peer's post for one call shows that it has finished the call
/// before, so no closing barrier is needed. Two slots would do; with four, a rank can take a line
/// back from its readers' caches well before it writes there.
struct CacheLineMailbox {
  static constexpr std::uint32_t kSlots = 4;
  /// A payload is announced by the signature, and one that is sent later needs a barrier.
  static constexpr bool kFlagsPayloads = false;

  struct Line {
    std::uint64_t epoch;
    Signature signature;
    std::byte payload[16];
  };

  static constexpr std::size_t half_bytes(int /*world_size*/, std::size_t payload_bytes) {
    return kSlots / 2 * (kLinePair + payload_bytes);
  }

  template <class M>
  static bool needs_thread(const Session<M>&) {
    return true;
  }

  /// Posts the signature, which announces whatever was sent before.
  template <class M>
  static void post(const Session<M>& session) {
    if (session.machine.block() != 0) return;
    Line* own = line(session, session.call.rank);
    for (int index = 0; index < Signature::kWords; ++index) {
      own->signature.words[index] = session.signature_word(index);
    }
    // Release: covers the payload, and the caller's writes to buffers that peers will read.
    session.machine.store_release(&own->epoch, session.epoch());
  }

  /// Waits for every rank's post; true if all are of this rank's call.
  template <Exchange kExchange, class M>
  static bool listen(Session<M>& session) {
    const Call& call = session.call;
    int mismatched = -1;
    // A mismatch is reported only once all have posted, so that each finds it for itself.
    for (int peer = 0; peer < call.world_size; ++peer) {
      auto guess = session.template guess_places<kExchange>(peer);
      if (peer == call.rank) {
        session.template keep_places<kExchange>(peer, guess);
        continue;
      }
      const Line* theirs = line(session, peer);
      // Acquire: pairs with the release in post().
      const auto posted = [&] {
        return session.machine.load_acquire(&theirs->epoch) == session.epoch();
      };
      if (!posted() && !session.wait(peer, posted)) return false;
      const bool agrees = session.template accept<kExchange>(peer, theirs->signature, guess);
      session.template keep_places<kExchange>(peer, guess);
      if (!agrees && mismatched < 0) mismatched = peer;
    }
    if (session.machine.block() == 0)
      session.machine.prefetch_for_writing(line(session, call.rank, 2));
    if (mismatched < 0) return true;
    session.report_mismatch(mismatched, line(session, mismatched)->signature);
    return false;
  }

  // The shards of the call's Route, which are contiguous.

  /// Leaves out what no peer reads: this rank takes its own shard from the input.
  template <class M>
  static void send_shards(const Session<M>& session) {
    const Call& call = session.call;
    const Route& route = call.route;
    if (route.sender != kEveryRank && route.sender != call.rank) return;
    if (route.receiver == call.rank) return;
    std::byte* to = shards(session, call.rank);
    const std::size_t own = static_cast<std::size_t>(call.rank) * route.input_step;
    const std::size_t next = own + route.input_step;
    session.machine.copy(call.input, to, own, Reuse::soon);
    session.machine.copy(call.input + next, to + next, sent_bytes(call) - next, Reuse::soon);
  }

  template <class M>
  static bool reduce_shards(const Session<M>& session) {
    const Call& call = session.call;
    if (!session.agreed()) return false;
    if (!call.route.receives) return true;
    session.machine.reduce([&](int rank) { return shard_from(session, rank); }, call.world_size,
                           [&](int) { return call.output; }, 1, call.bytes, Reuse::soon);
    return true;
  }

  /// After Session::agreed().
  template <class M>
  static bool move_shard(const Session<M>& session, int sender, std::byte* to) {
    session.machine.copy(shard_from(session, sender), to, session.call.bytes, Reuse::soon);
    return true;
  }

  /// After Session::agreed().
  template <class M>
  static const std::byte* shard_from(const Session<M>& session, int sender) {
    const Call& call = session.call;
    return (sender == call.rank ? call.input : shards(session, sender)) +
           static_cast<std::size_t>(call.rank) * call.route.input_step;
  }

 private:
  template <class M>
  static Line* line(const Session<M>& session, int rank, int calls_ahead = 0) {
    const std::size_t slot = (session.epoch() + calls_ahead) % kSlots;
    const std::size_t slot_bytes = session.call.layout.mailbox_half_bytes / (kSlots / 2);
    return reinterpret_cast<Line*>(session.lanes[rank] + LaneLayout::kMailbox + slot * slot_bytes);
  }

  static std::byte* long_payload(Line* line) {
    return reinterpret_cast<std::byte*>(line) + kLinePair;
  }

  static std::size_t sent_bytes(const Call& call) {
    return call.bytes + static_cast<std::size_t>(call.world_size - 1) * call.route.input_step;
  }

  template <class M>
  static std::byte* shards(const Session<M>& session, int rank) {
    Line* theirs = line(session, rank);
    return sent_bytes(session.call) <= sizeof(theirs->payload) ? theirs->payload
                                                               : long_payload(theirs);
  }
};

static_assert(sizeof(CacheLineMailbox::Line) == 64);

}  // namespace symmem::detail
