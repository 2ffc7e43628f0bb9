#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "selftest/case_data.hpp"
#include "selftest/conformance.hpp"

namespace symmem::selftest {

/// A case that can be set up any number of times, on fresh input. Its operands' sizes and its
/// call's arguments do not depend on the seed, so that one captured graph serves every run.
struct TestCase {
  std::string description;
  std::function<void(CaseData&)> set_up;
  Algorithm algorithm = Algorithm::automatic;
  int max_blocks = 0;
  /// Whether a GPU also replays it as a graph.
  bool is_replayed = false;
  /// Whether the CPU reads its sizes across hosts, where it then cannot be captured.
  bool has_counts = false;
  Arrangement arrangement = Arrangement::alike;
};

using TestCases = std::vector<TestCase>;

std::string describe(const TestCase& test);

/// The memory on which one rank runs test cases, one at a time. All ranks must set up equally many:
/// that is how they agree on the seed.
class CaseRunner {
 public:
  /// Collective. A case's two largest operands may have `capacity` bytes each.
  CaseRunner(RankContext& context, std::size_t capacity, int lane = 0);

  /// No operands yet, and the next seed.
  [[nodiscard]] CaseData next_data(Arrangement arrangement = Arrangement::alike) {
    return {*context_, regions_, ++seed_, arrangement};
  }
  /// Sets the case up and writes its operands.
  [[nodiscard]] CaseData load(const TestCase& test);

  /// Collective. Also checks which algorithm the call says it used.
  [[nodiscard]] Verdict run(const TestCase& test);
  /// Records the call without running it.
  [[nodiscard]] Graph capture(const TestCase& test);
  /// Collective.
  [[nodiscard]] Verdict replay(const TestCase& test, const Graph& graph);

 private:
  [[nodiscard]] CaseData set_up(const TestCase& test);

  RankContext* context_;
  Regions regions_;
  int lane_;
  std::uint64_t seed_ = 0;
};

}  // namespace symmem::selftest
