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
    return low >> 32 == flag && high >> 32 == flag;
  }
  [[nodiscard]] SYMMEM_INLINE std::uint64_t data() const { return (low & 0xFFFFFFFF) | high << 32; }
};

/// The mailbox for many threads and costly fences. A rank pushes packets into every rank's lane, so
/// that data crosses the link once and all polling is local. Halves alternate as in LineMailbox.
///
/// M also provides store_packet(), load_packet(), load_packet_acquire(), load_bytes(),
/// store_bytes(), and a `reducer` of eight bytes at a time.
struct PacketMailbox {
  static constexpr std::size_t kWordBytes = sizeof(std::uint64_t);

  /// A half holds every sender's signature, then every sender's payload.
  static constexpr std::size_t half_bytes(int world_size, std::size_t payload_bytes) {
    return kSignatureBytes + static_cast<std::size_t>(world_size) * 2 * payload_bytes;
  }

  template <class M>
  static SYMMEM_INLINE void post(const Session<M>& session, std::size_t bytes) {
    const M& machine = session.machine;
    const Call& call = session.call;
    const auto size = static_cast<std::uint32_t>(bytes);
    std::uint32_t at = first_byte(machine);
    // This load and the session's are in flight together.
    std::uint64_t data = at < size ? machine.load_bytes(call.input + at, size - at) : 0;
    if (machine.block() == 0) post_signature(session);
    if (session.failed_before()) return;
    while (at < size) {
      const Packet packet = Packet::of(data, flag(session));
      const std::uint32_t slot = payload_slot(session, call.rank, at);
      // Each rank starts with a different receiver, to spread the load on the links.
      for (int step = 0, peer = call.rank; step < call.world_size; ++step) {
        if (++peer == call.world_size) peer = 0;
        machine.store_packet(packet_at(session.lanes[peer], slot), packet);
      }
      at += grid_bytes(machine);
      if (at < size) data = machine.load_bytes(call.input + at, size - at);
    }
  }

  /// Every block compares for itself, so none waits for another block of its own grid.
  template <class M>
  static SYMMEM_INLINE bool agree(const Session<M>& session) {
    const M& machine = session.machine;
    const Call& call = session.call;
    bool ok = !session.failed_before();
    int dissenter = -1;
    for (int index = machine.thread(); ok && index < call.world_size * Signature::kWords;
         index += machine.threads()) {
      const int peer = index / Signature::kWords;
      if (peer == call.rank) continue;
      Packet packet{};
      // Acquire: the peer's buffers, which its earlier work filled, are read after this.
      ok = session.wait(peer, [&] {
        packet = machine.load_packet_acquire(signature_packet(session, call.lane, index));
        return packet.has(flag(session));
      });
      if (ok && packet.data() != session.signature_word(index % Signature::kWords)) {
        dissenter = peer;
      }
    }
    ok = session.owns_lane() && ok;
    if (machine.sync_all(ok && dissenter < 0)) return true;
    // All of the dissenter's words have arrived by now, unless a wait has failed and reported.
    if (dissenter >= 0) {
      session.report_mismatch(dissenter, [&](int word) {
        const int index = dissenter * Signature::kWords + word;
        return machine.load_packet(signature_packet(session, call.lane, index)).data();
      });
    }
    return false;
  }

  template <class M>
  static SYMMEM_INLINE bool reduce(const Session<M>& session) {
    const M& machine = session.machine;
    const Call& call = session.call;
    const auto size = static_cast<std::uint32_t>(call.bytes);
    bool ok = true;
    for (std::uint32_t at = first_byte(machine); ok && at < size; at += grid_bytes(machine)) {
      typename M::Reducer::Accumulator total{};
      for (int first = 0; ok && first < call.world_size; first += kBatch) {
        ok = accumulate_batch(session, at, first, total);
      }
      if (ok) machine.store_bytes(call.output + at, machine.reducer.finish(total), size - at);
    }
    return machine.sync_all(ok);
  }

 private:
  static constexpr std::uint32_t kSignatureBytes = kMaxRanks * Signature::kWords * sizeof(Packet);
  /// Senders whose packets one thread loads at once.
  static constexpr int kBatch = 8;
  /// A flag is the epoch's low 32 bits, so a slot left alone for 2^32 calls would match again.
  static constexpr std::uint32_t kScrubEvery = std::uint32_t{1} << 30;

