#include "cli/tune/crossovers.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

namespace symmem::cli {
namespace {

/// What an algorithm must gain to be clearly faster.
constexpr double kMargin = 1.05;

/// Negative if the limits are better than the built-in ones.
double cost_of(const Limits& limits, std::span<const Sample> samples, const Limits& built_in) {
  double cost = 0;
  for (const Sample& sample : samples) {
    const std::size_t chosen = algorithm_at(sample.bytes, limits);
    const std::size_t usual = algorithm_at(sample.bytes, built_in);
    if (chosen != usual) cost += std::log(kMargin * sample.cautious_ratio(chosen, usual));
  }
  return cost;
}

/// The built-in limit comes first, so that it wins a tie.
std::vector<std::size_t> candidates_for(std::size_t built_in, std::span<const Sample> samples) {
  std::vector<std::size_t> limits = {built_in, std::min(built_in, samples.front().bytes / 2)};
  for (const Sample& sample : samples) limits.push_back(sample.bytes);
  return limits;
}

}  // namespace

double Sample::cautious_ratio(std::size_t algorithm, std::size_t other) const {
  if (seconds[algorithm].empty()) return std::numeric_limits<double>::infinity();
  std::vector<double> ratios = seconds[algorithm];
  for (std::size_t round = 0; round < ratios.size(); ++round)
    ratios[round] /= seconds[other][round];
  std::ranges::sort(ratios);
  return ratios[ratios.size() * 3 / 4];
}

std::size_t algorithm_at(std::size_t bytes, const Limits& limits) {
  std::size_t algorithm = 0;
  while (algorithm < limits.size() && bytes > limits[algorithm]) ++algorithm;
  return algorithm;
}

Limits choose_limits(std::span<const Sample> samples, const Limits& built_in) {
  if (samples.empty()) return built_in;
  std::vector<Limits> combinations = {{}};
  for (const std::size_t usual : built_in) {
    std::vector<Limits> longer;
    for (const Limits& start : combinations) {
      for (const std::size_t limit : candidates_for(usual, samples)) {
        longer.emplace_back(start).push_back(limit);
      }
    }
    combinations = longer;
  }
  return std::ranges::min(combinations, {},
                          [&](const Limits& limits) { return cost_of(limits, samples, built_in); });
}

}  // namespace symmem::cli
