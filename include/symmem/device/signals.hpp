#pragma once

#include <cstdint>

#include <symmem/device/config.hpp>
#include <symmem/device/machine.hpp>
#include <symmem/device/wait.hpp>
#include <symmem/device/window_view.hpp>

// Signals on a window's pads. A slot is a one-place mailbox: the sender turns 0 into 1, and the
// receiver turns it back. Every thread of a block makes the call, and all get the same answer:
// false if it gave up, in which case the code should return, and Group::check() says why.
// Blocks that signal at the same time use different channels.
namespace symmem::device {
namespace detail {

SYMMEM_INLINE std::uint32_t* slot(const Signals& signals, int receiver, int sender, int channel) {
  return signals.pads[receiver] + (channel * signals.world_size + sender);
}

SYMMEM_INLINE Outcome admit(const Signals& signals, int peer, int channel, bool may_go_on) {
  if (peer < 0 || peer >= signals.world_size || channel < 0 || channel >= signals.channels) {
    return {Status::out_of_range, peer};
  }
  return {may_go_on ? Status::ok : Status::stopped, peer};
}

template <Machine M>
SYMMEM_INLINE Outcome put(const M& machine, const Signals& signals, int peer, int channel) {
  std::uint32_t* flag = slot(signals, peer, signals.rank, channel);
  // Release: the block's writes, gathered by the sync before, are visible with the flag.
  return wait_for(
      machine, signals.watch, peer, [&] { return machine.replace_release(flag, 0, 1); },
      [](int) { return false; });
}

template <Machine M, class Needed>
SYMMEM_INLINE Outcome take(const M& machine, const Signals& signals, int peer, int channel,
                           Needed needed) {
  std::uint32_t* flag = slot(signals, signals.rank, peer, channel);
  // Polling with loads leaves the line shared. Acquire: pairs with the release in put().
  return wait_for(
      machine, signals.watch, peer,
      [&] { return machine.load_relaxed(flag) == 1 && machine.replace_acquire(flag, 1, 0); },
      needed);
}

}  // namespace detail

/// Raises this rank's flag on `peer`, after all of the block's earlier writes.
template <Machine M>
[[nodiscard]] SYMMEM_INLINE bool signal(const M& machine, const Signals& signals, int peer,
                                        int channel = 0) {
  machine.sync();
  bool ok = true;
  if (machine.thread() == 0) {
    detail::Outcome outcome =
        detail::admit(signals, peer, channel, detail::may_publish(machine, signals.watch));
    if (outcome.ok()) outcome = detail::put(machine, signals, peer, channel);
    ok = detail::settle(machine, signals.watch, outcome, detail::Operation::signal, channel);
  }
  return machine.sync_all(ok);
}

/// Takes one signal from `peer`; what it wrote before is then visible to the whole block.
template <Machine M>
[[nodiscard]] SYMMEM_INLINE bool wait(const M& machine, const Signals& signals, int peer,
                                      int channel = 0) {
  bool ok = true;
  if (machine.thread() == 0) {
    detail::Outcome outcome =
        detail::admit(signals, peer, channel, !has_failed(machine, signals.watch));
    if (outcome.ok()) {
      outcome = detail::take(machine, signals, peer, channel, [](int) { return false; });
    }
    ok = detail::settle(machine, signals.watch, outcome, detail::Operation::wait, channel);
  }
  return machine.sync_all(ok);
}

/// Meets the block of every other rank that uses this channel.
template <Machine M>
[[nodiscard]] SYMMEM_INLINE bool barrier(const M& machine, const Signals& signals,
                                         int channel = 0) {
  machine.sync();
  const int first = machine.thread();
  const int stride = machine.threads();
  detail::Outcome outcome{detail::Status::ok, signals.rank};
  if (first < signals.world_size) {
    outcome = detail::admit(signals, first, channel, detail::may_publish(machine, signals.watch));
  }
  for (int peer = first; peer < signals.world_size && outcome.ok(); peer += stride) {
    if (peer != signals.rank) outcome = detail::put(machine, signals, peer, channel);
  }
  for (int peer = first; peer < signals.world_size && outcome.ok(); peer += stride) {
    if (peer == signals.rank) continue;
    // A rank further on in this thread's list that went without signalling ends the wait too.
    outcome = detail::take(machine, signals, peer, channel, [&](int rank) {
      return rank > peer && (rank - peer) % stride == 0 &&
             machine.load_relaxed(detail::slot(signals, signals.rank, rank, channel)) == 0;
    });
  }
  return machine.sync_all(
      detail::settle(machine, signals.watch, outcome, detail::Operation::window_barrier, channel));
}

}  // namespace symmem::device
