#include <algorithm>
#include <numeric>

#include "operations/all_to_all_v/reference.hpp"
#include "operations/experts/plan.hpp"
#include "operations/experts/reference.hpp"
#include "simulator/writer.hpp"

namespace symmem::sim {
namespace {

namespace moe = detail::moe;

/// Where a rank's entries lie among its rows, with the table or counts that say so.
struct Arrivals {
  std::vector<std::int32_t> rows;
  std::vector<std::byte> summary;
  std::size_t size = 0;
};

Arrivals arrivals_of(const selftest::RoutingModel& model, int rank, moe::Order order) {
  const std::size_t ranks = model.ranks();
  const std::size_t experts = model.experts_by_rank[rank];
  if (order == moe::Order::by_expert) {
    const std::size_t room = model.most_rows();
    return {model.routes(rank, ExpertLayout::by_expert, room),
            contents(nullptr, model.counts(rank)).bytes, experts * room};
  }
  Arrivals arrivals{model.routes(rank, ExpertLayout::by_rank), {}, ranks * model.capacity};
  const auto split_of = [&](std::size_t at, std::size_t own) {
    return at / model.top_k / model.capacity * experts + own;
  };
  std::vector<std::size_t> sizes(ranks * experts);
  model.for_each_arrival(rank, [&](std::size_t at, std::int64_t, std::size_t own) {
    arrivals.rows[at] = static_cast<std::int32_t>(at / model.top_k);
    ++sizes[split_of(at, own)];
  });
  if (order == moe::Order::by_rank) return arrivals;
  selftest::SplitLayout layout = selftest::SplitLayout::by_expert(sizes, ranks, 2);
  arrivals.summary = contents(nullptr, layout.table).bytes;
  arrivals.size = 0;
  model.for_each_arrival(rank, [&](std::size_t at, std::int64_t, std::size_t own) {
    std::size_t& next = layout.starts[split_of(at, own)];
    arrivals.rows[at] = static_cast<std::int32_t>(next++);
    arrivals.size = std::max(arrivals.size, next);
  });
  return arrivals;
}

/// How many of its own rows a token gets back, with these weights.
float multiple_of(const selftest::RoutingModel& model, int rank, std::size_t token,
                  moe::Order order, const Values& weights) {
  float multiple = 0;
  for (std::size_t owner = 0; owner < model.ranks(); ++owner) {
    const auto routes = model.routes(owner, ExpertLayout::by_rank);
    const std::size_t slot = rank * model.capacity + token;
    if (order == moe::Order::by_rank) {
      multiple += model.has_come(routes, slot) ? 1 : 0;
      continue;
    }
    for (std::size_t choice = 0; choice < model.top_k; ++choice) {
      if (model.choices(routes, slot)[choice] >= 0)
        multiple += weights[token * model.top_k + choice];
    }
  }
  return multiple;
}

}  // namespace

/// Dispatches and combines in any order of rows, whole or in halves, each up to twice in a row. The
/// experts change nothing. Now and then an id is bad, or a rank lacks a row.
Step Writer::experts_in_one_launch() {
  enum Buffer : std::uint8_t { tokens, received, ids, weights, routes, routed, summary, combined };
  const moe::Order order =
      random_.pick({moe::Order::by_rank, moe::Order::by_expert, moe::Order::packed});
  const bool is_packed = order == moe::Order::packed;
  const bool is_split = !is_packed && random_.one_in(3);
  const std::size_t columns = random_.pick({1, 3, 8, 40});
  const int dispatches = random_.pick({1, 1, 2});
  const int combines = random_.pick({0, 1, 1, 1, 2});

  selftest::RoutingModel model{std::vector<std::size_t>(ranks_, random_.between(1, 2)),
                               static_cast<std::size_t>(random_.between(1, 3)),
                               static_cast<std::size_t>(random_.pick({1, 1, 2, 3, 4}))};
  const bool is_even = is_packed || random_.one_in(2);
  if (!is_even) model.experts_by_rank[random_.below(ranks_)] = random_.pick({0, 3});
  std::vector<std::int32_t> first_experts;
  for (int rank = 0; rank <= ranks_; ++rank) first_experts.push_back(model.first_expert(rank));
  const int experts = first_experts.back();
  for (int rank = 0; rank < ranks_; ++rank) {
    Table& own = model.ids.emplace_back(random_.below(model.capacity + 1) * model.top_k);
    for (std::int64_t& id : own) id = random_.between(-1, experts - 1);
  }

  const int odd_rank = random_.below(ranks_);
  const bool has_bad_id = !model.ids[odd_rank].empty() && random_.one_in(8);
  const bool lacks_row =
      order != moe::Order::by_rank && random_.one_in(8) &&
      std::ranges::count(model.counts(odd_rank), is_packed ? 1 : model.most_rows()) != 0 &&
      model.most_rows() != 0;
  Step step{.name = "experts in one launch", .must_fail = has_bad_id || lacks_row};

  const ExpertOptions shape{static_cast<std::size_t>(experts), model.top_k, columns, model.capacity,
                            DataType::float32};
  const moe::WorkspaceLayout layout(shape, ranks_, shape_.most_blocks, 32 * detail::kKiB);
  const int most_blocks = detail::blocks_for(geometry_, shape_.most_blocks, options_);
  std::vector<Values> inputs;
  inputs.reserve(ranks_);
  for (const Table& own : model.ids) inputs.push_back(values(own.size() / model.top_k * columns));

  for (int rank = 0; rank < ranks_; ++rank) {
    const auto at = [&](Buffer which) { return address(rank, buffer(which)); };
    const Arrivals arrivals = arrivals_of(model, rank, order);
    const Values factors = values(model.ids[rank].size());
    Table given = model.ids[rank];
    if (has_bad_id && rank == odd_rank)
      given[random_.below(given.size())] = random_.pick({-2, experts});
    std::byte* firsts = at(ids) + detail::kKiB;
    Turn& turn = step.turns[rank];
    turn.operands = {contents(at(tokens), inputs[rank]), contents(at(ids), given),
                     contents(at(weights), factors), contents(firsts, first_experts),
                     contents(at(received), Values(arrivals.size * columns, -1))};
    turn.results = {{at(summary), arrivals.summary}};
    model.for_each_arrival(rank, [&](std::size_t entry, std::int64_t, std::size_t) {
      const std::size_t slot = entry / model.top_k;
      Values row;
      append_row(row, inputs[slot / model.capacity], slot % model.capacity, columns);
      turn.results.push_back(
          contents(at(received) + arrivals.rows[entry] * columns * sizeof(float), row));
    });
    Values sums = inputs[rank];
    for (std::size_t token = 0; token < sums.size() / columns; ++token) {
      const float multiple = multiple_of(model, rank, token, order, factors);
      for (float& sum : std::span(sums).subspan(token * columns, columns)) sum *= multiple;
    }
    if (combines != 0) turn.results.push_back(contents(at(combined), sums));

    moe::ExpertWork work{};
    work.workspace = address(rank, kWorkspaceAt);
    work.first_experts = is_even ? nullptr : reinterpret_cast<std::int32_t*>(firsts);
    work.rank = rank;
    work.ranks = moe::Divisor::of(ranks_);
    work.experts = experts;
    work.experts_each = moe::Divisor::of(is_even ? experts / ranks_ : 1);
    work.top_k = moe::Divisor::of(model.top_k);
    work.tokens = static_cast<int>(given.size() / model.top_k);
    work.capacity = static_cast<int>(model.capacity);
    work.most_blocks = shape_.most_blocks;
    work.cargo_count = 1;
    work.order = order;
    work.has_wide_ids = true;
    work.expert_ids = at(ids);
    work.weights = reinterpret_cast<float*>(at(weights));
    const std::size_t room = is_packed ? arrivals.size : model.most_rows();
    work.room = static_cast<std::int64_t>(room) - (lacks_row && rank == odd_rank ? 1 : 0);
    work.major_align = moe::Divisor::of(2);
    if (is_packed) {
      work.table = reinterpret_cast<std::int64_t*>(at(summary));
      work.positions = reinterpret_cast<std::int64_t*>(at(routes));
    } else {
      work.counts = reinterpret_cast<std::int32_t*>(at(summary));
      work.routes = reinterpret_cast<std::int32_t*>(at(routes));
      work.routed_weights = reinterpret_cast<float*>(at(routed));
    }
    const auto add = [&](const detail::Protocol* protocol, int times) {
      const int blocks = moe::share_among(work, most_blocks, 1);
      for (int half = 0; half < times * (is_split ? 2 : 1); ++half) {
        work.phase = !is_split ? Phase::both : half % 2 == 0 ? Phase::send : Phase::receive;
        launch(step, rank, {Algorithm::staged, protocol, blocks}, 0, kWorkspaceAt).call.set(work);
      }
    };
    const auto row_bytes = static_cast<std::uint32_t>(columns * sizeof(float));
    work.cargo[0] = {at(tokens), at(received), 0, row_bytes, false};
    work.keeps_own_rows = !is_split && order != moe::Order::by_rank;
    layout.place_dispatch(work, !is_packed);
    add(moe::dispatch_protocol(order), dispatches);
    work.cargo[0] = {at(received), at(combined), 0, row_bytes, false};
    work.room = static_cast<std::int64_t>(arrivals.size);
    work.keeps_own_rows = !is_split && order == moe::Order::by_rank;
    if (order == moe::Order::by_rank) work.routed_weights = nullptr;
    layout.place_combine(work);
    add(moe::combine_protocol(order), combines);
  }
  return step;
}

}  // namespace symmem::sim
