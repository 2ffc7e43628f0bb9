#include <algorithm>
#include <array>
#include <iterator>
#include <numeric>
#include <optional>
#include <random>

#include "operations/experts/reference.hpp"
#include "operations/experts/selftest.hpp"

namespace symmem::selftest {
namespace {

struct FixedCase {
  ExpertExchange exchange;
  std::vector<std::size_t> experts_by_rank;
  ExpertOptions shape;
  ExpertLayout layout;
  DataType id_type;
  std::size_t capacity;
  /// Whether the calls come in halves with a barrier between, and each twice in a row.
  bool is_split;
  /// Whether the tokens' rows stay in the exchange's buffers, from which they are then copied.
  bool uses_buffers;
  std::size_t shift;
};

/// The same with a fixed capacity, and a side array.
class FixedModel {
 public:
  FixedModel(CaseData& data, const FixedCase& call)
      : data_(data), call_(call), model_{call.experts_by_rank, call.shape.top_k, call.capacity} {
    std::mt19937_64 random(data.seed());
    for (int sender = 0; sender < data.ranks(); ++sender) {
      for (std::int64_t& id : model_.ids.emplace_back(tokens_on(sender, call.capacity) * top_k_)) {
        id = choose_expert(random, call.shape.experts);
      }
    }
  }

  void set_up() const {
    const std::size_t tokens = tokens_on(rank_, call_.capacity);
    const std::size_t rows = is_by_rank() ? slots_ : call_.experts_by_rank[rank_] * room();
    const auto add = [&](const char* name, DataType type, std::size_t count, std::size_t columns) {
      return data_.add_matrix(name, Memory::ordinary, type, count, columns, 0, call_.shift);
    };
    const auto add_list = [&](const char* name, DataType type, std::size_t count) -> Operand& {
      return data_.add(name, Memory::ordinary, type, count);
    };
    const std::size_t side_bytes = call_.shape.side_bytes[0];
    const std::array given = {add("tokens", type_, tokens, hidden_),
                              add("side array", DataType::uint8, tokens, side_bytes)};
    const std::array arrived = {add("dispatched rows", type_, rows, hidden_),
                                add("dispatched side array", DataType::uint8, rows, side_bytes)};
    const OperandTile results = add("results", type_, rows, hidden_);
    const OperandTile combined = add("combined rows", type_, tokens, hidden_);
    Operand& ids = add_list("list of experts", call_.id_type, tokens * top_k_);
    Operand& weights = add_list("weights", DataType::float32, tokens * top_k_);
    Operand& routes = add_list("routes", DataType::int32, slots_ * top_k_);
    Operand& routed_weights = add_list("routed weights", DataType::float32, slots_ * top_k_);
    Operand& counts = add_list("counts", DataType::int32, call_.experts_by_rank[rank_]);

    for (const int payload : {0, 1}) {
      const OperandTile& tile = given[payload];
      tile.give(data_.pattern(tile.operand->type, data_.rank()), 0, tile.columns);
      expect_arrivals(arrived[payload]);
    }
    results.give(results_of(rank_), 0, hidden_);
    give_ids(ids, model_.ids[rank_]);
    weights.give(data_.pattern(DataType::float32, data_.rank()));
    routes.expect(0, bytes_of(routes_of(rank_)));
    routed_weights.expect(0, bytes_of(weights_of(rank_)));
    if (!is_by_rank()) counts.expect(0, bytes_of(model_.counts(rank_)));
    combined.operand->expect(0, combination());

    const std::array payloads = {ExpertPayload{given[0].matrix(), arrived[0].matrix()},
                                 ExpertPayload{given[1].matrix(), arrived[1].matrix()}};
    const Routing routing{call_.layout, routes.array(), routed_weights.array(), counts.array()};
    data_.call = [=, &group = data_.group(), call = call_, &ids, &weights](const Options& options) {
      const auto run = [&](auto half) {
        if (!call.is_split) return half(Phase::both);
        for (int times = 0; times < 2; ++times) {
          half(Phase::send);
          barrier(group, options);
          half(Phase::receive);
        }
      };
      std::array targets = payloads;
      ArrayRef& rows_array = targets[0].output.array;
      if (call.uses_buffers) {
        // Rows that receive nothing must come back as they were. No peer may write before that.
        rows_array.data = call.exchange.buffers().payloads[0].data();
        copy(group, payloads[0].output.array, rows_array, options);
        barrier(group, options);
      }
      run([&](Phase phase) {
        call.exchange.dispatch_fixed(targets, ids.array(), weights.array(), routing, phase,
                                     options);
      });
      if (call.uses_buffers) copy(group, rows_array, payloads[0].output.array, options);
      run([&](Phase phase) {
        call.exchange.combine_fixed(results.matrix(), routing, combined.matrix(), phase, options);
      });
      return std::nullopt;
    };
  }

