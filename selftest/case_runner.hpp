#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "selftest/case_data.hpp"
#include "selftest/conformance.hpp"

namespace symmem::selftest {

/// A case that can be set up any number of times, on fresh input. Its operands' sizes and its
/// call's arguments do not depend on the seed, so that one captured graph serves every data.
struct TestCase {
  std::string description;
  std::function<void(CaseData&)> set_up;
  Algorithm algorithm = Algorithm::automatic;
  int max_blocks = 0;
  /// Whether a GPU also replays it as a graph.
  bool is_replayed = false;
};

using TestCases = std::vector<TestCase>;

/// The memory on which one rank runs test cases, one at a time.
class CaseRunner {
 public:
  /// Collective. A data may have `capacity` bytes of each kind of memory.
  CaseRunner(RankContext& context, std::size_t capacity);

  /// An empty data with the next seed. All ranks must ask equally often.
  [[nodiscard]] CaseData next_data() { return {*context_, symmetric_, ordinary_, ++seed_}; }

  /// Collective. Also checks which algorithm the call says it used.
  [[nodiscard]] Verdict run(const TestCase& test);
  /// Collective. Records the call without running it.
  [[nodiscard]] Graph capture(const TestCase& test);
  [[nodiscard]] Verdict replay(const TestCase& test, Graph graph);

 private:
  [[nodiscard]] Options options_for(const TestCase& test) const;

  RankContext* context_;
  Window<std::byte> symmetric_;
  std::span<std::byte> ordinary_;
  std::uint64_t seed_ = 0;
};

/// The capacity that run_cases() gives: room for operands that take several rounds of staging.
std::size_t case_capacity(Device device, Depth depth) noexcept;

/// Collective. No barrier parts the cases: a rank overwrites its operands as soon as its own call
/// is complete.
void run_cases(RankContext& context, Depth depth, const TestCases& cases, SectionResult& section);

}  // namespace symmem::selftest
