#include "simulator/writer.hpp"

namespace symmem::sim {

Step Writer::one_sided() {
  Step step{"window"};
  const Kernel kernel =
      random_.pick({Kernel::signal, Kernel::window_barrier, Kernel::epoch_barrier, Kernel::set_word,
                    shape_.has_native_atomics ? Kernel::add_to_word : Kernel::share_slot});
  const int blocks = random_.between(1, shape_.most_blocks);
  const std::size_t count = random_.between(1, 6);
  const std::vector<Values> inputs = values_by_rank(blocks * count);
  const std::size_t data = fresh_window(blocks * count * sizeof(float));
  const std::size_t words = fresh_window(blocks * sizeof(std::uint64_t));
  for (int rank = 0; rank < ranks_; ++rank) {
    Launch& run = launch(step, rank, {{}, {}, blocks}, buffer(0), buffer(1), count * sizeof(float));
    run.kernel = kernel;
    run.inputs = on_all_ranks(data);
    run.outputs = on_all_ranks(words);
    if (kernel == Kernel::share_slot) continue;
    step.turns[rank].operands = {contents(address(rank, buffer(0)), inputs[rank])};
    step.turns[rank].results = {contents(run.call.output, inputs[(rank + ranks_ - 1) % ranks_])};
  }
  return step;
}

/// On the CPU, the two blocks are two of the caller's threads.
Step Writer::expiry() {
  Step step{.name = "expiry", .must_fail = true};
  const int blocks = shape_.on_gpu ? shape_.most_blocks : 2;
  for (int rank = 0; rank < ranks_; ++rank)
    launch(step, rank, {{}, {}, blocks}).kernel = Kernel::expire;
  return step;
}

}  // namespace symmem::sim
