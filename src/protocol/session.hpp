#pragma once

#include <cstddef>
#include <cstdint>

#include <symmem/device.hpp>

#include "protocol/call.hpp"
#include "protocol/lane.hpp"

namespace symmem::detail {

/// What a barrier tells the peers.
enum class Announces : std::uint8_t {
  writes,  ///< That they may read what this block has written, and overwrite what it has read.
  end_of_reads,  ///< Only the latter.
};

/// What a protocol needs of the exchange of signatures.
enum class Exchange : std::uint8_t {
  payload,      ///< Data comes with them, through the mailbox.
  barrier,      ///< The peers' scratch is free, and their earlier writes can be read.
  inputs,       ///< Also where their inputs lie. The signatures' `output` must be equal.
  operands,     ///< Also where their inputs and outputs lie.
  same_places,  ///< That their operands lie where this rank's do.
};

/// Waits in this thread for `ready()`, which depends on `peer`. A rank that went after it had
/// finished the call of that epoch is no loss; any other ends the wait.
template <device::Machine M, class Ready>
SYMMEM_INLINE bool wait_in_call(const M& machine, const Call& call, const Peers& lanes,
                                std::uint64_t epoch, int peer, Ready ready) {
  const auto unfinished = [&](int rank) {
    const auto* theirs = reinterpret_cast<const LaneHeader*>(lanes[rank]);
    // A signed difference, since the counter wraps.
    const std::uint64_t finished = machine.load_relaxed(&theirs->finished);
    return static_cast<std::int64_t>(finished - (epoch << kCallShift)) < 0;
  };
  return device::detail::settle(
      machine, call.watch, device::detail::wait_for(machine, call.watch, peer, ready, unfinished),
      call.operation);
}

template <device::Machine M, class Form>
SYMMEM_COLD bool await_packet_in_call(const M& machine, const Call& call, const Peers lanes,
                                      std::uint64_t epoch, int sender, const Form form,
                                      const Packet* slot) {
  return wait_in_call(machine, call, lanes, epoch, sender,
                      [&] { return form.have_arrived({machine.load_packet(slot)}); });
}

template <device::Machine M>
SYMMEM_COLD void report_signatures(const M& machine, const Call& call, int peer,
                                   std::uint64_t own_first_word, const Signature theirs) {
  device::detail::Fault fault{Status::mismatch, call.operation, peer, 0, 0, call.signature, theirs};
  fault.mine.words[0] = own_first_word;
  device::detail::report(machine, call.watch, fault);
}

/// One block's part in one collective: the call's epoch, its waits, and its barriers.
///
/// Beyond device::Machine, M provides:
///   Mailbox      how signatures and small payloads arrive: CacheLineMailbox or LLMailbox
///   kPushFlags   whether a sender writes a flag to each receiver, or one that all read
///   kQueued      whether calls run after the host has returned, where it cannot keep two apart
///   kSyncEndsLoads  whether sync() waits for the values of the block's loads
///   kPrivateCaches  whether a block has a cache of its own, which holds its part of the operands
///   kSplitsRows  whether a row can have several parts, with start_cluster() and load_if()
///   kMulticast   whether it has the multicast_* operations and fence_alias()
///   reduce(), sum_wide(), copy(), fan_out(), load(), store(), count()     the inner loops
///   load_nearby()  a relaxed load, which may miss stores made since the kernel began
///   peer_table()  two tables of an address for each rank, which the block's threads share
///   await_predecessor()  for run_unrolled(): the stream's last kernel has ended
///   let_successor_start()  the stream's next kernel may take SMs: all that the block waits for run
///   note_fallback()  tells the host, if it can, that the call took its CommonPlan
///   read_once(), share_out(), scan(), across_row(), with_float()  what the block's threads do
///   together
template <device::Machine M>
class Session {
 public:
  SYMMEM_INLINE Session(const M& on, const Call& planned, const Peers& peer_lanes)
      : machine(on), call(planned), lanes(peer_lanes) {
    // The lane's previous call wrote these, and has ended.
    const device::detail::FaultFlags& flags = *call.watch.fault_flags;
    const std::uint32_t failures =
        machine.load_nearby(&flags.fatal) | machine.load_nearby(&flags.has_unseen_expiry);
    start_ = {(machine.load_nearby(&header()->finished) >> kCallShift) + 1,
              machine.load_nearby(&header()->rejected), failures != 0};
  }

  const M& machine;
  const Call& call;
  const Peers& lanes;
  /// This thread's part of what agreed() says.
  bool heard_agreement = false;
  /// The same for planned_alike().
  bool heard_own_plan = true;

  /// The call's number on the lane, from 1.
  [[nodiscard]] SYMMEM_INLINE std::uint64_t epoch() const { return start_.epoch; }
  /// Whether the group had failed when this thread started. If so it must write nothing.
  [[nodiscard]] SYMMEM_INLINE bool failed_before() const { return start_.has_failed; }

  [[nodiscard]] SYMMEM_INLINE std::uint64_t signature_word(int index) const {
    const std::uint64_t word = call.signature.words[index];
    return index == 0 ? word | std::uint64_t{start_.rejected} << kRejectedShift : word;
  }

