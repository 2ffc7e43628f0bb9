#pragma once

#include <cstddef>
#include <cstdint>

#include <symmem/device.hpp>

// Communication code as a user writes it, for g++ and nvcc alike.
namespace symmem::testing {

struct RingJob {
  /// Pairs of an inbox and a total, shared out among the blocks.
  device::WindowView<std::int32_t> window;
  int rounds;
  int first_channel;
  /// Receives, for each block, the number of rounds that it completed.
  std::int32_t* completed;
};

/// In each round every rank sends `rank + round` to the next, which adds it to its total.
template <device::Machine M>
SYMMEM_INLINE void pass_around_ring(const M& machine, const RingJob& job) {
  const auto& window = job.window;
  const int next = (window.rank + 1) % window.world_size;
  const int previous = (window.rank + window.world_size - 1) % window.world_size;
  const int channel = job.first_channel + 2 * machine.block();
  const std::size_t share = window.size / 2 / machine.blocks();
  const std::size_t first = share * machine.block() + machine.thread();
  const std::size_t end = share * (machine.block() + 1);

  int round = 0;
  for (; round < job.rounds; ++round) {
    for (std::size_t at = first; at < end; at += machine.threads()) {
      window.peer(next)[2 * at] = window.rank + round;
    }
    if (!device::signal(machine, window, next, channel)) break;
    if (!device::wait(machine, window, previous, channel)) break;
    for (std::size_t at = first; at < end; at += machine.threads()) {
      window.local()[2 * at + 1] += window.local()[2 * at];
    }
    if (!device::barrier(machine, window, channel + 1)) break;
  }
  if (machine.thread() == 0) job.completed[machine.block()] = round;
}

/// One side of a stream of signals in each direction, between ranks 0 and 1.
struct VolleyJob {
  /// In each direction, one block has a channel to itself, and two share another.
  static constexpr int kBlocks = 6;

  device::Signals signals;
  /// By rank, how many signals it has begun to send on its own channel.
  std::uint32_t* begun;
  std::uint32_t alone;
  std::uint32_t shared;
  /// Receives, for each block, how many signals it has sent or taken in step with the peer.
  std::uint32_t* done;
};

template <device::Machine M>
SYMMEM_INLINE void volley(const M& machine, const VolleyJob& job, int block) {
  const device::Signals& signals = job.signals;
  const int peer = 1 - signals.rank;
  const bool sends = block % 2 == 0;
  const bool is_alone = block < 2;
  const int channel = (is_alone ? 0 : 2) + (sends ? signals.rank : peer);
  std::uint32_t done = 0;
  for (; done < (is_alone ? job.alone : job.shared); ++done) {
    if (sends) {
      if (is_alone) machine.store_relaxed(&job.begun[signals.rank], done + 1);
      if (!device::signal(machine, signals, peer, channel)) break;
      continue;
    }
    // A slot holds one signal, so a sender that is further ahead has lost one.
    if (is_alone && machine.load_acquire(&job.begun[peer]) > done + 2) break;
    if (!device::wait(machine, signals, peer, channel)) break;
    // One that is behind has not sent this one.
    if (is_alone && machine.load_relaxed(&job.begun[peer]) <= done) break;
  }
  job.done[block] = done;
}

}  // namespace symmem::testing
