#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/session.hpp"

namespace symmem::detail {

/// Eight bytes of data as two words, each with the flag in its upper half. Only a word is atomic on
/// every link, so each proves its own arrival, and no fence is needed.
struct alignas(16) Packet {
  std::uint64_t low;
  std::uint64_t high;

  static SYMMEM_INLINE Packet of(std::uint64_t data, std::uint32_t flag) {
    const std::uint64_t upper = std::uint64_t{flag} << 32;
    return {upper | (data & 0xFFFFFFFF), upper | data >> 32};
  }
  [[nodiscard]] SYMMEM_INLINE bool has(std::uint32_t flag) const {
    return ((static_cast<std::uint32_t>(low >> 32) ^ flag) |
            (static_cast<std::uint32_t>(high >> 32) ^ flag)) == 0;
  }
  [[nodiscard]] SYMMEM_INLINE std::uint64_t data() const { return (low & 0xFFFFFFFF) | high << 32; }
};

/// The mailbox for many threads and costly fences. A rank pushes packets into its peers' lanes, so
/// that data crosses the link once and all polling is local. Calls alternate between two halves,
/// and the functions mean the same as in CacheLineMailbox. Data is polled for while the signatures
/// are: a wait for data that a rank with another signature never sends ends when the mismatch is
/// reported.
///
/// M also provides store_packet(), load_packet(), load_packet_acquire(), workers(), and a `reducer`
/// of eight bytes at a time.
struct LLMailbox {
  static constexpr std::uint32_t kWordBytes = sizeof(std::uint64_t);
  static constexpr bool kFlagsPayloads = true;

  /// A half holds every sender's signature, then every sender's payload.
  static constexpr std::size_t half_bytes(int world_size, std::size_t payload_bytes) {
    return kSignatureBytes + static_cast<std::size_t>(world_size) * 2 * payload_bytes;
  }

  /// Relaxed: the caller's earlier writes were made visible when their kernels ended.
  template <class M>
  static SYMMEM_INLINE void post(const Session<M>& session) {
    const M& machine = session.machine;
    const Call& call = session.call;
    if (machine.block() != 0) return;
    if (must_scrub(session)) scrub_other_half(session);
    if (session.failed_before()) return;
    const auto packet = [&](int word) {
      return Packet::of(session.signature_word(word), flag(session));
    };
    if constexpr (M::kMulticast) {
      if (call.multicast_lane != nullptr) {
        if (listener(machine) != 0) return;
        Packet* to = signature_of(session, call.multicast_lane, call.rank);
        SYMMEM_UNROLL
        for (int word = 0; word < Signature::kWords; ++word) {
          machine.multicast_store_packet(to + word, packet(word));
        }
        return;
      }
    }
    SYMMEM_NO_UNROLL
    for (int peer = listener(machine); peer < call.world_size; peer += machine.threads()) {
      if (peer == call.rank) continue;
      Packet* to = signature_of(session, session.lanes[peer], call.rank);
      SYMMEM_UNROLL
      for (int word = 0; word < Signature::kWords; ++word) {
        machine.store_packet(to + word, packet(word));
      }
    }
  }

  /// This thread's share of the comparison. Every block compares for itself, so none waits for
  /// another block of its own grid. A call that may not run listens to nobody.
  template <Exchange kExchange, class M>
  static SYMMEM_INLINE bool listen(Session<M>& session) {
    const M& machine = session.machine;
    const Call& call = session.call;
    if (session.failed_before()) return true;
    SYMMEM_NO_UNROLL
    for (int peer = listener(machine); peer < call.world_size; peer += machine.threads()) {
      auto places = session.template guess_places<kExchange>(peer);
      const Packet* from = signature_of(session, call.lane, peer);
      Signature theirs;
      const auto posted = [&] {
        Packet packets[Signature::kWords];
        SYMMEM_UNROLL
        for (int word = 1; word < Signature::kWords; ++word) {
          packets[word] = machine.load_packet(from + word);
        }
        // Acquire: the peer's buffers, which its earlier work filled, are read after this.
        packets[0] = kExchange != Exchange::payload ? machine.load_packet_acquire(from)
                                                    : machine.load_packet(from);
        bool has_all = true;
        SYMMEM_UNROLL
        for (int word = 0; word < Signature::kWords; ++word) {
          has_all &= packets[word].has(flag(session));
          theirs.words[word] = packets[word].data();
        }
        return has_all;
      };
      if (peer != call.rank) {
        if (!session.wait(peer, posted)) return false;
        if (!session.template accept<kExchange>(peer, theirs, places)) {
          session.report_mismatch(peer, theirs);
          return false;
        }
      }
      // Last, so that no thread of the warp waits for the table before the others poll.
      session.template keep_places<kExchange>(peer, places);
    }
    return true;
  }

