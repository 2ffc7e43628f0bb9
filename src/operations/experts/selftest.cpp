#include "operations/experts/selftest.hpp"

#include <random>

#include "operations/all_to_all_v/reference.hpp"
#include "selftest/family.hpp"

namespace symmem::selftest {
namespace {

struct ExpertCase {
  ExpertExchange exchange;
  ExpertOptions shape;
  DataType type;
  /// Of the experts' rows.
  Memory memory;
  /// The first so many experts get all tokens.
  std::size_t chosen_experts;
  DataType id_type;
  std::size_t shift;
};

/// Dispatches, and combines rows that have nothing to do with those that arrived.
class ExpertModel {
 public:
  ExpertModel(CaseData& data, const ExpertCase& call)
      : data_(data),
        call_(call),
        shape_(call.shape),
        ranks_(data.ranks()),
        own_experts_(shape_.experts / ranks_) {
    std::mt19937_64 random(data.seed());
    std::vector sent(ranks_, std::vector<std::size_t>(shape_.experts));
    for (std::size_t sender = 0; sender < ranks_; ++sender) {
      for (std::int64_t& id : ids_.emplace_back(tokens_of(sender) * shape_.top_k)) {
        id = choose_expert(random, call.chosen_experts);
        if (id >= 0) ++sent[sender][id];
      }
    }
    for (std::size_t owner = 0; owner < ranks_; ++owner) {
      layouts_.push_back(
          SplitLayout::by_expert(sizes_sent_to(sent, owner), ranks_, shape_.major_align));
    }
  }

  void set_up() const {
    const std::size_t rank = data_.rank();
    const std::size_t entries = ids_[rank].size();
    const std::size_t rows =
        ranks_ * shape_.max_tokens * shape_.top_k + own_experts_ * shape_.major_align;
    const auto add = [&](const char* name, Memory memory, std::size_t count) {
      return data_.add_matrix(name, memory, call_.type, count, shape_.hidden, 0, call_.shift);
    };
    const OperandTile results = add("results", call_.memory, rows);
    const OperandTile arrived = add("dispatched rows", call_.memory, rows);
    const OperandTile tokens = add("tokens", Memory::ordinary, tokens_of(rank));
    const OperandTile combined = add("combined rows", Memory::ordinary, tokens_of(rank));
    Operand& ids = data_.add("list of experts", Memory::ordinary, call_.id_type, entries);
    Operand& weights = data_.add("weights", Memory::ordinary, DataType::float32, entries);
    Operand& table = data_.add("table", Memory::ordinary, DataType::int64, 2 * shape_.experts);

    tokens.give(data_.pattern(call_.type, data_.rank()), 0, shape_.hidden);
    results.give(results_of(rank), 0, shape_.hidden);
    give_ids(ids, ids_[rank]);
    weights.give(data_.pattern(DataType::float32, data_.rank()));
    table.expect(0, bytes_of(layouts_[rank].table));
    expect_arrivals(arrived);
    expect_combination(*combined.operand, to_floats(weights.before, DataType::float32));

    data_.call = [=, &group = data_.group(), exchange = call_.exchange, &ids, &weights,
                  &table](const Options& options) {
      exchange.dispatch(tokens.matrix(), ids.array(), arrived.matrix(), options);
      copy(group, exchange.splits_offsets(), table.array(), options);
      exchange.combine(results.matrix(), weights.array(), combined.matrix(), options);
      return std::nullopt;
    };
  }

 private:
  [[nodiscard]] std::size_t tokens_of(std::size_t rank) const {
    return tokens_on(rank, shape_.max_tokens);
  }

  [[nodiscard]] Pattern results_of(std::size_t owner) const {
    return data_.pattern(call_.type, static_cast<int>(ranks_ + owner));
  }

  /// For each of the sender's entries, its row on the rank that has its expert.
  [[nodiscard]] std::vector<std::size_t> rows_of(std::size_t sender) const {
    std::vector<std::size_t> earlier(shape_.experts);
    std::vector<std::size_t> rows;
    for (const std::int64_t id : ids_[sender]) {
      if (id < 0) {
        rows.push_back(0);
        continue;
      }
      const SplitLayout& layout = layouts_[id / own_experts_];
      rows.push_back(layout.starts[sender * own_experts_ + id % own_experts_] + earlier[id]++);
    }
    return rows;
  }

