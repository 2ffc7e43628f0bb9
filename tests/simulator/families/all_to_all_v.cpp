#include <numeric>

#include "simulator/writer.hpp"

namespace symmem::sim {

void Writer::append_row(Values& to, const Values& from, std::size_t row, std::size_t columns) {
  to.insert(to.end(), from.data() + row * columns, from.data() + (row + 1) * columns);
}

Plan Writer::plan_moves(bool symmetric_input) {
  detail::Geometry geometry = geometry_;
  geometry.layout.staging_bytes = 2 * kLinePair * ranks_ * shape_.most_blocks;
  options_.algorithm = Algorithm::automatic;
  geometry.thresholds.packet_otherwise = 0;
  return detail::plan_split_moves(geometry, symmetric_input, options_, shape_.most_blocks);
}

/// all_to_all_vdev, now and then with negative splits.
Step Writer::all_to_all_v() {
  Step step{.name = "splits", .must_fail = random_.one_in(4)};
  const std::size_t columns = random_.pick({1, 24});
  const bool is_symmetric = random_.one_in(2);
  std::vector<Table> sizes(ranks_, Table(ranks_));
  std::vector<Values> inputs;
  std::vector<Values> outputs(ranks_);
  std::vector<Table> tables(ranks_, Table(2 * ranks_));
  for (int sender = 0; sender < ranks_; ++sender) {
    inputs.emplace_back();
    for (int receiver = 0; receiver < ranks_; ++receiver) {
      sizes[sender][receiver] = tables[receiver][sender] = random_.below(5);
      tables[receiver][ranks_ + sender] = outputs[receiver].size() / columns;
      const Values rows = values(sizes[sender][receiver] * columns);
      inputs[sender].insert(inputs[sender].end(), rows.begin(), rows.end());
      outputs[receiver].insert(outputs[receiver].end(), rows.begin(), rows.end());
    }
  }
  if (step.must_fail) {
    Table& bad = sizes[random_.below(ranks_)];
    for (int times = 0; times < 2; ++times) bad[random_.below(ranks_)] = -1;
  }
  for (int rank = 0; rank < ranks_; ++rank) {
    const Plan moves = plan_moves(is_mixed_ ? random_.one_in(2) : is_symmetric);
    for (const Plan& plan : {Plan{Algorithm::staged, &protocols::plan_splits}, moves}) {
      detail::Call& call = launch(step, rank, plan, buffer(0, rank), buffer(1)).call;
      call.set(detail::Tokens{}).splits = {address<std::int64_t>(rank, buffer(2)),
                                           address<std::int64_t>(rank, buffer(3)),
                                           columns * sizeof(float),
                                           kRoom,
                                           kRoom,
                                           0,
                                           1,
                                           Splits::Source::packed,
                                           false};
    }
    step.turns[rank].operands = {contents(address(rank, buffer(0, rank)), inputs[rank]),
                                 contents(address(rank, buffer(2)), sizes[rank])};
    step.turns[rank].results = {contents(address(rank, buffer(1)), outputs[rank]),
                                contents(address(rank, buffer(3)), tables[rank])};
  }
  return step;
}

}  // namespace symmem::sim
