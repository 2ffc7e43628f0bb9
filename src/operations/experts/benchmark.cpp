#include <algorithm>
#include <array>
#include <cstdint>
#include <numeric>
#include <random>
#include <span>
#include <vector>

#include <symmem/experts.hpp>

#include "cli/bench/operations.hpp"
#include "operations/experts/reference.hpp"
#include "selftest/case_data.hpp"
#include "support/rounding.hpp"

namespace symmem::cli {
namespace {

using selftest::bytes_of;
using selftest::RoutingModel;

/// What is timed: one half by rank, or a round trip.
enum class Trip : std::uint8_t { dispatch, combine, by_rank, by_expert, packed };

/// Each token takes 8 of 256 experts at random, with weights of 1. The experts change nothing, and
/// the values are small whole numbers, so a token comes back as an exact multiple of itself.
class ExpertWorkload final : public Workload {
 public:
  ExpertWorkload(const Trial& trial, Trip trip)
      : Workload(trial),
        trip_(trip),
        type_(trial.request.type),
        hidden_(trial.request.hidden),
        tokens_(trial.bytes / row_bytes()),
        model_(choose_experts(trial.context.group().size(), tokens_)),
        routes_(model_.routes(rank(), ExpertLayout::by_rank)),
        exchange_(trial.context.group(),
                  {.experts = model_.ranks() * model_.experts_by_rank[0],
                   .top_k = kTopK,
                   .hidden = hidden_,
                   .max_tokens = model_.capacity,
                   .type = type_},
                  trial.context.options()) {
    const std::size_t slots = model_.ranks() * model_.capacity;
    const std::size_t own_experts = model_.experts_by_rank[0];
    ids_ = upload(model_.ids[rank()]);
    weights_ = upload(std::vector<float>(tokens_ * kTopK, 1));
    output_ = allocate_rows(tokens_);
    if (is_by_rank()) {
      const ExpertBuffers buffers = exchange_.buffers();
      arrived_ = {{buffers.payloads[0].data(), slots * hidden_, type_}, slots, hidden_};
      results_ = allocate_rows(slots);
      routing_ = {.routes = buffers.routes, .weights = buffers.weights};
      if (trip == Trip::combine) routing_ = {.routes = upload(routes_)};
    } else {
      results_ = arrived_ =
          allocate_rows(own_experts * std::max<std::size_t>(model_.most_rows(), 1));
      routing_ = {ExpertLayout::by_expert, upload(routes_),
                  upload(std::vector<float>(routes_.size())), upload(model_.counts(rank()))};
    }
  }

  void prepare() const override {
    const selftest::RankContext& context = trial().context;
    context.fill(output_.array.data, bytes(), kPoison);
    context.fill(arrived_.array.data, arrived_.rows * row_bytes(), kPoison);
    upload_repeated(rows_of(rank()), {trial().input, bytes()});
    for (std::size_t sender = 0; is_by_rank() && sender < model_.ranks(); ++sender) {
      auto* first = static_cast<std::byte*>(results_.array.data) + sender * bytes();
      upload_repeated(rows_of(sender), {first, bytes()});
    }
  }

  Ran call() const override {
    const Options options = trial().options();
    const ConstMatrixRef tokens({trial().input, tokens_ * hidden_, type_}, tokens_, hidden_);
    if (trip_ == Trip::packed) {
      exchange_.dispatch(tokens, ids_, arrived_, options);
      exchange_.combine(results_, weights_, output_, options);
      return std::nullopt;
    }
    if (trip_ != Trip::combine) {
      exchange_.dispatch_fixed(std::array{ExpertPayload{tokens, arrived_}}, ids_, weights_,
                               routing_, Phase::both, options);
    }
    if (trip_ != Trip::dispatch) {
      exchange_.combine_fixed(results_, routing_, output_, Phase::both, options);
    }
    return std::nullopt;
  }

  [[nodiscard]] std::size_t count_wrong() const override {
    return trip_ == Trip::dispatch ? count_wrong_arrivals() : count_wrong_sums();
  }

 private:
  static constexpr std::size_t kTopK = 8;
  static constexpr std::size_t kLeastExperts = 256;
  /// Few, so that the reference is cheap at any size; and prime, so that a misplaced row shows.
  static constexpr std::size_t kDistinctTokens = 13;

  static RoutingModel choose_experts(std::size_t ranks, std::size_t tokens) {
    const std::size_t each = detail::divide_up(kLeastExperts, ranks);
    RoutingModel model{std::vector(ranks, each), kTopK, std::max<std::size_t>(tokens, 1)};
    std::vector<std::int64_t> experts(ranks * each);
    std::iota(experts.begin(), experts.end(), 0);
    std::mt19937 random(tokens);
    for (std::size_t sender = 0; sender < ranks; ++sender) {
      std::vector<std::int64_t>& ids = model.ids.emplace_back();
      for (std::size_t token = 0; token < tokens; ++token) {
        std::ranges::sample(experts, std::back_inserter(ids), kTopK, random);
      }
    }
    return model;
  }