  void expect_arrivals(const OperandTile& arrived) const {
    for (int sender = 0; sender < data_.ranks(); ++sender) {
      const Pattern tokens = data_.pattern(call_.type, sender);
      const std::vector<std::size_t> rows = rows_of(sender);
      for (std::size_t entry = 0; entry < rows.size(); ++entry) {
        const std::int64_t id = ids_[sender][entry];
        if (id < 0 || id / own_experts_ != static_cast<std::size_t>(data_.rank())) continue;
        arrived.part(rows[entry], 0, 1, shape_.hidden)
            .expect(tokens, entry / shape_.top_k * shape_.hidden, 0);
      }
    }
  }

  void expect_combination(Operand& combined, const std::vector<float>& weights) const {
    std::vector<Pattern> results;
    results.reserve(ranks_);
    for (std::size_t owner = 0; owner < ranks_; ++owner) results.push_back(results_of(owner));
    const std::vector<std::size_t> rows = rows_of(data_.rank());
    std::vector<float> totals(tokens_of(data_.rank()) * shape_.hidden);
    for (std::size_t entry = 0; entry < rows.size(); ++entry) {
      if (ids_[data_.rank()][entry] < 0) continue;
      const Pattern& owners = results[ids_[data_.rank()][entry] / own_experts_];
      const std::vector<float> row =
          to_floats(owners.elements(rows[entry] * shape_.hidden, shape_.hidden), call_.type);
      for (std::size_t column = 0; column < shape_.hidden; ++column) {
        totals[entry / shape_.top_k * shape_.hidden + column] += row[column] * weights[entry];
      }
    }
    combined.expect(0, from_floats(totals, call_.type));
  }

  CaseData& data_;
  const ExpertCase& call_;
  const ExpertOptions& shape_;
  std::size_t ranks_;
  std::size_t own_experts_;
  /// By sender, and by owner.
  std::vector<std::vector<std::int64_t>> ids_;
  std::vector<SplitLayout> layouts_;
};

TestCase expert_case(const ExpertCase& call, Algorithm algorithm) {
  const ExpertOptions& shape = call.shape;
  return {.description = concat("dispatch and combine of up to ", shape.max_tokens, " tokens of ",
                                shape.hidden, " ", to_string(call.type), ", top ", shape.top_k,
                                " of ", call.chosen_experts, " among ", shape.experts, " experts, ",
                                call.memory == Memory::symmetric ? "symmetric" : "ordinary",
                                ", shifted by ", call.shift),
          .set_up = [call](CaseData& data) { ExpertModel(data, call).set_up(); },
          .algorithm = algorithm,
          .is_replayed = call.chosen_experts == shape.experts,
          .has_counts = true};
}

}  // namespace

Sections test_experts(const Setting& setting) {
  const std::size_t ranks = setting.ranks;
  // Experts, top k, hidden, tokens, type, alignment.
  std::vector<ExpertOptions> shapes = {{3 * ranks, 2, 72, 13, DataType::bfloat16, 4},
                                       {ranks, 1, 1, 1, DataType::float16, 1},
                                       {ranks, 2, 9, 3, DataType::float32, 1}};
  if (!setting.is_quick) {
    shapes.push_back({32 * ranks, 3, 5, 3000 / ranks, DataType::float32, 1});
    shapes.push_back({2 * ranks, 8, 4099, 6 / ranks + 1, DataType::bfloat16, 2});
  }
  // So many choices take the way that calls across hosts do.
  shapes.push_back({ranks, 513, 1, 2, DataType::bfloat16, 1});
  TestCases cases;
  for (const ExpertOptions& shape : shapes) {
    if (shape.hidden > 1000 && ranks > 16) continue;  // The experts' rows would not fit.
    const ExpertExchange exchange(setting.context.group(), shape, setting.context.options());
    ExpertCase call = {exchange,      shape,           shape.type, Memory::symmetric,
                       shape.experts, DataType::int32, 0};
    cases.push_back(expert_case(call, Algorithm::automatic));
    call.memory = Memory::ordinary;
    call.id_type = DataType::int64;
    call.shift = 1;
    call.chosen_experts = 1;
    cases.push_back(expert_case(call, Algorithm::automatic));
    if (setting.is_quick) continue;
    call.type = DataType::float16;
    call.chosen_experts = shape.experts;
    cases.push_back(expert_case(call, Algorithm::staged));
    call.memory = Memory::symmetric;
    call.chosen_experts = shape.experts / 2 + 1;
    cases.emplace_back(expert_case(call, Algorithm::one_shot)).max_blocks = 3;
  }
  return {{"experts", cases}, {"experts with a fixed capacity", fixed_cases(setting)}};
}

}  // namespace symmem::selftest