  template <class M>
  static SYMMEM_INLINE std::uint32_t flag(const Session<M>& session) {
    return static_cast<std::uint32_t>(session.epoch());
  }
  template <class M>
  static SYMMEM_INLINE std::uint32_t first_byte(const M& machine) {
    return static_cast<std::uint32_t>(machine.block() * machine.threads() + machine.thread()) *
           kWordBytes;
  }
  template <class M>
  static SYMMEM_INLINE std::uint32_t grid_bytes(const M& machine) {
    return static_cast<std::uint32_t>(machine.blocks() * machine.threads()) * kWordBytes;
  }
  static SYMMEM_INLINE std::uint32_t half(const Call& call, std::uint32_t flag) {
    return LaneLayout::kMailbox + (flag & 1) * call.layout.mailbox_half_bytes;
  }
  static SYMMEM_INLINE Packet* packet_at(std::byte* lane, std::uint32_t offset) {
    return reinterpret_cast<Packet*>(lane + offset);
  }
  template <class M>
  static SYMMEM_INLINE Packet* signature_packet(const Session<M>& session, std::byte* lane,
                                                int index) {
    return packet_at(lane, half(session.call, flag(session))) + index;
  }
  template <class M>
  static SYMMEM_INLINE std::uint32_t payload_slot(const Session<M>& session, int sender,
                                                  std::uint32_t at) {
    const Call& call = session.call;
    return half(call, flag(session)) + kSignatureBytes +
           2 * (static_cast<std::uint32_t>(sender) * call.layout.payload_bytes + at);
  }

  /// Relaxed: the caller's earlier writes were made visible when their kernels ended.
  template <class M>
  static SYMMEM_INLINE void post_signature(const Session<M>& session) {
    const M& machine = session.machine;
    const Call& call = session.call;
    if ((flag(session) + 2) % kScrubEvery < 2) scrub_other_half(session);
    if (session.failed_before()) return;
    for (int index = machine.thread(); index < call.world_size * Signature::kWords;
         index += machine.threads()) {
      const int word = index % Signature::kWords;
      std::byte* lane = session.lanes[index / Signature::kWords];
      machine.store_packet(signature_packet(session, lane, call.rank * Signature::kWords + word),
                           Packet::of(session.signature_word(word), flag(session)));
    }
  }

  /// Gives every slot of the next call's half a flag from the recent past. No peer writes there
  /// until it has our signature, which the fence puts after these stores.
  template <class M>
  static SYMMEM_INLINE void scrub_other_half(const Session<M>& session) {
    const M& machine = session.machine;
    const Call& call = session.call;
    Packet* packets = packet_at(call.lane, half(call, flag(session) + 1));
    const auto count = static_cast<int>(call.layout.mailbox_half_bytes / sizeof(Packet));
    for (int index = machine.thread(); index < count; index += machine.threads()) {
      machine.store_packet(packets + index, Packet::of(0, flag(session) - 1));
    }
    machine.sync();
    machine.fence();
  }

  /// Adds the packets at byte `at` from senders `first` onwards, in rank order.
  template <class M, class Accumulator>
  static SYMMEM_INLINE bool accumulate_batch(const Session<M>& session, std::uint32_t at, int first,
                                             Accumulator& total) {
    const M& machine = session.machine;
    const Call& call = session.call;
    const int count = call.world_size - first;
    std::uint64_t data[kBatch] = {};
    int missing = -1;
    const auto load_all = [&] {
      Packet packets[kBatch] = {};
      SYMMEM_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (i >= count) break;
        packets[i] =
            machine.load_packet(packet_at(call.lane, payload_slot(session, first + i, at)));
      }
      missing = -1;
      SYMMEM_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (i >= count) break;
        if (!packets[i].has(flag(session))) missing = first + i;
        data[i] = packets[i].data();
      }
    };
    // Blame a sender for as long as it is the one missing.
    for (load_all(); missing >= 0;) {
      const int awaited = missing;
      const auto arrived = [&] {
        load_all();
        return missing != awaited;
      };
      if (!session.wait(awaited, arrived)) return false;
    }
    SYMMEM_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (i >= count) break;
      total = first + i == 0 ? machine.reducer.start(data[i]) : machine.reducer.add(total, data[i]);
    }
    return true;
  }
};

}  // namespace symmem::detail
