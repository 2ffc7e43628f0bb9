#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <symmem/error.hpp>
#include <symmem/types.hpp>

// What the ways of forming a team have in common.
namespace symmem::detail {

/// The name of the step that forms a team, as errors give it.
inline constexpr std::string_view kJoinStep = "forming the group";

/// One rank's wish to meet the others.
struct Meeting {
  /// Ranks with equal keys meet.
  std::string key = {};
  int rank = 0;
  int size = 1;
  /// What the ranks must agree on, in words that follow "rank 0 has": "a world size of 4".
  std::string terms = {};
  Duration timeout = {};
  /// Called every few milliseconds until all have met; may throw to end the wait.
  std::function<void()> while_waiting = {};
  /// The launcher's job, if the ranks are all of its processes.
  std::string job = {};
};

template <class Test>
std::vector<int> ranks_where(int size, Test test) {
  std::vector<int> ranks;
  ranks.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    if (test(rank)) ranks.push_back(rank);
  }
  return ranks;
}

inline std::vector<int> numbers_below(int size) {
  return ranks_where(size, [](int) { return true; });
}

void check_member(int rank, int size);
void check_group_name(const std::string& name);
/// Checks a subgroup's list of ranks, and returns where `rank` is in it.
int place_in_subgroup(std::span<const int> ranks, int rank, int size);

std::string world_size_terms(int size);

/// Blames the first of `absent`, which must not be empty.
Error absence_error(std::span<const int> absent, Duration timeout);
Error death_error(int rank);
Error duplicate_error(int rank);
/// Blames `other`.
Error disagreement_error(int rank, std::string_view terms, int other, std::string_view other_terms);

}  // namespace symmem::detail
