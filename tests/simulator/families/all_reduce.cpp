#include "simulator/writer.hpp"

namespace symmem::sim {

Step Writer::all_reduce() {
  Step step{"all_reduce"};
  const Algorithm chosen = algorithm(
      {Algorithm::packet, Algorithm::one_shot, Algorithm::two_shot, Algorithm::staged}, true);
  const int owners = chosen == Algorithm::one_shot ? 1 : ranks_;
  const std::size_t count = count_for(choose_common(), owners * shape_.most_blocks);
  const std::size_t bytes = count * sizeof(float);
  bool in_place = random_.one_in(2);
  const bool to_all = random_.one_in(2);
  const std::vector<Values> inputs = values_by_rank(count);
  const Values total = sum(inputs);
  for (int rank = 0; rank < ranks_; ++rank) {
    const Algorithm own = own_algorithm(chosen, count);
    if (is_mixed_) in_place = random_.one_in(2);
    const bool writes_peers =
        own == Algorithm::two_shot || (own == Algorithm::multicast && (in_place || to_all));
    const Plan plan = unscaled(detail::plan_all_reduce(
        scaled(owners), {bytes * kScale, true, true, true, writes_peers, in_place}, options_));
    const std::size_t input = buffer(0, rank);
    const std::size_t output = buffer(in_place ? 0 : 1, rank);
    detail::Call& call = launch(step, rank, plan, input, output, bytes,
                                {.overwrites_input = in_place && own == Algorithm::one_shot,
                                 .output = writes_peers ? location(rank, output) : 0})
                             .call;
    call.route = {0, 0, kEveryRank, kEveryRank, true, true, in_place, bytes, 0, 0};
    call.multicast_input = address(kMulticastRank, input);
    call.multicast_output = writes_peers ? address(kMulticastRank, output) : nullptr;
    step.turns[rank].operands = {contents(address(rank, input), inputs[rank])};
    step.turns[rank].results = {contents(address(rank, output), total)};
  }
  return step;
}

}  // namespace symmem::sim
