// The arithmetic contract: order, rounding and special values.

#include <cstdint>
#include <limits>

#include "selftest/reference.hpp"
#include "simd/reducer.hpp"

namespace symmem::detail::simd {
namespace {

template <class T>
Bytes to_bytes(const std::vector<T>& values) {
  const auto* first = reinterpret_cast<const std::byte*>(values.data());
  return {first, first + values.size() * sizeof(T)};
}

/// Whether one value from each source gives `result`, in a run with a head, a body and a tail.
template <class T>
testing::AssertionResult folds(const Reducer& reducer, std::initializer_list<T> values, T result) {
  constexpr std::size_t kCount = 333;
  std::vector<Bytes> inputs;
  for (const T value : values) inputs.push_back(to_bytes(std::vector<T>(kCount, value)));
  return reducer.gives(to_bytes(std::vector<T>(kCount, result)), inputs, {.misalignment = 1});
}

SYMMEM_TEST_EVERY_LEVEL(Numbers);

TEST_P(Numbers, SumsGoInSourceOrder) {
  const Reducer sum{GetParam(), DataType::float32, ReduceOp::sum};
  EXPECT_TRUE(folds(sum, {1e8F, 1.0F, -1e8F, 2.0F}, 2.0F));
  EXPECT_TRUE(folds(sum, {-0.0F, -0.0F}, -0.0F));
}

TEST_P(Numbers, SixteenBitFloatsRoundOnceToNearestEven) {
  const Reducer bfloat16{GetParam(), DataType::bfloat16, ReduceOp::sum};
  // 1, plus one, two or three halves of its last place.
  EXPECT_TRUE(folds<std::uint16_t>(bfloat16, {0x3F80, 0x3B80}, 0x3F80));
  EXPECT_TRUE(folds<std::uint16_t>(bfloat16, {0x3F80, 0x3B80, 0x3B80}, 0x3F81));
  EXPECT_TRUE(folds<std::uint16_t>(bfloat16, {0x3F80, 0x3B80, 0x3B80, 0x3B80}, 0x3F82));
  // Two subnormals.
  EXPECT_TRUE(folds<std::uint16_t>(bfloat16, {0x0001, 0x0002}, 0x0003));
  // The sum of the largest float16 overflows, but their average does not.
  EXPECT_TRUE(folds<std::uint16_t>({GetParam(), DataType::float16, ReduceOp::sum}, {0x7BFF, 0x7BFF},
                                   0x7C00));
  EXPECT_TRUE(folds<std::uint16_t>({GetParam(), DataType::float16, ReduceOp::avg}, {0x7BFF, 0x7BFF},
                                   0x7BFF));
}

TEST_P(Numbers, MinAndMaxOrderZerosAndPropagateNan) {
  constexpr std::uint32_t kMinusZero = 0x80000000, kOne = 0x3F800000;
  constexpr std::uint32_t kOddNan = 0xFF800001, kNan = 0x7FFFFFFF;
  for (const auto& [op, zero] : {std::pair{ReduceOp::min, kMinusZero}, {ReduceOp::max, 0}}) {
    const Reducer reducer{GetParam(), DataType::float32, op};
    EXPECT_TRUE(folds(reducer, {0U, kMinusZero}, zero));
    EXPECT_TRUE(folds(reducer, {kMinusZero, 0U}, zero));
    EXPECT_TRUE(folds(reducer, {kOne, kOddNan, kOne}, kNan));
    EXPECT_TRUE(folds(reducer, {kOddNan}, kNan));
  }
}

TEST_P(Numbers, IntegerAverageDividesTheWrappedSumTowardZero) {
  EXPECT_TRUE(folds<std::int8_t>({GetParam(), DataType::int8, ReduceOp::avg}, {100, 101}, -27));
  EXPECT_TRUE(folds<std::uint8_t>({GetParam(), DataType::uint8, ReduceOp::avg}, {255, 255}, 127));
  EXPECT_TRUE(folds<std::int32_t>({GetParam(), DataType::int32, ReduceOp::avg},
                                  {std::numeric_limits<std::int32_t>::max(), 1, 0}, -715827882));
  EXPECT_TRUE(folds<std::int64_t>({GetParam(), DataType::int64, ReduceOp::avg}, {-3, -4}, -3));
}

TEST_P(Numbers, EverySixteenBitValueMatchesTheReference) {
  // Every bit pattern alone, with a near neighbour (ties), and with a far one.
  const auto patterns = [](unsigned factor, unsigned addend) {
    std::vector<std::uint16_t> values(1U << 16);
    for (unsigned i = 0; i < values.size(); ++i)
      values[i] = static_cast<std::uint16_t>(i * factor + addend);
    return to_bytes(values);
  };
  const Bytes all = patterns(1, 0);
  for (const Reducer& reducer : reducers_of(GetParam())) {
    if (size_of(reducer.type) != 2) continue;
    EXPECT_TRUE(reducer.matches_reference({all}));
    EXPECT_TRUE(reducer.matches_reference({all, patterns(1, 1)}));
    EXPECT_TRUE(reducer.matches_reference({all, patterns(40503, 7)}));
  }
}

TEST_P(Numbers, EightBitFloatsRoundOnceAndSaturate) {
  using Byte = std::uint8_t;
  const Reducer e4m3{GetParam(), DataType::float8_e4m3, ReduceOp::sum};
  EXPECT_TRUE(folds<Byte>(e4m3, {0x38, 0x38}, 0x40));        // 1 + 1.
  EXPECT_TRUE(folds<Byte>(e4m3, {0x7E, 0x7E}, 0x7E));        // 448 + 448 stays 448.
  EXPECT_TRUE(folds<Byte>(e4m3, {0xFE, 0xF0}, 0xFE));        // -448 - 128 stays -448.
  EXPECT_TRUE(folds<Byte>(e4m3, {0x7E, 0x7E, 0xFE}, 0x7E));  // Only the result saturates.
  EXPECT_TRUE(folds<Byte>(e4m3, {0xFF, 0x38}, 0x7F));        // NaN.
  EXPECT_TRUE(folds<Byte>(e4m3, {0x01, 0x02}, 0x03));        // Subnormals,
  EXPECT_TRUE(folds<Byte>(e4m3, {0x07, 0x01}, 0x08));        // up to the least normal number.
  EXPECT_TRUE(folds<Byte>(e4m3, {0x80, 0x80}, 0x80));        // -0.
  // 1, plus one, two or three halves of its last place.
  EXPECT_TRUE(folds<Byte>(e4m3, {0x38, 0x18}, 0x38));
  EXPECT_TRUE(folds<Byte>(e4m3, {0x38, 0x18, 0x18}, 0x39));
  EXPECT_TRUE(folds<Byte>(e4m3, {0x38, 0x18, 0x18, 0x18}, 0x3A));

  const Reducer e5m2{GetParam(), DataType::float8_e5m2, ReduceOp::sum};
  EXPECT_TRUE(folds<Byte>(e5m2, {0x3C, 0x3C}, 0x40));  // 1 + 1.
  EXPECT_TRUE(folds<Byte>(e5m2, {0x7B, 0x7B}, 0x7B));  // 57344 + 57344 stays 57344.
  EXPECT_TRUE(folds<Byte>(e5m2, {0xFC, 0x3C}, 0xFB));  // An infinity saturates too,
  EXPECT_TRUE(folds<Byte>(e5m2, {0x7C, 0xFC}, 0x7F));  // but opposite ones give NaN.
  EXPECT_TRUE(folds<Byte>(e5m2, {0xFD, 0x3C}, 0x7F));  // NaN.
  EXPECT_TRUE(folds<Byte>(e5m2, {0x03, 0x01}, 0x04));  // Subnormals.
  EXPECT_TRUE(folds<Byte>(e5m2, {0x3C, 0x30}, 0x3C));  // 1 + 1/8 is a tie.
  EXPECT_TRUE(folds<Byte>(e5m2, {0x3C, 0x30, 0x30}, 0x3D));
}

TEST_P(Numbers, EveryPairOfEightBitFloatsMatchesTheReference) {
  Bytes left;
  Bytes right;
  for (unsigned pair = 0; pair < 1U << 16; ++pair) {
    left.push_back(static_cast<std::byte>(pair >> 8));
    right.push_back(static_cast<std::byte>(pair));
  }
  for (const Reducer& reducer : reducers_of(GetParam())) {
    if (size_of(reducer.type) != 1 || !is_floating(reducer.type)) continue;
    EXPECT_TRUE(reducer.matches_reference({left, right}));
  }
}

}  // namespace
}  // namespace symmem::detail::simd
