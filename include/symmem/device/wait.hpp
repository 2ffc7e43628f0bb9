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

#ifdef __CUDA_ARCH__

inline constexpr std::uint64_t kLookEveryNs = 1 << 20;

/// An object whose address goes out of line would leave the registers, so a new one stands in.
template <Machine M>
SYMMEM_INLINE ThisBlock for_cold_code(const M&) {
  return {};
}

/// Health lies across the bus, where the reads of many warps would queue for milliseconds. So in
/// each period one thread copies it to the device, and all read the copy.
template <Machine M>
SYMMEM_INLINE const Health& look_at_health(const M& machine, const Watch& watch,
                                           std::uint64_t now_ns) {
  FaultFlags& flags = *watch.fault_flags;
  const auto period = static_cast<std::uint32_t>(now_ns / kLookEveryNs);
  const std::uint32_t renewed = machine.load_relaxed(&flags.renewed);
  const bool leads_warp = machine.thread() % 32 == __ffs(__activemask()) - 1;
  if (renewed != period && leads_warp && atomicCAS(&flags.renewed, renewed, period) == renewed) {
    // Acquire and release: they pass on what a rank wrote before it went.
    const auto pass_on = [&](const std::uint32_t& from, std::uint32_t& to) {
      const std::uint32_t news = machine.load_acquire(&from);
      if (news != 0) machine.store_release(&to, news);
    };
    pass_on(watch.health->stopped, flags.health.stopped);
    SYMMEM_NO_UNROLL
    for (int first = 0; first < kMaxRanks; first += 32) {
      pass_on(watch.health->gone[first / 32], flags.health.gone[first / 32]);
    }
    machine.store_relaxed(&flags.health.heartbeat, machine.load_relaxed(&watch.health->heartbeat));
  }
  return flags.health;
}

#else

inline constexpr std::uint64_t kLookEveryNs = 100'000;

template <Machine M>
SYMMEM_INLINE const M& for_cold_code(const M& machine) {
  return machine;  // NOLINT(bugprone-return-const-ref-from-parameter): it is passed straight on.
}

template <Machine M>
SYMMEM_INLINE const Health& look_at_health(const M&, const Watch& watch, std::uint64_t /*now_ns*/) {
  return *watch.health;
}

#endif

/// A wait that has spun in vain.
struct LongWait {
  static constexpr int kGoneWords = sizeof(Health::gone) / sizeof(std::uint32_t);

  std::uint64_t start;
  std::uint64_t waited;
  std::uint64_t next_look;
  /// How far the wait's time may get before the process has to be seen running again.
  std::uint64_t most_waited;
  std::uint32_t heartbeat;
  /// Of the last look.
  std::uint32_t gone[kGoneWords];
  Outcome verdict;
};

/// Brings the wait's time up to date. True if it has also looked at the group's health; the verdict
/// then says whether the group has failed or the deadline has passed. The deadline stands still
/// while the rank's process is stopped.
template <Machine M>
SYMMEM_COLD bool take_stock(const M& machine, const Watch watch, LongWait& wait) {
  const std::uint64_t now = machine.now_ns();
  // A GPU's clock can be set back.
  if (wait.start == 0 || now < wait.start) wait.start = now;
  wait.waited = now - wait.start;
  if (wait.waited < wait.next_look) return false;

  const Health& health = look_at_health(machine, watch, now);
  if (wait.waited > wait.most_waited) {
    wait.waited = wait.most_waited;
    wait.start = now - wait.waited;
  }
  // A thread stops with its process, but a kernel goes on. Without a heartbeat there is no telling.
  bool has_host_run = !watch.is_queued;
  if (!has_host_run && wait.waited == wait.most_waited) {
    const std::uint32_t before = wait.heartbeat;
    wait.heartbeat = machine.load_relaxed(&health.heartbeat);
    has_host_run = wait.heartbeat == 0 || wait.heartbeat != before;
  }
  if (has_host_run) wait.most_waited = wait.waited + M::kLongestGapNs;
  wait.next_look = wait.waited + kLookEveryNs;
  SYMMEM_NO_UNROLL
  for (int word = 0; word < LongWait::kGoneWords; ++word) {
    // Acquire: whatever a rank wrote before it went is visible to the checks that follow.
    wait.gone[word] = machine.load_acquire(&health.gone[word]);
  }
  if (has_failed(machine, watch) || machine.load_relaxed(&health.stopped) != 0) {
    wait.verdict.status = Status::stopped;
  } else if (wait.waited >= watch.timeout_ns) {
    wait.verdict.status = Status::timeout;
  }
  return true;
}

/// The lowest rank that is gone and for which `needed(rank)` holds, or kNobody.
template <class Needed>
SYMMEM_INLINE int find_gone(const LongWait& wait, Needed needed) {
  SYMMEM_NO_UNROLL
  for (int word = 0; word < LongWait::kGoneWords; ++word) {
    std::uint32_t bits = wait.gone[word];
    SYMMEM_NO_UNROLL
    for (int rank = 32 * word; bits != 0; ++rank, bits >>= 1) {
      if ((bits & 1) != 0 && needed(rank)) return rank;
    }
  }
  return kNobody;
}

/// The waiting loop of every protocol and kernel. It polls `ready()`, which depends on `peer`,
/// until the deadline, the group's failure, or the loss of that peer or of another rank for which
/// `needed(rank)` holds.
template <Machine M, class Ready, class Needed>
SYMMEM_INLINE Outcome wait_for(const M& machine, const Watch& watch, int peer, Ready ready,
                               Needed needed) {
  SYMMEM_NO_UNROLL
  for (std::uint32_t spins = watch.spins; spins != 0; --spins) {
    if (ready()) return {Status::ok, peer};
    machine.pause();
  }
  LongWait wait{0, 0, kLookEveryNs, M::kLongestGapNs, 0, {}, {Status::ok, peer}};
  while (!ready()) {
    // Only after one more poll: the peer may have done its part just before it went.
    if (!wait.verdict.ok()) return wait.verdict;
    if (take_stock(for_cold_code(machine), watch, wait) && wait.verdict.status != Status::stopped) {
      const int gone = find_gone(wait, [&](int rank) { return rank == peer || needed(rank); });
      if (gone != kNobody) wait.verdict = {Status::peer_gone, gone};
    }
    if (wait.verdict.ok()) machine.rest(wait.waited);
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

template <Machine M>
SYMMEM_COLD void give_up(const M& machine, const Watch watch, Outcome outcome, Operation operation,
                         int channel) {
  report(machine, watch,
         {outcome.status, operation, outcome.peer, channel, watch.timeout_ns, {}, {}});
}

/// Reports an outcome other than ok; returns whether it was ok.
template <Machine M>
SYMMEM_INLINE bool settle(const M& machine, const Watch& watch, Outcome outcome,
                          Operation operation, int channel = 0) {
  if (outcome.ok()) [[likely]] {
    return true;
  }
  give_up(for_cold_code(machine), watch, outcome, operation, channel);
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