  template <class M>
  static SYMMEM_INLINE void send_shards(const Session<M>& session) {
    const M& machine = session.machine;
    const Call& call = session.call;
    const Route& route = call.route;
    if (route.sender != kEveryRank && route.sender != call.rank) return;
    const auto size = static_cast<std::uint32_t>(call.bytes);
    SYMMEM_NO_UNROLL
    for (std::uint32_t at = first_byte(machine); at < size; at += grid_bytes(machine)) {
      if (route.is_shared) {
        const Words<1> word = machine.template load<1>(call.input + at, size - at);
        if (route.receiver == kEveryRank) {
          send(session, {at}, word);
        } else if (route.receiver != call.rank) {
          send_to(session, route.receiver, {at}, word);
        }
        continue;
      }
      for_each_receiver(call, [&](int peer) {
        const std::byte* from = call.input + peer * route.input_step + at;
        send_to(session, peer, {at}, machine.template load<1>(from, size - at));
      });
    }
  }

  template <class M>
  static SYMMEM_INLINE bool reduce_shards(const Session<M>& session) {
    const M& machine = session.machine;
    const Call& call = session.call;
    const auto size = call.route.receives ? static_cast<std::uint32_t>(call.bytes) : 0;
    const std::byte* own = call.input + call.rank * call.route.input_step;
    bool has_agreed = false;
    SYMMEM_NO_UNROLL
    for (std::uint32_t at = first_byte(machine);; at += grid_bytes(machine)) {
      typename M::Reducer::Accumulator total{};
      const auto add = [&](int rank, Words<1> word) {
        total = rank == 0 ? machine.reducer.start(word.values[0])
                          : machine.reducer.add(total, word.values[0]);
      };
      bool ok = session.heard_agreement;
      if (ok && at < size) {
        ok = receive(session, {at}, machine.template load<1>(own + at, size - at), add);
      }
      if (!has_agreed) ok = has_agreed = session.agreed(ok);
      if (!ok || at >= size) return ok;
      machine.store(call.output + at, Words<1>{machine.reducer.finish(total)}, size - at);
    }
  }

  template <class M>
  static SYMMEM_INLINE bool move_shard(const Session<M>& session, int sender, std::byte* to) {
    const M& machine = session.machine;
    const Call& call = session.call;
    const auto size = static_cast<std::uint32_t>(call.bytes);
    SYMMEM_NO_UNROLL
    for (std::uint32_t at = first_byte(machine); at < size; at += grid_bytes(machine)) {
      Words<1> word{};
      const auto arrived = [&] {
        const Packet packet = machine.load_packet(payload_of(session, call.lane, sender, at));
        word = {packet.data()};
        return packet.has(flag(session));
      };
      if (sender == call.rank) {
        word =
            machine.template load<1>(call.input + sender * call.route.input_step + at, size - at);
      } else if (!session.wait(sender, arrived)) {
        return false;
      }
      machine.store(to + at, word, size - at);
    }
    return true;
  }

  template <int kCount, class M>
  static SYMMEM_INLINE void send(const Session<M>& session, PayloadSlot slot,
                                 const Words<kCount>& words) {
    for_each_receiver(session.call, [&](int peer) { send_to(session, peer, slot, words); });
  }

  template <int kCount, class M, class Visit>
  static SYMMEM_INLINE bool receive(const Session<M>& session, PayloadSlot slot,
                                    const Words<kCount>& own, Visit visit) {
    // The senders whose packets one thread has in flight at once.
    constexpr int kBatch = kCount == 1 ? 8 : 2;
    const Call& call = session.call;
    if (kCount == 1 && call.world_size <= 2) return receive_batch<2>(session, slot, 0, own, visit);
    SYMMEM_NO_UNROLL
    for (int first = 0; first < call.world_size; first += kBatch) {
      if (!receive_batch<kBatch>(session, slot, first, own, visit)) return false;
    }
    return true;
  }

 private:
  template <class M>
  friend class LLFastPath;

  /// One packet from each sender, in a half.
  struct Column {
    std::uint32_t first;
    std::uint32_t step;
  };

  static constexpr std::uint32_t kSignatureBytes = kMaxRanks * kLinePair;
  /// A flag is the epoch's low 32 bits, so a slot left alone for 2^32 calls would match again.
  static constexpr std::uint32_t kScrubEvery = std::uint32_t{1} << 30;

