#pragma once

#include <cstddef>
#include <span>
#include <vector>

// From times to thresholds. Algorithms are numbered in the order in which growing sizes take them,
// and `limits[i]` is the largest size that algorithm i takes; the last has no limit.
namespace symmem::cli {

using Limits = std::vector<std::size_t>;

/// The algorithms' times at one size.
struct Sample {
  std::size_t bytes = 0;
  /// By algorithm, then by round; none for one that cannot take this size. In a round, each ran
  /// once.
  std::vector<std::vector<double>> seconds = {};

  /// The algorithm's time over the other's, which three rounds in four did not exceed.
  [[nodiscard]] double cautious_ratio(std::size_t algorithm, std::size_t other) const;
};

std::size_t algorithm_at(std::size_t bytes, const Limits& limits);

/// The limits that do best over all samples, whose sizes double. An algorithm takes a size from the
/// built-in one only if it is clearly faster, and sizes that were not measured change hands only
/// where the order of algorithms forces them to.
Limits choose_limits(std::span<const Sample> samples, const Limits& built_in);

}  // namespace symmem::cli