 private:
  [[nodiscard]] bool is_by_rank() const { return call_.layout == ExpertLayout::by_rank; }
  /// Of each expert: enough for any routing.
  [[nodiscard]] std::size_t room() const { return slots_ * top_k_; }
  [[nodiscard]] RoutingModel::Routes routes_of(std::size_t rank) const {
    return model_.routes(rank, call_.layout, room());
  }
  [[nodiscard]] Pattern results_of(std::size_t owner) const {
    return data_.pattern(type_, data_.ranks() + static_cast<int>(owner), Values::special);
  }

  [[nodiscard]] std::vector<float> weights_of(std::size_t rank) const {
    std::vector<float> all;
    for (int sender = 0; sender < data_.ranks(); ++sender) {
      const auto given =
          data_.pattern(DataType::float32, sender).elements(0, call_.capacity * top_k_);
      std::ranges::copy(to_floats(given, DataType::float32), std::back_inserter(all));
    }
    const RoutingModel::Routes routes = routes_of(rank);
    for (std::size_t at = 0; at < all.size(); ++at) all[at] = routes[at] < 0 ? 0 : all[at];
    return all;
  }

  void expect_arrivals(const OperandTile& arrived) const {
    std::vector<Pattern> tokens;
    tokens.reserve(model_.ranks());
    for (int sender = 0; sender < data_.ranks(); ++sender) {
      tokens.push_back(data_.pattern(arrived.operand->type, sender));
    }
    const RoutingModel::Routes routes = routes_of(rank_);
    for (std::size_t at = 0; at < routes.size(); ++at) {
      const std::size_t slot = at / top_k_;
      if (routes[at] < 0) continue;
      arrived.part(is_by_rank() ? slot : routes[at], 0, 1, arrived.columns)
          .expect(tokens[slot / call_.capacity], slot % call_.capacity * arrived.columns, 0);
    }
  }

  [[nodiscard]] std::vector<std::byte> combination() const {
    // The first term takes the place of the zero, whose sign would otherwise be lost.
    const auto add = [&](std::vector<float>& total, std::span<const std::byte> row, float weight) {
      const bool is_first = total.empty();
      const std::vector<float> terms = to_floats(row, type_);
      total.resize(hidden_);
      for (std::size_t column = 0; column < hidden_; ++column) {
        total[column] = is_first ? terms[column] * weight : total[column] + terms[column] * weight;
      }
    };
    std::vector<std::vector<float>> totals(tokens_on(rank_, call_.capacity));
    for (std::size_t owner = 0; owner < model_.ranks(); ++owner) {
      const Pattern results = results_of(owner);
      const RoutingModel::Routes routes = routes_of(owner);
      const std::vector<float> weights = weights_of(owner);
      const auto row = [&](std::size_t index) {
        return results.elements(index * hidden_, hidden_);
      };
      for (std::size_t token = 0; token < totals.size(); ++token) {
        const std::size_t slot = rank_ * call_.capacity + token;
        if (!model_.has_come(routes, slot)) continue;
        std::vector<float> part;
        for (std::size_t at = slot * top_k_; !is_by_rank() && at < (slot + 1) * top_k_; ++at) {
          if (routes[at] >= 0) add(part, row(routes[at]), weights[at]);
        }
        add(totals[token], is_by_rank() ? row(slot) : from_floats(part, type_), 1);
      }
    }
    std::vector<float> all;
    for (std::vector<float>& total : totals) {
      total.resize(hidden_);
      all.insert(all.end(), total.begin(), total.end());
    }
    return from_floats(all, type_);
  }

