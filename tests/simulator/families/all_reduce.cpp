#include "simulator/writer.hpp"

namespace symmem::sim {

Step Writer::all_reduce() {
  Step step{"all_reduce"};
  const Algorithm chosen = algorithm(
      {Algorithm::packet, Algorithm::one_shot, Algorithm::two_shot, Algorithm::staged}, true);
  const int owners = chosen == Algorithm::one_shot ? 1 : ranks_;
  const std::size_t count = count_for(chosen, owners * shape_.most_blocks);
  const std::size_t bytes = count * sizeof(float);
  const bool in_place = random_.one_in(2);
  const bool to_all = in_place || random_.one_in(2);
  const Plan plan = unscaled(detail::plan_all_reduce(
      scaled(owners), {bytes * kScale, true, true, true, to_all, in_place}, options_));
  const std::size_t output = buffer(in_place ? 0 : 1);
  const std::vector<Values> inputs = values_by_rank(count);
  const Values total = sum(inputs);
  for (int rank = 0; rank < ranks_; ++rank) {
    detail::Call& call = launch(step, rank, plan, buffer(0), output, bytes).call;
    call.route = {0, 0, kEveryRank, kEveryRank, true, true, in_place, bytes, 0, 0};
    if (chosen == Algorithm::multicast) {
      call.input = address(kMulticastRank, buffer(0));
      if (to_all) call.output = address(kMulticastRank, output);
    }
    step.turns[rank].operands = {contents(address(rank, buffer(0)), inputs[rank])};
    step.turns[rank].results = {contents(address(rank, output), total)};
  }
  return step;
}

}  // namespace symmem::sim
