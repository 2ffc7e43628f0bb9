#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/session.hpp"

namespace symmem::detail {

/// The mailbox for coherent caches and one thread per rank. A rank writes its signature and payload
/// once, into its own lane, and every peer reads them there. A tiny payload shares the flag's line,
/// so that the whole call costs one line transfer.
///
/// Calls alternate between two halves. A peer's post for one call shows that it has finished the
/// call before, so the other half is free and no closing barrier is needed.
struct LineMailbox {
  struct Line {
    std::uint64_t epoch;
    Signature signature;
    std::byte payload[24];
  };

  static constexpr std::size_t half_bytes(int /*world_size*/, std::size_t payload_bytes) {
    return kLinePair + payload_bytes;
  }

  /// Posts this rank's signature and first `bytes` of input.
  template <class M>
  static void post(const Session<M>& session, std::size_t bytes) {
    const Call& call = session.call;
    Line* own = line(session, call.rank);
    if (bytes != 0) session.machine.copy(call.input, payload(own, bytes), bytes, Reuse::soon);
    for (int index = 0; index < Signature::kWords; ++index) {
      own->signature.words[index] = session.signature_word(index);
    }
    // Release: covers the payload, and the caller's writes to buffers that peers will read.
    session.machine.store_release(&own->epoch, session.epoch());
  }

  /// Waits for every rank's post; true if all signatures equal this rank's.
  template <class M>
  static bool agree(const Session<M>& session) {
    const Call& call = session.call;
    int dissenter = -1;
    // A mismatch is reported only once all have posted, so that each finds it for itself.
    for (int peer = 0; peer < call.world_size; ++peer) {
      if (peer == call.rank) continue;
      const Line* theirs = line(session, peer);
      // Acquire: pairs with the release in post().
      const auto posted = [&] {
        return session.machine.load_acquire(&theirs->epoch) == session.epoch();
      };
      if (!posted() && !session.wait(peer, posted)) return false;
      std::uint64_t difference = 0;
      for (int index = 0; index < Signature::kWords; ++index) {
        difference |= theirs->signature.words[index] ^ session.signature_word(index);
      }
      if (difference != 0 && dissenter < 0) dissenter = peer;
    }
    if (dissenter < 0) return true;
    session.report_mismatch(
        dissenter, [&](int index) { return line(session, dissenter)->signature.words[index]; });
    return false;
  }

  /// Reduces all ranks' payloads into the output.
  template <class M>
  static bool reduce(const Session<M>& session) {
    const Call& call = session.call;
    const auto source = [&](int rank) -> const std::byte* {
      return rank == call.rank ? call.input : payload(line(session, rank), call.bytes);
    };
    session.machine.reduce(
        source, call.world_size, [&](int) { return call.output; }, 1, call.bytes, Reuse::soon);
    return true;
  }

 private:
  template <class M>
  static Line* line(const Session<M>& session, int rank) {
    const std::size_t half = (session.epoch() & 1) * session.call.layout.mailbox_half_bytes;
    return reinterpret_cast<Line*>(session.lanes[rank] + LaneLayout::kMailbox + half);
  }

  static std::byte* payload(Line* line, std::size_t bytes) {
    return bytes <= sizeof(line->payload) ? line->payload
                                          : reinterpret_cast<std::byte*>(line) + kLinePair;
  }
};

static_assert(sizeof(LineMailbox::Line) == 64);

}  // namespace symmem::detail