  template <class M>
  static SYMMEM_INLINE std::uint32_t flag(const Session<M>& session) {
    return static_cast<std::uint32_t>(session.epoch());
  }
  template <class M>
  static SYMMEM_INLINE bool must_scrub(const Session<M>& session) {
    return (flag(session) + 2) % kScrubEvery < 2;
  }
  template <class M>
  static SYMMEM_INLINE int listener(const M& machine) {
    return machine.threads() - 1 - machine.thread();
  }
  /// Past any payload for a thread that only listens.
  template <class M>
  static SYMMEM_INLINE std::uint32_t first_byte(const M& machine) {
    if (machine.thread() >= machine.workers()) return ~std::uint32_t{0};
    return static_cast<std::uint32_t>(machine.block() * machine.workers() + machine.thread()) *
           kWordBytes;
  }
  template <class M>
  static SYMMEM_INLINE std::uint32_t grid_bytes(const M& machine) {
    return static_cast<std::uint32_t>(machine.blocks() * machine.workers()) * kWordBytes;
  }
  static SYMMEM_INLINE std::uint32_t half_offset(const Call& call, std::uint32_t flag) {
    return LaneLayout::kMailbox + (flag & 1) * call.layout.mailbox_half_bytes;
  }
  static SYMMEM_INLINE Column signature_column(int word) {
    return {static_cast<std::uint32_t>(word * sizeof(Packet)), kLinePair};
  }
  static SYMMEM_INLINE Column payload_column(const Call& call, std::uint32_t at) {
    return {kSignatureBytes + 2 * at, 2 * call.layout.payload_bytes};
  }
  template <class M>
  static SYMMEM_INLINE Packet* packet_of(const Session<M>& session, std::byte* lane, int sender,
                                         Column column) {
    return reinterpret_cast<Packet*>(
        lane + (half_offset(session.call, flag(session)) + column.first + sender * column.step));
  }
  template <class M>
  static SYMMEM_INLINE Packet* signature_of(const Session<M>& session, std::byte* lane,
                                            int sender) {
    return packet_of(session, lane, sender, signature_column(0));
  }
  template <class M>
  static SYMMEM_INLINE Packet* payload_of(const Session<M>& session, std::byte* lane, int sender,
                                          std::uint32_t at) {
    return packet_of(session, lane, sender, payload_column(session.call, at));
  }

  /// Each rank starts with a different one, to spread the load on the links.
  template <class Visit>
  static SYMMEM_INLINE void for_each_receiver(const Call& call, Visit visit) {
    SYMMEM_NO_UNROLL
    for (int step = 1, peer = call.rank; step < call.world_size; ++step) {
      if (++peer == call.world_size) peer = 0;
      visit(peer);
    }
  }

  template <int kCount, class M>
  static SYMMEM_INLINE void send_to(const Session<M>& session, int peer, PayloadSlot slot,
                                    const Words<kCount>& words) {
    if (session.failed_before()) return;
    SYMMEM_UNROLL
    for (int word = 0; word < kCount; ++word) {
      Packet* to = payload_of(session, session.lanes[peer], session.call.rank, slot.of(word));
      session.machine.store_packet(to, Packet::of(words.values[word], flag(session)));
    }
  }

  template <int kBatch, int kCount, class M, class Visit>
  static SYMMEM_INLINE bool receive_batch(const Session<M>& session, PayloadSlot slot, int first,
                                          const Words<kCount>& own, Visit& visit) {
    const Call& call = session.call;
    const auto is_peer = [&](int i) {
      return first + i < call.world_size && first + i != call.rank;
    };
    Packet packets[kBatch][kCount];
    int missing = -1;
    const auto load_all = [&] {
      SYMMEM_UNROLL
      for (int i = 0; i < kBatch * kCount; ++i) {
        const Packet* from =
            payload_of(session, call.lane, first + i / kCount, slot.of(i % kCount));
        packets[i / kCount][i % kCount] = is_peer(i / kCount)
                                              ? session.machine.load_packet(from)
                                              : Packet::of(own.values[i % kCount], flag(session));
      }
      missing = -1;
      SYMMEM_UNROLL
      for (int i = 0; i < kBatch * kCount; ++i) {
        if (!packets[i / kCount][i % kCount].has(flag(session))) missing = first + i / kCount;
      }
    };
    // Blame a sender for as long as it is the one missing.
    int awaited = -1;
    const auto progressed = [&] {
      load_all();
      return missing < 0 || missing != awaited;
    };
    do {
      if (!session.wait(awaited, progressed)) return false;
      awaited = missing;
    } while (missing >= 0);
    SYMMEM_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      Words<kCount> words;
      SYMMEM_UNROLL
      for (int word = 0; word < kCount; ++word) words.values[word] = packets[i][word].data();
      if (first + i < call.world_size) visit(first + i, words);
    }
    return true;
  }

  /// Gives every slot of the next call's half a flag from the recent past. No peer writes there
  /// until it has our signature, which the fence puts after these stores.
  template <class M>
  static SYMMEM_INLINE void scrub_other_half(const Session<M>& session) {
    const M& machine = session.machine;
    const Call& call = session.call;
    auto* packets = reinterpret_cast<Packet*>(call.lane + half_offset(call, flag(session) + 1));
    const auto count = static_cast<int>(call.layout.mailbox_half_bytes / sizeof(Packet));
    SYMMEM_NO_UNROLL
    for (int index = machine.thread(); index < count; index += machine.threads()) {
      machine.store_packet(packets + index, Packet::of(0, flag(session) - 1));
    }
    machine.sync();
    machine.fence();
  }
};

}  // namespace symmem::detail
