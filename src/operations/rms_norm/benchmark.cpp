#include "operations/rms_norm/benchmark.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <span>

#include "cli/bench/operations.hpp"

namespace symmem::cli {
namespace {

/// Few, so that the reference is cheap at any size; and prime, so that a misplaced row shows.
constexpr std::size_t kDistinctRows = 13;

/// In float32: the ranks' inputs in rank order, and last the residual, as if from a host of its
/// own.
std::vector<float> sum_with_residual(const selftest::Inputs& inputs, const Group& group) {
  std::vector<int> hosts(group.hosts().begin(), group.hosts().end());
  hosts.push_back(std::ranges::max(hosts) + 1);
  std::vector<std::vector<std::byte>> terms;
  for (int source = 0; source <= group.size(); ++source) {
    const auto term = selftest::to_floats(selftest::generate(inputs, source), inputs.type);
    terms.push_back(selftest::from_floats(term, DataType::float32));
  }
  return selftest::to_floats(selftest::reduce(terms, DataType::float32, ReduceOp::sum, hosts),
                             DataType::float32);
}

std::vector<double> normalize(std::span<const float> sums, std::span<const float> weights,
                              double epsilon) {
  std::vector<double> outputs;
  outputs.reserve(sums.size());
  for (; !sums.empty(); sums = sums.subspan(weights.size())) {
    double squares = 0;
    for (const double sum : sums.first(weights.size())) squares += sum * sum;
    const double scale = 1 / std::sqrt(squares / static_cast<double>(weights.size()) + epsilon);
    for (std::size_t column = 0; column < weights.size(); ++column) {
      outputs.push_back(sums[column] * scale * weights[column]);
    }
  }
  return outputs;
}

/// Allows for the squares' sum in float32, and for a peer that also rounds before the weight.
std::size_t count_inexact(std::span<const float> actual, std::span<const double> expected,
                          DataType type, std::size_t columns) {
  constexpr double kLeastFloat16 = 0x1p-24;
  const double last_place = type == DataType::bfloat16  ? 0x1p-7
                            : type == DataType::float16 ? 0x1p-10
                                                        : 0x1p-23;
  const double tolerance = last_place + 0x1p-24 * (static_cast<double>(columns) / 8 + 16);
  std::size_t wrong = 0;
  for (std::size_t index = 0; index < actual.size(); ++index) {
    const double error = std::abs(actual[index] - expected[index]);
    if (!(error <= tolerance * std::abs(expected[index]) + kLeastFloat16)) ++wrong;
  }
  return wrong;
}

}  // namespace

NormWorkload::NormWorkload(const Trial& trial) : Workload(trial) {
  const DataType type = trial.request.type;
  const std::size_t columns = trial.request.hidden;
  const std::size_t count = trial.bytes / size_of(type);
  const Group& group = trial.context.group();
  const auto allocate = [&](std::size_t elements) {
    return ArrayRef(trial.context.allocate(elements * size_of(type)).data(), elements, type);
  };
  input_ = {trial.input, count, type};
  output_ = {trial.output, count, type};
  residual_ = allocate(count);
  const ArrayRef weight = allocate(columns);
  norm_ = {.weight = weight,
           .residual = residual_,
           .residual_output = trial.request.in_place ? residual_ : allocate(count)};

  const auto weights =
      selftest::generate({.type = type, .count = columns, .values = trial.values}, 0);
  trial.context.upload(weight.data, weights);
  const selftest::Inputs rows = {type, std::min(count, kDistinctRows * columns), trial.bytes,
                                 trial.values};
  input_rows_ = selftest::generate(rows, group.rank());
  residual_rows_ = selftest::generate(rows, group.size());
  const std::vector<float> sums = sum_with_residual(rows, group);
  expected_sums_ = selftest::from_floats(sums, type);
  expected_outputs_ = normalize(sums, selftest::to_floats(weights, type), norm_.epsilon);
}

void NormWorkload::prepare() const {
  const selftest::RankContext& context = trial().context;
  context.fill(output_.data, bytes(), kPoison);
  context.fill(norm_.residual_output.data, bytes(), kPoison);
  upload_repeated(input_rows_, {trial().input, bytes()});
  upload_repeated(residual_rows_, {static_cast<std::byte*>(residual_.data), bytes()});
}

Ran NormWorkload::call() const {
  return all_reduce_rms_norm(trial().context.group(), input_, output_, norm_, trial().options());
}

std::size_t NormWorkload::count_wrong() const {
  const DataType type = output_.type;
  const auto sums = trial().context.download(norm_.residual_output.data, bytes());
  const auto outputs = trial().context.download(output_.data, bytes());
  std::size_t wrong = 0;
  for (std::size_t at = 0; at < bytes(); at += expected_sums_.size()) {
    const std::size_t size = std::min(expected_sums_.size(), bytes() - at);
    wrong += count_differences({&sums[at], size}, {expected_sums_.data(), size});
    // Rows that repeat the first ones' bits are as right as those.
    const bool is_repeat =
        at > 0 && wrong == 0 && std::memcmp(&outputs[at], outputs.data(), size) == 0;
    if (is_repeat) continue;
    wrong += count_inexact(selftest::to_floats({&outputs[at], size}, type), expected_outputs_, type,
                           norm_.weight.count);
  }
  return wrong;
}

Operations benchmarks_of_rms_norm() {
  return {{.name = "all_reduce_rms_norm",
           .bus_factor = [](int ranks) { return 2 * all_but_own_part(ranks); },
           .reduces = true,
           .token_workload = make_workload<NormWorkload>}};
}

}  // namespace symmem::cli
