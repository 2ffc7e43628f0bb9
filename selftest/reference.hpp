#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <symmem/types.hpp>

#include "support/arithmetic.hpp"

// What a reduction must give, bit for bit, as plain scalar loops that share no code with the
// library; and inputs to try it on.
namespace symmem::selftest {

inline constexpr auto kDataTypes = [] {
  std::array<DataType, detail::kTypeCount> types{};
  for (std::size_t row = 0; row < types.size(); ++row) types[row] = detail::kTypes[row].type;
  return types;
}();
using detail::has_operator;
using detail::kReduceOps;

enum class Values : std::uint8_t {
  /// Finite, and of mixed sign and magnitude, so that a sum depends on its order.
  ordinary,
  /// Also subnormals, signed zeros, infinities, NaNs and the integers' extremes.
  special,
  /// Floats are whole numbers up to 3 in magnitude: any order of summing gives the same bits.
  summable,
};

/// The elements that each rank contributes to one call.
struct Inputs {
  DataType type = DataType::float32;
  std::size_t count = 0;
  std::uint64_t seed = 0;
  Values values = Values::ordinary;
};

/// One rank's elements. An element depends on the seed, the rank and its index, not on the count.
std::vector<std::byte> generate(const Inputs& inputs, int rank);

/// Combines equally long arrays in their order. Narrow floats accumulate in float32 and round once,
/// after avg has divided. Integers wrap, and their avg rounds toward zero. min and max propagate
/// NaN and put -0 below +0. 8-bit floats saturate, and bools add with "or". A NaN result has sign 0
/// and every other bit 1. Given each array's host, it combines those of each host first, and then
/// the hosts' totals.
std::vector<std::byte> reduce(std::span<const std::vector<std::byte>> ranks, DataType type,
                              ReduceOp op, std::span<const int> hosts = {});

/// reduce() of what generate() gives ranks on those hosts.
std::vector<std::byte> expected_reduction(const Inputs& inputs, std::span<const int> hosts,
                                          ReduceOp op);

/// How many elements of two equally long arrays differ in any bit.
std::size_t count_differences(std::span<const std::byte> actual,
                              std::span<const std::byte> expected, std::size_t element_size);

/// Between float and a floating type that is no wider, rounding to nearest even.
std::vector<float> to_floats(std::span<const std::byte> elements, DataType type);
std::vector<std::byte> from_floats(std::span<const float> values, DataType type);

}  // namespace symmem::selftest
