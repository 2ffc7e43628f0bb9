#pragma once

#include <cstddef>
#include <cstdint>
#include <random>
#include <vector>

#include "selftest/family.hpp"

namespace symmem::selftest {

/// Now and then none.
inline std::int64_t choose_expert(std::mt19937_64& random, std::size_t experts) {
  return random() % 7 == 0 ? -1 : static_cast<std::int64_t>(random() % experts);
}

/// Rank 0 has the most, and rank 2 none.
inline std::size_t tokens_on(std::size_t rank, std::size_t most) {
  return rank == 2 ? 0 : most / (1 + rank % 3);
}

inline void give_ids(Operand& operand, const std::vector<std::int64_t>& ids) {
  const std::vector<std::int32_t> narrow_ids(ids.begin(), ids.end());
  operand.give(
      0, size_of(operand.type) == sizeof(std::int32_t) ? bytes_of(narrow_ids) : bytes_of(ids));
}

/// Collective.
TestCases fixed_cases(const Setting& setting);

}  // namespace symmem::selftest
