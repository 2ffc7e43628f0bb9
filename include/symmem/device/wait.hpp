#pragma once

#include <cstdint>

#include <symmem/device/config.hpp>
#include <symmem/device/machine.hpp>
#include <symmem/device/watch.hpp>

namespace symmem::device {

/// Whether a wait of this rank has failed the group. One local load.
template <Machine M>
SYMMEM_INLINE bool has_failed(const M& machine, const Watch& watch) {
  return machine.load_relaxed(&watch.fault_flags->fatal) != 0;
}

namespace detail {

inline constexpr int kNobody = -1;

/// How a wait ended, and because of which rank.
struct Outcome {
  Status status;
  int peer;

  [[nodiscard]] SYMMEM_INLINE bool ok() const { return status == Status::ok; }
};

/// Work that follows a failure, or a wait that expired unseen, has no valid data to give its peers.
template <Machine M>
SYMMEM_INLINE bool may_publish(const M& machine, const Watch& watch) {
  return (machine.load_relaxed(&watch.fault_flags->fatal) |
          machine.load_relaxed(&watch.fault_flags->has_unseen_expiry)) == 0;
}

/// The lowest rank that is gone and for which `needed(rank)` holds, or kNobody.
template <Machine M, class Needed>
SYMMEM_INLINE int find_gone(const M& machine, const Watch& watch, Needed needed) {
  for (int first = 0; first < kMaxRanks; first += 32) {
    // Acquire: whatever the rank wrote before it went is visible to the checks that follow.
    std::uint32_t bits = machine.load_acquire(&watch.health->gone[first / 32]);
    for (int rank = first; bits != 0; ++rank, bits >>= 1) {
      if ((bits & 1) != 0 && needed(rank)) return rank;
    }
  }
  return kNobody;
}

/// Whether the process has run since `heartbeat` was read, or there is no telling. Updates it.
template <Machine M>
SYMMEM_INLINE bool has_host_run(const M& machine, const Watch& watch, std::uint32_t& heartbeat) {
  const std::uint32_t before = heartbeat;
  heartbeat = machine.load_relaxed(&watch.health->heartbeat);
  return heartbeat == 0 || heartbeat != before;
}

/// The waiting loop of every protocol and kernel. It polls `ready()`, which depends on `peer`,
/// until the deadline, the group's failure, or the loss of that peer or of another rank for which
/// `needed(rank)` holds. The deadline stands still while the rank's process is stopped.
template <Machine M, class Ready, class Needed>
SYMMEM_INLINE Outcome wait_for(const M& machine, const Watch& watch, int peer, Ready ready,
                               Needed needed) {
  // A GPU reads Health over the bus, which takes microseconds.
  constexpr std::uint64_t kLookEveryNs = 100'000;
  std::uint32_t spins = watch.spins;
  std::uint64_t start = 0;
  std::uint64_t next_look = kLookEveryNs;
  // How far the wait's time may get before the process has to be seen running again.
  std::uint64_t most_waited = M::kLongestGapNs;
  std::uint32_t heartbeat = 0;
  Outcome verdict{Status::ok, peer};
  while (!ready()) {
    // Only after one more poll: the peer may have done its part just before it went.
    if (!verdict.ok()) return verdict;
    if (spins > 0) {
      --spins;
      machine.pause();
      continue;
    }
    const std::uint64_t now = machine.now_ns();
    // A GPU's clock can be set back.
    if (start == 0 || now < start) start = now;
    std::uint64_t waited = now - start;
    if (waited >= next_look) {
      if (waited > most_waited) {
        waited = most_waited;
        start = now - waited;
      }
      // A thread stops with its process, but a kernel goes on.
      if (!watch.is_queued || (waited == most_waited && has_host_run(machine, watch, heartbeat))) {
        most_waited = waited + M::kLongestGapNs;
      }
      next_look = waited + kLookEveryNs;
      const int gone =
          find_gone(machine, watch, [&](int rank) { return rank == peer || needed(rank); });
      if (has_failed(machine, watch) || machine.load_relaxed(&watch.health->stopped) != 0) {
        verdict.status = Status::stopped;
      } else if (gone != kNobody) {
        verdict = {Status::peer_gone, gone};
      } else if (waited >= watch.timeout_ns) {
        verdict.status = Status::timeout;
      }
    }
    if (verdict.ok()) machine.rest(waited);
  }
  return {Status::ok, peer};
}

/// Tells the host why this rank gave up. The first report wins. All but an expired signal or wait
/// fail the group.
template <Machine M>
SYMMEM_INLINE void report(const M& machine, const Watch& watch, const Fault& fault) {
  const bool expired_signal =
      fault.status == Status::timeout &&
      (fault.operation == Operation::wait || fault.operation == Operation::signal ||
       fault.operation == Operation::wait_until);
  FaultSlot& slot = expired_signal ? watch.health->expired_signal : watch.health->fatal;
  std::uint32_t* claim =
      expired_signal ? &watch.fault_flags->expired_signal : &watch.fault_flags->fatal;
  if (expired_signal && watch.is_queued)
    machine.store_relaxed(&watch.fault_flags->has_unseen_expiry, 1);
  if (!machine.replace_acquire(claim, 0, 1)) return;
  // The host clears `written` once it has raised an expiry; until then later ones add nothing.
  if (machine.load_acquire(&slot.written) == 0) {
    slot.fault = fault;
    machine.store_release(&slot.written, 1);  // Release: the host reads the fault after the flag.
  }
  if (expired_signal) machine.store_release(claim, 0);
}

/// Reports an outcome other than ok; returns whether it was ok.
template <Machine M>
SYMMEM_INLINE bool settle(const M& machine, const Watch& watch, Outcome outcome,
                          Operation operation, int channel = 0) {
  if (outcome.ok()) return true;
  report(machine, watch,
         {outcome.status, operation, outcome.peer, channel, watch.timeout_ns, {}, {}});
  return false;
}

}  // namespace detail

/// Waits, in the calling thread alone, until `ready()` holds, which `peer` must bring about. False
/// if the deadline passed, the peer went or the group failed; Group::check() then says which.
template <Machine M, class Ready>
[[nodiscard]] SYMMEM_INLINE bool wait_until(const M& machine, const Watch& watch, int peer,
                                            Ready ready) {
  const detail::Outcome outcome =
      detail::wait_for(machine, watch, peer, ready, [](int) { return false; });
  return detail::settle(machine, watch, outcome, detail::Operation::wait_until);
}

}  // namespace symmem::device