  CaseData& data_;
  const FixedCase& call_;
  RoutingModel model_;
  std::size_t rank_ = data_.rank();
  DataType type_ = call_.shape.type;
  std::size_t hidden_ = call_.shape.hidden;
  std::size_t top_k_ = call_.shape.top_k;
  std::size_t slots_ = data_.ranks() * call_.capacity;
};

TestCase fixed_case(const FixedCase& call) {
  const ExpertOptions& shape = call.shape;
  return {.description = concat(
              "dispatch and combine by ", call.layout == ExpertLayout::by_rank ? "rank" : "expert",
              " of up to ", call.capacity, " tokens of ", shape.hidden, " ", to_string(shape.type),
              ", top ", shape.top_k, " of ", shape.experts, ", shifted by ", call.shift,
              call.is_split ? ", in halves" : "", call.uses_buffers ? ", in its buffers" : ""),
          .set_up = [call](CaseData& data) { FixedModel(data, call).set_up(); },
          .is_replayed = true};
}

}  // namespace

TestCases fixed_cases(const Setting& setting) {
  // Rank 1 has no experts.
  std::vector<std::size_t> uneven(setting.ranks);
  for (std::size_t rank = 0; rank < setting.ranks; ++rank) uneven[rank] = (rank + 2) % 3;
  const std::vector<std::size_t> even(setting.ranks, 2);
  const std::size_t many = std::max<std::size_t>(160 / setting.ranks, 2);
  // Top k, hidden, tokens, type, bytes of the side array.
  std::vector<ExpertOptions> shapes = {{0, 3, 72, 7, DataType::bfloat16, 1, {16}},
                                       {0, 2, 5, 2, DataType::float16, 1, {3}},
                                       {0, 1, 16, 3, DataType::float32, 1, {4}}};
  if (!setting.is_quick) {
    shapes.push_back({0, 8, 16, 2 * many, DataType::float32, 1, {32}});
    if (setting.ranks <= 8) shapes.push_back({0, 4, 7168, 3, DataType::bfloat16, 1, {224}});
  }
  TestCases cases;
  std::optional<ExpertExchange> exchange;
  for (std::size_t turn = 0; turn < shapes.size(); ++turn) {
    const std::vector<std::size_t>& experts = turn % 2 == 0 ? uneven : even;
    ExpertOptions shape = shapes[turn];
    shape.experts = std::reduce(experts.begin(), experts.end());
    shape.experts_by_rank = experts;
    exchange = exchange ? exchange->with_shape(shape, setting.context.options())
                        : ExpertExchange(setting.context.group(), shape, setting.context.options());
    shape.experts_by_rank = {};
    for (const ExpertLayout layout : {ExpertLayout::by_rank, ExpertLayout::by_expert}) {
      // Across hosts, rows that receive nothing do not keep their contents in the buffers.
      const bool uses_buffers =
          layout == ExpertLayout::by_rank && !spans_hosts(setting.context.group());
      cases.push_back(fixed_case({*exchange, experts, shape, layout, DataType::uint32,
                                  shape.max_tokens, false, uses_buffers, 0}));
      if (setting.is_quick && turn != 0) continue;
      cases.push_back(fixed_case({*exchange, experts, shape, layout, DataType::int64,
                                  shape.max_tokens - 1, true, false, turn % 2}));
      cases.back().max_blocks = 3;
    }
  }
  return cases;
}

}  // namespace symmem::selftest
