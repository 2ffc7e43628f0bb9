#pragma once

#include <cstddef>
#include <cstdint>

#include <symmem/device/config.hpp>
#include <symmem/device/machine.hpp>
#include <symmem/device/wait.hpp>
#include <symmem/device/window_view.hpp>

// An epoch numbers a kernel's calls, or its barriers. Flags that hold epochs take one plain store,
// and are never reset. Every thread of a block makes these calls, and all get the same answer.
namespace symmem::device {
namespace detail {

/// Shares the other ranks out among the block's threads.
template <Machine M, class Visit>
SYMMEM_INLINE void for_each_peer(const M& machine, int rank, int world_size, Visit visit) {
  SYMMEM_NO_UNROLL
  for (int peer = machine.thread(); peer < world_size; peer += machine.threads()) {
    if (peer != rank) visit(peer);
  }
}

/// The second half of a barrier. A peer is at most one barrier ahead, so its `flag(peer)` comes to
/// hold `epoch` or `next`. Testing for just these keeps a flag of any age from passing, across any
/// wrap.
template <Machine M, class Flag, class Wait>
SYMMEM_INLINE bool await_epoch(const M& machine, int rank, int world_size, std::uint64_t epoch,
                               std::uint64_t next, Flag flag, Wait wait) {
  bool ok = true;
  for_each_peer(machine, rank, world_size, [&](int peer) {
    ok = ok && wait(peer, [&] {
           // Acquire: pairs with the release that posted the flag.
           const std::uint64_t seen = machine.load_acquire(flag(peer));
           return seen == epoch || seen == next;
         });
  });
  return machine.sync_all(ok);
}

}  // namespace detail

/// Adds one to this block's counter, `counters[block]`, and returns it. The counters start as zeros
/// in the device's memory, so that a replayed graph gets new epochs.
template <Machine M>
SYMMEM_INLINE std::uint64_t next_epoch(const M& machine, std::uint64_t* counters) {
  const std::uint64_t epoch = counters[machine.block()] + 1;
  machine.sync();  // All have read it.
  if (machine.thread() == 0) counters[machine.block()] = epoch;
  machine.sync();  // For the next call's read.
  return epoch;
}

/// Meets the same block of every other rank: its accesses so far come before theirs from now on.
/// `flags` has a word for each block and rank, zero at first, and a block's epochs count up from 1.
/// Unlike barrier() on signals, it needs no atomic operation across a link. False if it gave up.
template <Machine M>
[[nodiscard]] SYMMEM_INLINE bool epoch_barrier(const M& machine,
                                               const WindowView<std::uint64_t>& flags,
                                               std::uint64_t epoch) {
  const std::size_t first = static_cast<std::size_t>(machine.block()) * flags.world_size;
  const auto give_up = [&](detail::Status status) {
    return detail::settle(machine, flags.watch, {status, flags.rank},
                          detail::Operation::window_barrier, machine.block());
  };
  if (first + flags.world_size > flags.size) return give_up(detail::Status::out_of_range);
  if (!machine.sync_all(machine.thread() != 0 || detail::may_publish(machine, flags.watch))) {
    return give_up(detail::Status::stopped);
  }
  detail::for_each_peer(machine, flags.rank, flags.world_size, [&](int peer) {
    // Release: covers the whole block's accesses, which the sync before has gathered.
    machine.store_release(flags.peer(peer) + first + flags.rank, epoch);
  });
  return detail::await_epoch(
      machine, flags.rank, flags.world_size, epoch, epoch + 1,
      [&](int peer) { return flags.local() + first + peer; },
      [&](int peer, auto ready) {
        const detail::Outcome outcome =
            detail::wait_for(machine, flags.watch, peer, ready, [](int) { return false; });
        return detail::settle(machine, flags.watch, outcome, detail::Operation::window_barrier,
                              machine.block());
      });
}

}  // namespace symmem::device
