#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "protocol/session.hpp"

namespace symmem::detail {

using device::Flagged;
using device::Marked;

/// The mailbox for many threads and costly fences. A rank pushes packets into its peers' lanes, so
/// that data crosses the link once and all polling is local. Calls alternate between two halves:
///
///   every sender's signature | flagged payloads | marked payloads
///
/// The functions mean the same as in CacheLineMailbox, and LLSlots moves the payloads.
///
/// M also provides load_packet_acquire().
struct LLMailbox {
  static constexpr bool kFlagsPayloads = true;

  static constexpr std::size_t half_bytes(int world_size, std::size_t payload_bytes) {
    return kSignatureBytes + 2 * area_bytes(world_size, payload_bytes);
  }

  /// Of the slots for one form of payload.
  static SYMMEM_INLINE constexpr std::uint32_t area_bytes(int world_size,
                                                          std::size_t payload_bytes) {
    return 2 * world_size * static_cast<std::uint32_t>(payload_bytes);
  }

  /// Where in a lane this call's slots of that form start.
  template <class Form, class M>
  static SYMMEM_INLINE std::uint32_t area(const Session<M>& session) {
    const Call& call = session.call;
    const std::uint32_t flagged = half_offset(call, flagged_form(session).epoch) + kSignatureBytes;
    if constexpr (std::is_same_v<Form, Flagged>) return flagged;
    return flagged + area_bytes(call.world_size, call.layout.payload_bytes);
  }

  template <class M>
  static SYMMEM_INLINE Flagged flagged_form(const Session<M>& session) {
    return {static_cast<std::uint32_t>(session.epoch())};
  }

  /// Whether post() or listen() has work for this thread. The others pass both in one branch.
  template <class M>
  static SYMMEM_INLINE bool needs_thread(const Session<M>& session) {
    return (listener(session.machine) < session.call.world_size) | session.failed_before();
  }

  /// Relaxed: the caller's earlier writes were made visible when their kernels ended. With
  /// `kMostRanks`, only the last warp calls this and listen().
  template <int kMostRanks = 0, class M>
  static SYMMEM_INLINE void post(const Session<M>& session) {
    const M& machine = session.machine;
    const Flagged form = flagged_form(session);
    if ((machine.block() != 0) | session.failed_before()) return;
    for_each_rank<kMostRanks>(session, [&](int peer) {
      if (peer == session.call.rank) return true;
      if ((form.epoch + 2) % kScrubEvery < 2) [[unlikely]] {
        scrub_other_half(session, peer);
      }
      Packet* to = signature_of(session, session.lanes[peer], session.call.rank);
      SYMMEM_UNROLL
      for (int word = 0; word < Signature::kWords; ++word) {
        machine.store_packet(to + word, form.pack({session.signature_word(word)}));
      }
      return true;
    });
  }

  /// This thread's share of the comparison. Every block compares for itself, so none waits for
  /// another block of its own grid. A call that may not run listens to nobody.
  template <Exchange kExchange, int kMostRanks = 0, class M>
  static SYMMEM_INLINE bool listen(Session<M>& session) {
    if (session.failed_before()) return true;
    return for_each_rank<kMostRanks>(session, [&](int peer) {
      auto places = session.template guess_places<kExchange>(peer);
      if (peer != session.call.rank) {
        Signature theirs;
        if (!receive_signature<kExchange>(session, peer, theirs)) return false;
        if (!session.template accept<kExchange>(peer, theirs, places)) [[unlikely]] {
          session.report_mismatch(peer, theirs);
          return false;
        }
      }
      // Last, so that no thread of the warp waits for the table before the others poll.
      session.template keep_places<kExchange>(peer, places);
      return true;
    });
  }

 private:
  static constexpr std::uint32_t kSignatureBytes = kMaxRanks * kLinePair;
  /// A flag is the epoch's low 32 bits, so a slot left alone for 2^32 calls would match again.
  static constexpr std::uint32_t kScrubEvery = std::uint32_t{1} << 30;

  template <class M>
  static SYMMEM_INLINE int listener(const M& machine) {
    return machine.threads() - 1 - machine.thread();
  }
  /// This thread's share of the ranks, for as long as `visit(rank)` holds.
  template <int kMostRanks, class M, class Visit>
  static SYMMEM_INLINE bool for_each_rank(const Session<M>& session, Visit visit) {
    const int step = kMostRanks == 0 ? session.machine.threads() : M::kWarp;
    SYMMEM_NO_UNROLL
    for (int rank = listener(session.machine); rank < session.call.world_size; rank += step) {
      if (!visit(rank)) return false;
      if (kMostRanks != 0 && kMostRanks <= M::kWarp) break;
    }
    return true;
  }
  static SYMMEM_INLINE std::uint32_t half_offset(const Call& call, std::uint32_t epoch) {
    return LaneLayout::kMailbox + (epoch & 1) * call.layout.mailbox_half_bytes;
  }
  template <class M>
  static SYMMEM_INLINE Packet* signature_of(const Session<M>& session, std::byte* lane,
                                            int sender) {
    const std::uint32_t half = half_offset(session.call, flagged_form(session).epoch);
    return reinterpret_cast<Packet*>(lane + (half + sender * std::uint32_t{kLinePair}));
  }

  template <Exchange kExchange, class M>
  static SYMMEM_INLINE bool receive_signature(const Session<M>& session, int peer,
                                              Signature& theirs) {
    const M& machine = session.machine;
    const Flagged form = flagged_form(session);
    const Packet* from = signature_of(session, session.call.lane, peer);
    Packet packets[Signature::kWords];
    const auto poll = [&] {
      SYMMEM_UNROLL
      for (int word = 1; word < Signature::kWords; ++word) {
        packets[word] = machine.load_packet(from + word);
      }
      // Acquire: the peer's buffers, which its earlier work filled, are read after this.
      packets[0] = kExchange != Exchange::payload ? machine.load_packet_acquire(from)
                                                  : machine.load_packet(from);
      return form.have_arrived(packets);
    };
    SYMMEM_NO_UNROLL
    while (!device::detail::spin(session.call.watch.spins, poll)) {
      const Packet* missing = from + device::detail::find_missing(form, packets);
      if (!session.await_packet(peer, form, missing)) return false;
    }
    SYMMEM_UNROLL
    for (int word = 0; word < Signature::kWords; ++word) {
      theirs.words[word] = form.unpack(packets[word]).values[0];
    }
    return true;
  }

  /// Gives that sender's flagged slots in the next call's half a flag from the recent past. It does
  /// not write there until it has our signature, which the fence puts after these stores.
  template <class M>
  static SYMMEM_INLINE void scrub_other_half(const Session<M>& session, int sender) {
    const M& machine = session.machine;
    const Call& call = session.call;
    const std::uint32_t epoch = flagged_form(session).epoch;
    std::byte* half = call.lane + half_offset(call, epoch + 1);
    const auto scrub = [&](std::uint32_t first, std::uint32_t bytes) {
      SYMMEM_NO_UNROLL
      for (std::uint32_t at = first; at < first + bytes; at += sizeof(Packet)) {
        machine.store_packet(reinterpret_cast<Packet*>(half + at), Flagged{epoch - 1}.pack({}));
      }
    };
    scrub(sender * kLinePair, kLinePair);
    SYMMEM_NO_UNROLL
    for (std::uint32_t chunk = sender * kChunkBytes;
         chunk < area_bytes(call.world_size, call.layout.payload_bytes);
         chunk += call.world_size * kChunkBytes) {
      scrub(kSignatureBytes + chunk, kChunkBytes);
    }
    machine.fence();
  }
};

}  // namespace symmem::detail
