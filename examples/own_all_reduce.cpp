// An all-reduce written with the device header. g++ builds this file for the CPU, and nvcc for
// GPUs.
//   symmem run -n 4 -- example_own_all_reduce
//   symmem run -n 4 -- example_own_all_reduce_cuda

#include <cstddef>
#include <cstdio>
#include <exception>
#include <vector>

#include "launch.hpp"

/// In place. Each element has one owner, which sums it and writes the sum to every rank.
struct AllReduce {
  symmem::device::WindowView<float> window;

  SYMMEM_INLINE void operator()(const symmem::device::ThisBlock& block) const {
    // A block meets the same block of the other ranks, on a channel of its own. A barrier that
    // gives up has told the host why, so the kernel only has to leave.
    if (!symmem::device::barrier(block, window, block.block())) return;

    const auto owners = static_cast<std::size_t>(window.world_size) * block.blocks();
    const auto owner = static_cast<std::size_t>(window.rank) * block.blocks() + block.block();
    const std::size_t end = window.size * (owner + 1) / owners;
    for (std::size_t i = window.size * owner / owners + block.thread(); i < end;
         i += block.threads()) {
      float sum = window.peer(0)[i];
      for (int rank = 1; rank < window.world_size; ++rank) sum += window.peer(rank)[i];
      for (int rank = 0; rank < window.world_size; ++rank) window.peer(rank)[i] = sum;
    }

    // No rank's kernel ends before all of its elements have arrived.
    static_cast<void>(symmem::device::barrier(block, window, block.block()));
  }
};

int main() try {
  const auto group = symmem::Group::from_environment({.device = this_device()});
  std::vector<float> values(10'007);
  std::vector<float> expected(values.size());
  for (std::size_t i = 0; i < values.size(); ++i) {
    const auto value_on = [&](int rank) { return 1 / static_cast<float>(i + rank + 1); };
    values[i] = value_on(group.rank());
    for (int rank = 0; rank < group.size(); ++rank) expected[i] += value_on(rank);
  }

  const auto window = group.rendezvous(group.allocate<float>(values.size()));
  symmem::copy(group, values, window.local());
  launch(4, AllReduce{window.view()});
  symmem::copy(group, window.local(), values);
  group.synchronize();  // Throws if a barrier gave up.

  std::printf("rank %d: %s\n", group.rank(), values == expected ? "right" : "wrong");
  return values == expected ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
