#include "bench/gpu_peers/round_trip.hpp"

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <random>
#include <set>
#include <span>

namespace symmem::bench {
namespace {

constexpr DataType kType = DataType::bfloat16;
constexpr std::size_t kColumns = peers::RoundTrip::kHidden;
constexpr std::size_t kExperts = peers::RoundTrip::kExperts;
constexpr std::size_t kTopK = peers::RoundTrip::kTopK;
constexpr std::size_t kTokenBytes = kColumns * sizeof(BFloat16);

MatrixRef rows_at(std::byte* data, std::size_t rows) {
  return {{data, rows * kColumns, kType}, rows, kColumns};
}

template <class T>
const T* upload(selftest::RankContext& context, const std::vector<T>& values) {
  std::byte* data = context.allocate(values.size() * sizeof(T)).data();
  context.upload(data, std::as_bytes(std::span(values)));
  return reinterpret_cast<const T*>(data);
}

}  // namespace

RoundTripWorkload::RoundTripWorkload(const cli::Trial& trial)
    : Workload(trial),
      exchange_(trial.context.group(),
                {.experts = kExperts,
                 .top_k = kTopK,
                 .hidden = kColumns,
                 .max_tokens = trial.bytes / kTokenBytes},
                trial.context.options()) {
  const Group& group = trial.context.group();
  const std::size_t tokens = trial.bytes / kTokenBytes;
  tokens_ = selftest::generate({kType, tokens * kColumns, trial.bytes, trial.values}, group.rank());

  std::mt19937 random(group.rank());
  std::vector<std::int32_t> experts(kExperts);
  std::iota(experts.begin(), experts.end(), 0);
  std::vector<std::int32_t> ids;
  std::vector<float> sums = selftest::to_floats(tokens_, kType);
  for (std::size_t token = 0; token < tokens; ++token) {
    std::ranges::shuffle(experts, random);
    std::set<std::size_t> visited;
    for (const std::int32_t expert : std::span(experts).first(kTopK)) {
      ids.push_back(expert);
      visited.insert(expert / (kExperts / group.size()));
    }
    const auto copies = static_cast<float>(visited.size());
    for (float& sum : std::span(sums).subspan(token * kColumns, kColumns)) sum *= copies;
  }
  expected_ = selftest::from_floats(sums, kType);
  job_ = {.tokens = static_cast<int>(tokens),
          .input = trial.input,
          .expert_ids = upload(trial.context, ids),
          .weights = upload(trial.context, std::vector<float>(ids.size(), 1)),
          .output = trial.output};

  const std::size_t rows = group.size() * tokens;
  const ExpertBuffers buffers = exchange_.buffers();
  payload_ = {rows_at(trial.input, tokens), rows_at(buffers.payloads[0].data(), rows)};
  routing_ = {.routes = buffers.routes.slice(0, rows * kTopK),
              .weights = buffers.weights.slice(0, rows * kTopK)};
  results_ = rows_at(trial.context.allocate(rows * kTokenBytes).data(), rows);
  output_ = rows_at(trial.output, tokens);
}

void RoundTripWorkload::prepare() const {
  trial().context.fill(trial().output, bytes(), cli::kPoison);
  trial().context.upload(trial().input, tokens_);
}

cli::Ran RoundTripWorkload::call() const {
  dispatch();
  copy(trial().context.group(), payload_.output.array, results_.array, trial().options());
  combine();
  return std::nullopt;
}

std::size_t RoundTripWorkload::count_wrong() const {
  return count_differences(trial().context.download(trial().output, bytes()), expected_);
}

void RoundTripWorkload::dispatch() const {
  const std::size_t choices = job_.tokens * kTopK;
  exchange_.dispatch_fixed({&payload_, 1}, std::span(job_.expert_ids, choices),
                           std::span(job_.weights, choices), routing_, Phase::both,
                           trial().options());
}

void RoundTripWorkload::combine() const {
  exchange_.combine_fixed(results_, routing_, output_, Phase::both, trial().options());
}

}  // namespace symmem::bench
