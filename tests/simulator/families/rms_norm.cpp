#include <algorithm>
#include <cmath>

#include "simulator/writer.hpp"

namespace symmem::sim {

Step Writer::rms_norm() {
  Step step{"norm"};
  const Algorithm chosen = algorithm(
      {Algorithm::packet, Algorithm::one_shot, Algorithm::two_shot, Algorithm::staged}, false);
  const bool is_small = choose_common() == Algorithm::packet;
  // A lone short row is what a cluster takes.
  const bool is_lone = is_small && random_.one_in(3);
  const std::size_t rows = is_lone ? 1 : random_.below(is_small ? 4 : 6);
  const std::size_t columns = is_lone             ? 16
                              : random_.one_in(2) ? 8 * random_.between(1, 3)
                                                  : random_.between(1, is_small ? 24 : 48);
  bool in_place = random_.one_in(2);
  const bool has_two_shots = columns % 8 == 0 && random_.one_in(2);
  const auto rows_per_round = static_cast<std::uint32_t>(random_.between(1, 2));
  const std::size_t bytes = rows * columns * sizeof(float);
  const bool has_residual = random_.one_in(2);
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
    const Algorithm own = own_algorithm(chosen, rows);
    if (is_mixed_) in_place = random_.one_in(2);
    detail::Norm shape{};
    shape.rows = rows;
    shape.columns = static_cast<std::uint32_t>(columns);
    Plan plan = detail::plan_norm(geometry_, true, shape, sizeof(float), options_).plan;
    if (has_two_shots) plan = in_two_shots(plan, bytes);
    // The planner takes a GPU's threads for granted.
    const auto is_simple_for = [&](std::size_t workers) {
      return columns % 8 == 0 && columns / 8 <= std::max(plan.parts, 2) * workers;
    };
    const std::size_t workers = shape_.threads - 1;
    const bool deals = plan.piece_bytes < bytes;
    const bool is_unrolled =
        plan.protocol == &protocols::norm_packet && shape_.on_gpu && ranks_ == 2 &&
        is_simple_for(workers) && !random_.one_in(4) &&
        (deals ? plan.piece_bytes <= plan.blocks * workers * sizeof(detail::Packet)
               : rows * plan.parts == static_cast<std::size_t>(plan.blocks));
    if (is_unrolled)
      plan.protocol = deals ? &protocols::norm_dealt_packet : &protocols::norm_shared_packet;
    const bool is_simple = is_simple_for(shape_.threads);
    detail::Call& call = launch(step, rank, plan, buffer(0, rank), buffer(in_place ? 0 : 1, rank),
                                bytes, {.overwrites_input = in_place && own == Algorithm::one_shot})
                             .call;
    std::byte* residual_at = has_residual ? address(rank, buffer(3)) : nullptr;
    call.set(detail::Norm{.weight = address(rank, buffer(2)),
                          .residual = residual_at,
                          .residual_output = residual_at,
                          .fp8_output = nullptr,
                          .scales = nullptr,
                          .rows = rows,
                          .columns = static_cast<std::uint32_t>(columns),
                          .rows_per_round = rows_per_round,
                          .epsilon = kEpsilon,
                          .weight_offset = 0,
                          .per_column = per_column,
                          .has_float_weight = true,
                          .overwrites_input = in_place,
                          .is_simple = is_simple});
    call.route = detail::Route::among_all(bytes, in_place);
    Turn& turn = step.turns[rank];
    turn.operands = {contents(address(rank, buffer(0, rank)), inputs[rank]),
                     contents(address(rank, buffer(2)), weight)};
    turn.results = {contents(call.output, result)};
    if (has_residual) {
      turn.operands.push_back(contents(residual_at, residual));
      turn.results.push_back(contents(residual_at, sums));
    }
  }
  return step;
}

}  // namespace symmem::sim
