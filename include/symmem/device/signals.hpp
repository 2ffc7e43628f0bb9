#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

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

/// Compare-and-swap with a load and a store. Only the sender turns a slot to 1 and only the
/// receiver back, so the peer leaves `from` alone, and a local lock keeps this rank's other threads
/// away.
template <Machine M>
SYMMEM_INLINE bool replace_under_lock(const M& machine, const Signals& signals, int peer,
                                      int channel, std::uint32_t* flag, std::uint32_t from) {
  const auto number = static_cast<unsigned>(channel * signals.world_size + peer);
  std::uint32_t* lock = signals.plain_links.locks + number % PlainLinks::kLocks;
  if (machine.load_relaxed(flag) != from) return false;
  // The holder waits for nobody. To give up here would lose the signal of a peer that has left.
  // Acquire and release of the lock: its next holder sees what this one has stored in the slot.
  while (!machine.replace_acquire(lock, 0, 1)) machine.pause();
  // Those of the flag: as in put() and take().
  const bool is_unchanged = machine.load_acquire(flag) == from;
  if (is_unchanged) machine.store_release(flag, 1 - from);
  machine.store_release(lock, 0);
  return is_unchanged;
}

template <Machine M>
SYMMEM_INLINE Outcome put(const M& machine, const Signals& signals, int peer, int channel) {
  std::uint32_t* flag = slot(signals, peer, signals.rank, channel);
  const bool is_native = signals.has_native_atomics(peer);
  const auto try_to_put = [&] {
    // Release: the block's writes, gathered by the sync before, are visible with the flag.
    return is_native ? machine.replace_release(flag, 0, 1)
                     : replace_under_lock(machine, signals, peer, channel, flag, 0);
  };
  return wait_for(machine, signals.watch, peer, try_to_put, [](int) { return false; });
}

template <Machine M, class Needed>
SYMMEM_INLINE Outcome take(const M& machine, const Signals& signals, int peer, int channel,
                           Needed needed) {
  std::uint32_t* flag = slot(signals, signals.rank, peer, channel);
  const bool is_native = signals.has_native_atomics(peer);
  const auto try_to_take = [&] {
    // Polling with loads leaves the line shared. Acquire: pairs with the release in put().
    return is_native ? machine.load_relaxed(flag) == 1 && machine.replace_acquire(flag, 1, 0)
                     : replace_under_lock(machine, signals, peer, channel, flag, 1);
  };
  return wait_for(machine, signals.watch, peer, try_to_take, needed);
}

template <Machine M, class Word>
SYMMEM_INLINE bool add_to_word(const M& machine, const Signals& signals, int peer, Word* word,
                               Word value) {
  if (!signals.has_native_atomics(peer)) {
    return settle(machine, signals.watch, {Status::not_atomic, peer}, Operation::update);
  }
  // Release: pairs with the acquire that polls the word.
  machine.add_release(word, value);
  return true;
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

/// Adds to element `index` on `peer`, atomically, after the calling thread's earlier writes. One
/// thread calls it. Without has_native_atomics(peer) it adds nothing, and fails the group.
template <Machine M, class Word>
[[nodiscard]] SYMMEM_INLINE bool remote_add(const M& machine, const WindowView<Word>& window,
                                            int peer, std::size_t index,
                                            std::type_identity_t<Word> value) {
  detail::Outcome outcome =
      detail::admit(window, peer, 0, detail::may_publish(machine, window.watch));
  if (index >= window.size) outcome.status = detail::Status::out_of_range;
  return detail::settle(machine, window.watch, outcome, detail::Operation::update) &&
         detail::add_to_word(machine, window, peer, window.peer(peer) + index, value);
}

}  // namespace symmem::device
