// The steps in which ranks give different amounts.

#include <algorithm>
#include <numeric>

#include "simulator/writer.hpp"

namespace symmem::sim {

using detail::kLinePair;
using detail::Plan;
using detail::Protocol;
using detail::Splits;

namespace {

using Table = std::vector<std::int64_t>;

/// More rows than any step has.
constexpr std::int64_t kRoom = 500;

void append_row(Values& to, const Values& from, std::size_t row, std::size_t columns) {
  to.insert(to.end(), from.data() + row * columns, from.data() + (row + 1) * columns);
}

}  // namespace

/// A ring, or one message between two ranks while the others run ahead.
Step Writer::messages() {
  Step step{"messages"};
  const int pipes = static_cast<int>(geometry_.layout.pipe_count);
  const std::size_t count = random_.below(random_.pick({8, 140 * pipes}));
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
    const Plan plan{Algorithm::staged, Protocol::send_receive, random_.between(1, pipes)};
    detail::Call& call = launch(step, rank, plan, buffer(0), output, bytes).call;
    call.signature = detail::pack({.count = count});
    call.messages = {sends ? (rank + distance) % ranks_ : -1, receives ? from : -1, bytes,
                     call.signature};
    if (sends) step.turns[rank].operands = {contents(address(rank, buffer(0)), inputs[rank])};
    if (receives) step.turns[rank].results = {contents(call.output, inputs[from])};
  }
  return step;
}

Plan Writer::plan_moves(bool symmetric_input) {
  detail::Geometry geometry = geometry_;
  geometry.layout.staging_bytes = 2 * kLinePair * ranks_ * shape_.most_blocks;
  options_.algorithm = Algorithm::automatic;
  return detail::plan_split_moves(geometry, symmetric_input, options_);
}

/// all_to_all_vdev, now and then with negative splits.
Step Writer::splits() {
  Step step{.name = "splits", .must_fail = random_.one_in(4)};
  const std::size_t columns = random_.pick({1, 24});
  const Plan moves = plan_moves(random_.one_in(2));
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
    for (const Plan& plan : {Plan{moves.algorithm, Protocol::plan_splits}, moves}) {
      detail::Call& call = launch(step, rank, plan, buffer(0), buffer(1)).call;
      call.tokens = {};
      call.tokens.splits = {address<std::int64_t>(rank, buffer(2)),
                            address<std::int64_t>(rank, buffer(3)),
                            columns * sizeof(float),
                            kRoom,
                            kRoom,
                            0,
                            1,
                            Splits::Source::packed,
                            false};
    }
    step.turns[rank].operands = {contents(address(rank, buffer(0)), inputs[rank]),
                                 contents(address(rank, buffer(2)), sizes[rank])};
    step.turns[rank].results = {contents(address(rank, buffer(1)), outputs[rank]),
                                contents(address(rank, buffer(3)), tables[rank])};
  }
  return step;
}

/// dispatch, then combine, with experts that change nothing. Every expert gets a token.
Step Writer::experts() {
  Step step{"experts"};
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
      launch(step, rank, plan, buffer(from), buffer(to)).call.tokens = routing;
    };
    add({outward.algorithm, Protocol::plan_splits}, sorted, received);
    add({{}, Protocol::sort_tokens, outward.blocks}, tokens, sorted);
    add(outward, sorted, received);
    routing.splits = {
        splits_offsets,        nullptr, columns * sizeof(float), kRoom, entries, 0, chunks,
        Splits::Source::table, true};
    routing.per_entry = at(weights);
    add({homeward.algorithm, Protocol::plan_splits}, received, sorted);
    add(homeward, received, sorted);
    add({{}, Protocol::weigh_tokens, homeward.blocks}, sorted, combined);
  }
  return step;
}

}  // namespace symmem::sim