  /// See wait_in_call().
  template <class Ready>
  SYMMEM_INLINE bool wait(int peer, Ready ready) const {
    return wait_in_call(machine, call, lanes, start_.epoch, peer, ready);
  }

  /// The same for a packet that is slow to come.
  template <class Form>
  SYMMEM_INLINE bool await_packet(int sender, const Form& form, const Packet* slot) const {
    return await_packet_in_call(device::detail::for_cold_code(machine), call, lanes, start_.epoch,
                                sender, form, slot);
  }

  /// Ends the exchange of signatures: whether all agree, and every thread's own `ok` holds. Nothing
  /// of the caller's may be written before.
  [[nodiscard]] SYMMEM_INLINE bool agreed(bool ok = true) const {
    return machine.sync_all(ok && heard_agreement);
  }

  /// The same, and whether all ranks planned as this one did.
  [[nodiscard]] SYMMEM_INLINE bool planned_alike() const { return agreed(heard_own_plan); }

  /// Where the ranks' operands are mapped, once planned_alike().
  [[nodiscard]] SYMMEM_INLINE Peers inputs() const { return {machine.peer_table(0), 0}; }
  [[nodiscard]] SYMMEM_INLINE Peers outputs() const { return {machine.peer_table(1), 0}; }

  /// Where a rank's operands are mapped.
  struct Places {
    std::byte* input;
    std::byte* output;
  };

  /// As they would be if that rank had placed them as this one. It is loaded before the wait for
  /// its signature, so that ranks which allocate alike wait for no table afterwards.
  template <Exchange kExchange>
  [[nodiscard]] SYMMEM_INLINE Places guess_places(int rank) const {
    // A plain load, which the nearest cache may serve: this rank's slots were filled before the
    // call.
    return find_places<kExchange>(rank, call.signature, [&](const std::uint64_t* entry) {
      return machine
          .template load<1, true>(reinterpret_cast<const std::byte*>(entry), sizeof(*entry))
          .values[0];
    });
  }

  template <Exchange kExchange>
  SYMMEM_INLINE void keep_places(int rank, const Places& places) const {
    if constexpr (kExchange == Exchange::inputs || kExchange == Exchange::operands) {
      machine.peer_table(0)[rank] = places.input;
    }
    if constexpr (kExchange == Exchange::operands) machine.peer_table(1)[rank] = places.output;
  }

  /// Takes a peer's signature in, and corrects the guess; false if it is that of another call.
  template <Exchange kExchange>
  [[nodiscard]] SYMMEM_INLINE bool accept(int peer, const Signature& theirs, Places& guess) {
    const auto difference = [&](int word) { return theirs.words[word] ^ signature_word(word); };
    if ((difference(0) | difference(1) | difference(2) | difference(3) | difference(4)) != 0) {
      if ((difference(0) | difference(1) << (64 - kOwnPlanShift) | difference(4)) != 0)
        return false;
      const bool has_other_plan = difference(1) != 0 || kExchange == Exchange::same_places ||
                                  (kExchange == Exchange::inputs && difference(3) != 0);
      heard_own_plan &= !has_other_plan;
      // Relaxed: every rank wrote the entry before any could name the slot.
      const auto load = [&](const std::uint64_t* entry) { return machine.load_relaxed(entry); };
      if (!has_other_plan) guess = find_places<kExchange>(peer, theirs, load);
    }
    return true;
  }

  SYMMEM_INLINE void report_mismatch(int peer, const Signature& theirs) const {
    report_signatures(device::detail::for_cold_code(machine), call, peer, signature_word(0),
                      theirs);
  }

  /// Two calls that overlap on a lane, as graphs replayed on two streams can, read one epoch.
  /// Counting their starts gives the second away, in owns_lane().
  [[nodiscard]] SYMMEM_INLINE std::uint64_t take_ticket() const {
    if (!M::kQueued || !keeps_counters()) return 0;
    return machine.add_relaxed(&header()->started, share_of_call(machine));
  }

  /// Reports it if the call may not run.
  [[nodiscard]] SYMMEM_INLINE bool owns_lane(std::uint64_t ticket) const {
    // In this form the compiler leaves all use of the ticket, and so the wait for it, until now.
    const bool is_alone = !M::kQueued || !keeps_counters() ||
                          (ticket ^ (start_.epoch - 1) << kCallShift) <= kPhaseMask;
    if (!start_.has_failed & is_alone) [[likely]] {
      return true;
    }
    return settle({start_.has_failed ? Status::stopped : Status::lane_busy, call.rank});
  }

  SYMMEM_INLINE bool settle(device::detail::Outcome outcome) const {
    return device::detail::settle(machine, call.watch, outcome, call.operation);
  }

  /// Meets the same block of every rank. Its accesses so far come before theirs from now on.
  [[nodiscard]] SYMMEM_INLINE bool barrier(Announces what = Announces::writes) {
    arrive(what);
    return await_peers();
  }

  /// The two halves of barrier(), for work that need not wait between them.
  SYMMEM_INLINE void arrive(Announces what) {
    ++phase_;
    machine.sync();
    // The peers' flags, read below, must be no older than the data read above: see withdraw().
    machine.order_loads_before_release();
    post_flag(flag_value(phase_), what);
  }

