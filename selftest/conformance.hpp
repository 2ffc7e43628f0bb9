#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include <symmem/group.hpp>

// The one conformance suite, behind both `symmem check` and the tests.
namespace symmem::selftest {

enum class Depth : std::uint8_t {
  /// A few hundred launches: for processes that share a GPU, where each takes milliseconds.
  quick,
  full,
};

/// One section's outcome on one rank. Names and case counts are the same on every rank.
struct SectionResult {
  std::string name;
  std::size_t cases = 0;
  /// For each case that was wrong on this rank, what it was and what differed.
  std::vector<std::string> wrong = {};
};

/// Collective. Runs every section that applies to the group, and calls `on_section` after each.
/// A wrong result is recorded and the suite goes on; an Error from the library ends it.
/// It frees its memory on return, so threads that share a GPU should run no collective after it.
std::vector<SectionResult> run_conformance(
    const Group& group, Depth depth,
    const std::function<void(const SectionResult&)>& on_section = {});

}  // namespace symmem::selftest
