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

}  // namespace symmem::testing
