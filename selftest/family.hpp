#pragma once

#include <array>
#include <cstddef>
#include <vector>

#include <symmem/device/operations.hpp>

#include "exec/limits.hpp"
#include "selftest/case_runner.hpp"
#include "support/errors.hpp"

// What a family's src/operations/FAMILY/selftest.cpp is given, and what it must define.
namespace symmem::selftest {

using detail::concat;

struct Setting {
  Setting(RankContext& rank_context, Depth depth)
      : context(rank_context), is_quick(depth == Depth::quick) {}

  RankContext& context;
  bool is_quick;
  std::size_t ranks = context.group().size();
  /// An operand of more bytes than this is staged in several rounds.
  std::size_t staging = detail::staging_bytes(context.group().device());
  /// The bytes that a case may have of each of its two largest operands.
  std::size_t capacity = std::max(8 * detail::kMiB, is_quick ? staging : 4 * staging);
};

struct Section {
  const char* name;
  TestCases cases;
  /// Whether its graphs are replayed twenty times, and not just twice.
  bool is_replayed_often = false;
  /// Whether its calls pair the ranks' operands by their offset in a window.
  bool needs_equal_offsets = false;
};

using Sections = std::vector<Section>;

/// Collective. Even a quick setting's cases launch every kernel of the family.
#define SYMMEM_DECLARE_FAMILY(family, ...) Sections test_##family(const Setting& setting);
SYMMEM_OPERATIONS(SYMMEM_DECLARE_FAMILY)
#undef SYMMEM_DECLARE_FAMILY

inline constexpr std::array kForcedAlgorithms = {Algorithm::packet, Algorithm::one_shot,
                                                 Algorithm::two_shot, Algorithm::staged};

/// The size up to which the packet algorithm can be forced in any group.
inline constexpr std::size_t kPacketBytes = 64 * detail::kKiB;

/// One type of each width that the loops see.
inline constexpr std::array kWidths = {DataType::uint8, DataType::bfloat16, DataType::float32,
                                       DataType::float64};

template <class Choices>
auto rotate(const Choices& choices, std::size_t turn) {
  return choices[turn % choices.size()];
}

}  // namespace symmem::selftest
