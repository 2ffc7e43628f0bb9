#include <algorithm>
#include <numeric>

#include "simulator/writer.hpp"

namespace symmem::sim {

Step Writer::experts() {
  return random_.one_in(4) ? experts_by_splits() : experts_in_one_launch();
}

/// A packed dispatch, then its combine, as across hosts, with experts that change nothing. Every
/// expert gets a token.
Step Writer::experts_by_splits() {
  Step step{"experts by splits"};
  enum Buffer : std::uint8_t { tokens, received, ids, weights, sorted, positions, table, combined };
  const int chunks = random_.between(1, 2);
  const int experts = chunks * ranks_;
  const int top_k = random_.between(1, 2);
  const std::size_t columns = random_.between(1, 3);
  const Plan outward = plan_moves(true);
  const Plan homeward = plan_moves(random_.one_in(2));

  std::vector<Values> inputs(ranks_);
  std::vector<Table> routes(ranks_);
  for (int rank = 0; rank < ranks_; ++rank) {
    const int rows = rank == 0 ? random_.between(experts, 20) : random_.below(6);
    inputs[rank] = values(rows * columns);
    for (int entry = 0; entry < rows * top_k; ++entry) {
      routes[rank].push_back(rank == 0 && entry < experts ? entry : random_.below(experts));
    }
  }
  for (int rank = 0; rank < ranks_; ++rank) {
    const auto at = [&](Buffer which) { return address(rank, buffer(which)); };
    const auto entries = static_cast<std::int64_t>(routes[rank].size());
    const Values factors = values(entries);
    Values arrivals;
    for (int expert = rank * chunks; expert < (rank + 1) * chunks; ++expert) {
      for (int sender = 0; sender < ranks_; ++sender) {
        for (std::size_t entry = 0; entry < routes[sender].size(); ++entry) {
          if (routes[sender][entry] == expert)
            append_row(arrivals, inputs[sender], entry / top_k, columns);
        }
      }
    }
    Values weighted(inputs[rank].size());
    for (std::size_t i = 0; i < weighted.size(); ++i) {
      const float* first = factors.data() + i / columns * top_k;
      weighted[i] = inputs[rank][i] * std::accumulate(first, first + top_k, 0.0F);
    }
    Turn& turn = step.turns[rank];
    turn.operands = {contents(at(tokens), inputs[rank]), contents(at(ids), routes[rank]),
                     contents(at(weights), factors)};
    turn.results = {contents(at(received), arrivals), contents(at(combined), weighted)};

    auto* splits_offsets = reinterpret_cast<std::int64_t*>(at(table));
    detail::Tokens routing{{nullptr, splits_offsets, columns * sizeof(float), entries, kRoom, 1,
                            chunks, Splits::Source::expert_ids, false},
                           at(ids),
                           reinterpret_cast<std::int64_t*>(at(positions)),
                           entries,
                           top_k,
                           true};
    const auto add = [&](const Plan& plan, Buffer from, Buffer to) {
      launch(step, rank, plan, buffer(from), buffer(to)).call.set(routing);
    };
    add({outward.algorithm, &protocols::plan_splits}, sorted, received);
    add({{}, &protocols::sort_tokens, outward.blocks}, tokens, sorted);
    add(outward, sorted, received);
    routing.splits = {
        splits_offsets,        nullptr, columns * sizeof(float), kRoom, entries, 0, chunks,
        Splits::Source::table, true};
    routing.per_entry = at(weights);
    add({homeward.algorithm, &protocols::plan_splits}, received, sorted);
    add(homeward, received, sorted);
    add({{}, &protocols::weigh_tokens, homeward.blocks}, sorted, combined);
  }
  return step;
}

}  // namespace symmem::sim
