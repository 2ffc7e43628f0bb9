
#include <algorithm>
#include <bit>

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
  const bool has_two_shots = shape_.marks_sums && random_.one_in(2);
  const bool prefers_switch = shape_.on_gpu && random_.one_in(4);
  std::vector<Values> inputs = values_by_rank(count);
  // The word that means "not yet".
  const bool has_marker = count >= 2 && random_.one_in(4);
  if (has_marker) std::fill_n(inputs[random_.below(ranks_)].begin(), 2, std::bit_cast<float>(~0U));
  const Values total = sum(inputs);
  for (int rank = 0; rank < ranks_; ++rank) {
    const Algorithm own = own_algorithm(chosen, count);
    if (is_mixed_) in_place = random_.one_in(2);
    const bool writes_peers =
        own == Algorithm::two_shot || (own == Algorithm::multicast && (in_place || to_all));
    Plan plan = unscaled(detail::plan_all_reduce(
        scaled(owners),
        {bytes * kScale, true, true, true, writes_peers, in_place, false, false, prefers_switch},
        options_));
    if (has_two_shots) plan = in_two_shots(plan, bytes);
    plan = unrolled(plan, bytes, true);
    const std::size_t input = buffer(0, rank);
    const std::size_t output = buffer(in_place ? 0 : 1, rank);
    detail::Call& call = launch(step, rank, plan, input, output, bytes,
                                {.overwrites_input = in_place && own == Algorithm::one_shot,
                                 .output = writes_peers ? location(rank, output) : 0})
                             .call;
    call.route = detail::Route::among_all(bytes, in_place);
    call.multicast_input = address(kMulticastRank, input);
    call.multicast_output = writes_peers ? address(kMulticastRank, output) : nullptr;
    step.turns[rank].operands = {contents(address(rank, input), inputs[rank])};
    step.turns[rank].results = {contents(address(rank, output), total)};
  }
  return step;
}

}  // namespace symmem::sim
