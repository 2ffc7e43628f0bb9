// The steps in which every rank gives the same amount.

#include <algorithm>
#include <cmath>

#include "simulator/writer.hpp"

namespace symmem::sim {

using detail::kEveryRank;
using detail::kLinePair;
using detail::Plan;
using detail::Protocol;

namespace {

constexpr int kLineFloats = kLinePair / sizeof(float);

/// How many elements to give: few enough for the mailbox, whole vectors for the switch, and
/// otherwise often enough to fill `lines` more than twice.
std::size_t count_for(Random& random, Algorithm algorithm, int lines) {
  if (algorithm == Algorithm::packet) return random.below(random.pick({5, 17}));
  const int count =
      random.below(random.pick({8, kLineFloats * lines, kLineFloats * lines * 5 / 2}));
  return algorithm == Algorithm::multicast ? count / 4 * 4 : count;
}

struct RouteForm {
  const char* name;
  bool reduces;
  bool cuts_input;
  bool cuts_output;
  bool has_one_sender;
  bool has_one_receiver;
};

}  // namespace

Step Writer::all_reduce() {
  Step step{"all_reduce"};
  const Algorithm chosen = algorithm(
      {Algorithm::packet, Algorithm::one_shot, Algorithm::two_shot, Algorithm::staged}, true);
  const int owners = chosen == Algorithm::one_shot ? 1 : ranks_;
  const std::size_t count = count_for(random_, chosen, owners * shape_.most_blocks);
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

Step Writer::routed() {
  const RouteForm form =
      random_.pick<RouteForm>({{"reduce", true, false, false, false, true},
                               {"reduce_scatter", true, true, false, false, false},
                               {"all_gather", false, false, true, false, false},
                               {"gather", false, false, true, false, true},
                               {"scatter", false, true, false, true, false},
                               {"broadcast", false, false, false, true, false},
                               {"all_to_all", false, true, true, false, false}});
  Step step{form.name};
  const bool gathers_to_all = form.cuts_output && !form.cuts_input && !form.has_one_receiver;
  const Algorithm chosen = algorithm({Algorithm::packet, Algorithm::one_shot, Algorithm::staged},
                                     form.reduces || gathers_to_all);
  const std::size_t count = count_for(random_, chosen, shape_.most_blocks);
  const std::size_t bytes = count * sizeof(float);
  const bool cuts_both = form.cuts_input && form.cuts_output;
  const bool in_place = random_.one_in(2) && !(cuts_both && chosen == Algorithm::one_shot);
  const int slots = form.cuts_input ? ranks_ : 1;
  const Plan plan = unscaled(detail::plan_route(
      scaled(2 * slots),
      {bytes * kScale, true, true, form.reduces, gathers_to_all, in_place && cuts_both},
      {form.reduces, !form.cuts_input, true, false}, options_));

  const int root = random_.below(ranks_);
  const std::size_t input_step = form.cuts_input ? bytes : 0;
  const std::size_t output_step = form.cuts_output ? bytes : 0;
  const auto sends = [&](int rank) { return !form.has_one_sender || rank == root; };
  // In place, a rank's own block is the same on both sides.
  const auto input_of = [&](int rank) {
    return buffer(0) + (in_place && !cuts_both ? rank * output_step : 0);
  };
  const std::vector<Values> inputs = values_by_rank(slots * count);
  const Values total = form.reduces ? sum(inputs) : Values{};
  for (int rank = 0; rank < ranks_; ++rank) {
    const std::size_t output =
        in_place ? buffer(0) + (cuts_both ? 0 : rank * input_step) : buffer(1);
    const bool receives = !form.has_one_receiver || rank == root;
    Launch& run = launch(step, rank, plan, input_of(rank), output, bytes);
    run.call.route = {input_step,
                      output_step,
                      form.has_one_sender ? root : kEveryRank,
                      form.has_one_receiver ? root : kEveryRank,
                      receives,
                      !form.cuts_input,
                      false,
                      bytes,
                      bytes,
                      bytes};
    for (int peer = 0; peer < ranks_; ++peer) {
      run.inputs[peer] = address(peer, input_of(peer) + rank * input_step);
      run.outputs[peer] = address(rank, input_of(rank) + peer * input_step);
    }
    if (chosen == Algorithm::multicast && form.reduces) {
      run.call.input = on_rank(kMulticastRank, run.inputs[rank]);
    } else if (chosen == Algorithm::multicast) {
      run.call.output = address(kMulticastRank, output + rank * output_step);
    }

    Turn& turn = step.turns[rank];
    if (sends(rank)) turn.operands = {contents(address(rank, input_of(rank)), inputs[rank])};
    Values result;
    const auto append_block = [&](const Values& from) {
      const float* block = from.data() + (form.cuts_input ? rank * count : 0);
      result.insert(result.end(), block, block + count);
    };
    if (form.reduces) append_block(total);
    for (int sender = 0; sender < ranks_ && !form.reduces; ++sender) {
      if (sends(sender)) append_block(inputs[sender]);
    }
    if (receives) turn.results = {contents(address(rank, output), result)};
  }
  return step;
}

Step Writer::gather_late() {
  Step step{"gather_late"};
  const std::size_t count = random_.pick({1, 3}) * kLineFloats + 1;
  const std::vector<Values> inputs = values_by_rank(count);
  Values all;
  for (const Values& own : inputs) all.insert(all.end(), own.begin(), own.end());
  for (int rank = 0; rank < ranks_; ++rank) {
    const Plan plan{Algorithm::staged, Protocol::move_staged, 1, kLinePair};
    launch(step, rank, plan, buffer(0), buffer(1), count * sizeof(float)).kernel =
        Kernel::gather_late;
    step.turns[rank].operands = {contents(address(rank, buffer(0)), inputs[rank])};
    step.turns[rank].results = {contents(address(rank, buffer(1)), all)};
  }
  return step;
}

Step Writer::norm() {
  Step step{"norm"};
  const Algorithm chosen = algorithm(
      {Algorithm::packet, Algorithm::one_shot, Algorithm::two_shot, Algorithm::staged}, false);
  const bool is_small = chosen == Algorithm::packet;
  const std::size_t rows = random_.below(is_small ? 4 : 6);
  const std::size_t columns =
      random_.one_in(2) ? 8 * random_.between(1, 3) : random_.between(1, is_small ? 24 : 48);
  const bool in_place = random_.one_in(2);
  const bool has_residual = random_.one_in(2);
  const Plan plan = detail::plan_norm(geometry_, {0, true}, rows, columns, options_);
  const std::size_t workers =
      plan.parts * (plan.parts > 1 ? std::max(shape_.threads - 1, 1) : shape_.threads);

  const std::vector<Values> inputs = values_by_rank(rows * columns);
  const Values weight = values(columns);
  const Values residual = has_residual ? values(rows * columns) : Values(rows * columns);
  const Values sums = sum({sum(inputs), residual});
  constexpr float kEpsilon = 1;
  const float per_column = 1.0F / static_cast<float>(columns);
  Values result(sums.size());
  for (std::size_t start = 0; start < sums.size(); start += columns) {
    float squares = 0;
    for (std::size_t i = 0; i < columns; ++i) squares += sums[start + i] * sums[start + i];
    const float factor = 1.0F / std::sqrt(squares * per_column + kEpsilon);
    for (std::size_t i = 0; i < columns; ++i)
      result[start + i] = sums[start + i] * factor * weight[i];
  }

  for (int rank = 0; rank < ranks_; ++rank) {
    detail::Call& call = launch(step, rank, plan, buffer(0), buffer(in_place ? 0 : 1)).call;
    std::byte* residual_at = has_residual ? address(rank, buffer(3)) : nullptr;
    call.norm = {.weight = address(rank, buffer(2)),
                 .residual = residual_at,
                 .residual_output = residual_at,
                 .fp8_output = nullptr,
                 .scale = nullptr,
                 .rows = rows,
                 .columns = static_cast<std::uint32_t>(columns),
                 .epsilon = kEpsilon,
                 .weight_offset = 0,
                 .has_float_weight = true,
                 .overwrites_input = in_place,
                 .is_simple = columns % 8 == 0 && columns / 8 <= workers,
                 .per_column = per_column};
    Turn& turn = step.turns[rank];
    turn.operands = {contents(address(rank, buffer(0)), inputs[rank]),
                     contents(address(rank, buffer(2)), weight)};
    turn.results = {contents(call.output, result)};
    if (has_residual) {
      turn.operands.push_back(contents(residual_at, residual));
      turn.results.push_back(contents(residual_at, sums));
    }
  }
  return step;
}

/// Between two barriers each rank has the switch sum a vector for all, and checks its own.
Step Writer::multicast_probe() {
  Step step{"multicast_probe"};
  constexpr std::size_t kCount = 4;
  constexpr std::size_t kBytes = kCount * sizeof(float);
  const std::vector<Values> inputs = values_by_rank(kCount);
  const std::size_t output = fresh_window(ranks_ * kBytes);
  const std::size_t input = fresh_window(kBytes);
  const Plan meeting{Algorithm::packet, Protocol::meet};
  for (int rank = 0; rank < ranks_; ++rank) {
    const std::size_t own = output + rank * kBytes;
    launch(step, rank, meeting);
    detail::Call& call =
        launch(step, rank, {Algorithm::multicast, Protocol::multicast_probe}, 0, 0, kBytes).call;
    call.input = address(kMulticastRank, input);
    call.output = address(kMulticastRank, own);
    launch(step, rank, meeting);
    step.turns[rank].operands = {contents(address(rank, input), inputs[rank])};
    step.turns[rank].results = {contents(address(rank, own), sum(inputs))};
  }
  return step;
}

}  // namespace symmem::sim
