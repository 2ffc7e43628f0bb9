#include <algorithm>

#include "simulator/writer.hpp"

namespace symmem::sim {

/// A ring, or one message between two ranks while the others run ahead.
Step Writer::messages() {
  Step step{"messages"};
  const int fifos = static_cast<int>(geometry_.layout.fifo_count);
  const std::size_t count = random_.below(random_.pick({8, 140 * fifos}));
  const std::size_t bytes = count * sizeof(float);
  const bool is_ring = random_.one_in(2);
  const int distance = random_.between(is_ring ? 0 : 1, ranks_ - 1);
  const int sender = random_.below(ranks_);
  const std::size_t output = buffer(random_.below(2));
  const std::vector<Values> inputs = values_by_rank(count);
  for (int rank = 0; rank < ranks_; ++rank) {
    const int from = (rank + ranks_ - distance) % ranks_;
    const bool sends = is_ring || rank == sender;
    const bool receives = is_ring || from == sender;
    if (!sends && !receives) continue;
    // The two ends need not have the same grid.
    const Plan plan{Algorithm::staged, &protocols::send_receive, random_.between(1, fifos)};
    detail::Call& call = launch(step, rank, plan, buffer(0), output, bytes).call;
    call.signature = detail::pack({.count = count});
    call.set(detail::Messages{sends ? (rank + distance) % ranks_ : -1, receives ? from : -1, bytes,
                              call.signature});
    if (sends) step.turns[rank].operands = {contents(address(rank, buffer(0)), inputs[rank])};
    if (receives) step.turns[rank].results = {contents(call.output, inputs[from])};
  }
  return step;
}

}  // namespace symmem::sim