  [[nodiscard]] SYMMEM_INLINE bool await_peers() const {
    if (have_peers_arrived()) return true;
    withdraw();
    return false;
  }

  /// After a barrier that let in results which peers computed from other peers' buffers: whether
  /// all those buffers were still intact. A rank may have withdrawn after we saw its flag, and
  /// before a straggler read its memory. With two ranks the barrier itself has seen that.
  [[nodiscard]] SYMMEM_INLINE bool nobody_withdrew() const {
    return call.world_size <= 2 || have_peers_arrived();
  }

  /// Ends a call in which this block has done its part for the peers. All threads have read the
  /// epoch: they have met since.
  SYMMEM_INLINE void finish() const {
    if (!keeps_counters()) return;
    if (machine.blocks() == 1) {
      machine.store_relaxed(&header()->finished, start_.epoch << kCallShift);
    } else {
      machine.count(&header()->finished, share_of_call(machine));
    }
  }

 private:
  struct Start {
    std::uint64_t epoch;
    std::uint32_t rejected;
    bool has_failed;
  };

  static constexpr std::uint64_t kPhaseMask = (std::uint64_t{1} << kCallShift) - 1;

  /// The last thread has the least data to look after.
  [[nodiscard]] SYMMEM_INLINE bool keeps_counters() const {
    return machine.thread() == machine.threads() - 1;
  }

  [[nodiscard]] SYMMEM_INLINE LaneHeader* header() const {
    return reinterpret_cast<LaneHeader*>(call.lane);
  }

  template <Exchange kExchange, class Load>
  [[nodiscard]] SYMMEM_INLINE Places find_places(int rank, const Signature& signature,
                                                 Load load) const {
    const auto look_up = [&](Location location) {
      const std::uint64_t segment =
          load(call.segments + ((location >> kSlotShift) * call.world_size + rank));
      return reinterpret_cast<std::byte*>(segment + location % (Location{1} << kSlotShift));
    };
    constexpr bool kHasOutput = kExchange == Exchange::operands;
    if constexpr (!kHasOutput && kExchange != Exchange::inputs) return {};
    return {look_up(signature.words[2] + call.input_shift),
            kHasOutput ? look_up(signature.words[3]) : nullptr};
  }

  [[nodiscard]] SYMMEM_INLINE std::uint64_t* flag(int receiver, int sender) const {
    return flag_in(lanes[M::kPushFlags ? receiver : sender] + call.layout.flags, sender);
  }
  [[nodiscard]] SYMMEM_INLINE std::uint64_t* flag_in(std::byte* flags, int sender) const {
    // A flag that is not pushed lies in its sender's lane, in lines of its own.
    if (!M::kPushFlags)
      return reinterpret_cast<std::uint64_t*>(flags + machine.block() * kLinePair);
    return reinterpret_cast<std::uint64_t*>(flags) + (machine.block() * call.world_size + sender);
  }

  [[nodiscard]] SYMMEM_INLINE std::uint64_t flag_value(std::uint32_t phase) const {
    return start_.epoch << kCallShift | (phase & kPhaseMask);
  }

  /// No peer can reach the next call's barriers without this rank.
  [[nodiscard]] SYMMEM_INLINE bool have_peers_arrived() const {
    return device::detail::await_epoch(
        machine, call.rank, call.world_size, flag_value(phase_), flag_value(phase_ + 1),
        [&](int peer) { return flag(call.rank, peer); },
        [&](int peer, auto ready) { return wait(peer, ready); });
  }

  /// Release: covers the whole block's accesses, which the sync before has gathered. Where a sync
  /// returns only once the block's loads have their values, the end of reads needs no fence.
  SYMMEM_INLINE void post_flag(std::uint64_t value, Announces what) const {
    if constexpr (M::kMulticast) {
      if (call.multicast_lane != nullptr) {
        if (machine.thread() != 0) return;
        std::byte* flags = call.multicast_lane + call.layout.flags;
        machine.multicast_store_release(flag_in(flags, call.rank), value);
        return;
      }
    }
    if constexpr (M::kPushFlags) {
      device::detail::for_each_peer(machine, call.rank, call.world_size, [&](int peer) {
        if (M::kSyncEndsLoads && what == Announces::end_of_reads) {
          machine.store_relaxed(flag(peer, call.rank), value);
        } else {
          machine.store_release(flag(peer, call.rank), value);
        }
      });
    } else {
      if (machine.thread() == 0) machine.store_release(flag(call.rank, call.rank), value);
    }
  }

  /// A rank that gives up returns its buffers to its caller while a straggler may still be reading
  /// them. Taking the flag back, before the caller can write, makes that straggler fail too.
  SYMMEM_INLINE void withdraw() const {
    // Not 0, which is a barrier's flag when the epoch and the phase both wrap.
    post_flag(~flag_value(phase_), Announces::writes);
    machine.fence();
  }

  Start start_ = {};
  std::uint32_t phase_ = 0;
};

}  // namespace symmem::detail