  [[nodiscard]] bool is_by_rank() const {
    return trip_ != Trip::by_expert && trip_ != Trip::packed;
  }
  [[nodiscard]] std::size_t rank() const { return trial().context.group().rank(); }
  [[nodiscard]] std::size_t row_bytes() const { return hidden_ * size_of(type_); }

  /// The first few tokens of a rank, which its others repeat.
  [[nodiscard]] std::vector<std::byte> rows_of(std::size_t sender) const {
    return selftest::generate(
        {type_, kDistinctTokens * hidden_, tokens_, selftest::Values::summable},
        static_cast<int>(sender));
  }
  [[nodiscard]] std::span<const std::byte> row(std::span<const std::byte> rows,
                                               std::size_t index) const {
    return rows.subspan(index * row_bytes(), row_bytes());
  }

  [[nodiscard]] MatrixRef allocate_rows(std::size_t rows) const {
    return {{trial().context.allocate(rows * row_bytes()).data(), rows * hidden_, type_},
            rows,
            hidden_};
  }
  template <class T>
  [[nodiscard]] ArrayRef upload(const std::vector<T>& values) const {
    std::byte* data = trial().context.allocate(values.size() * sizeof(T)).data();
    trial().context.upload(data, bytes_of(values));
    return {data, values.size(), *kDataTypeOf<T>};
  }

  [[nodiscard]] std::size_t count_wrong_arrivals() const {
    const selftest::RankContext& context = trial().context;
    std::size_t wrong = selftest::count_differences(
        context.download(routing_.routes.data, bytes_of(routes_).size()), bytes_of(routes_),
        sizeof(std::int32_t));
    const auto arrived = context.download(arrived_.array.data, arrived_.rows * row_bytes());
    for (std::size_t sender = 0; sender < model_.ranks(); ++sender) {
      const std::vector<std::byte> rows = rows_of(sender);
      for (std::size_t token = 0; token < tokens_; ++token) {
        const std::size_t slot = sender * tokens_ + token;
        if (!model_.has_come(routes_, slot)) continue;
        wrong += count_differences(row(arrived, slot), row(rows, token % kDistinctTokens));
      }
    }
    return wrong;
  }

  [[nodiscard]] std::size_t count_wrong_sums() const {
    const auto sums = trial().context.download(output_.array.data, bytes());
    const std::vector<std::byte> rows = rows_of(rank());
    std::size_t wrong = 0;
    for (std::size_t token = 0; token < tokens_; ++token) {
      // A token's ids are in order.
      const auto ids = std::span(model_.ids[rank()]).subspan(token * kTopK, kTopK);
      const auto each = static_cast<std::int64_t>(is_by_rank() ? model_.experts_by_rank[0] : 1);
      float terms = 1;
      for (std::size_t choice = 1; choice < kTopK; ++choice) {
        if (ids[choice] / each != ids[choice - 1] / each) ++terms;
      }
      const auto given = selftest::to_floats(row(rows, token % kDistinctTokens), type_);
      const auto actual = selftest::to_floats(row(sums, token), type_);
      for (std::size_t column = 0; column < hidden_; ++column) {
        if (actual[column] != terms * given[column]) ++wrong;
      }
    }
    return wrong;
  }

  Trip trip_;
  DataType type_;
  std::size_t hidden_;
  std::size_t tokens_;
  RoutingModel model_;
  /// By rank.
  RoutingModel::Routes routes_;
  ExpertExchange exchange_;
  ArrayRef ids_;
  ArrayRef weights_;
  MatrixRef arrived_;
  MatrixRef results_;
  MatrixRef output_;
  Routing routing_;
};

template <Trip kTrip>
Operation expert_benchmark(std::string_view name) {
  return {.name = name,
          .token_workload = [](const Trial& trial) -> std::unique_ptr<Workload> {
            return std::make_unique<ExpertWorkload>(trial, kTrip);
          },
          .last_size = 4 * detail::kMiB};
}

}  // namespace

Operations benchmarks_of_experts() {
  return {expert_benchmark<Trip::dispatch>("moe_dispatch"),
          expert_benchmark<Trip::combine>("moe_combine"),
          expert_benchmark<Trip::by_rank>("moe_by_rank"),
          expert_benchmark<Trip::by_expert>("moe_by_expert"),
          expert_benchmark<Trip::packed>("moe_packed")};
}

}  // namespace symmem::cli
