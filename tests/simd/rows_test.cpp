// The loops over a model's rows, bit for bit beside scalar ones, which makes all levels agree.

#include <array>
#include <bit>
#include <cmath>

#include "selftest/reference.hpp"
#include "simd/reducer.hpp"

namespace symmem::detail::simd {
namespace {

using selftest::from_floats;
using selftest::to_floats;
using selftest::Values;
using Numbers32 = std::vector<float>;

/// Rows of one type and length, off a line's start and between guards.
struct RowMaker {
  DataType type;
  std::size_t columns;
  Values values;
  std::uint64_t seed = 0;

  struct Row {
    GuardedBytes bytes;
    Numbers32 numbers;
  };

  Row make(DataType as) {
    const Bytes bytes = selftest::generate({as, columns, ++seed, values}, 0);
    return {GuardedBytes(bytes, size_of(as) * (seed % 3)), to_floats(bytes, as)};
  }

  std::vector<Row> make(DataType as, std::size_t count) {
    std::vector<Row> rows;
    while (rows.size() < count) rows.push_back(make(as));
    return rows;
  }
};

std::vector<const std::byte*> addresses_of(std::vector<RowMaker::Row>& rows) {
  std::vector<const std::byte*> addresses;
  addresses.reserve(rows.size());
  for (RowMaker::Row& row : rows) addresses.push_back(row.bytes.data());
  return addresses;
}

Numbers32 sum_of(const std::vector<RowMaker::Row>& rows) {
  Numbers32 sums(rows[0].numbers.size(), -0.0F);
  for (const RowMaker::Row& row : rows) {
    for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += row.numbers[i];
  }
  return sums;
}

/// With every NaN the same.
Bytes bits_of(const Numbers32& numbers) {
  return from_floats(numbers, DataType::float32);
}

template <class Test>
void for_all_rows(const Kernels& level, Test test) {
  for (const DataType type : kModelFloats) {
    for (const std::size_t columns : {1, 31, 32, 75, 1100}) {
      for (const Values values : {Values::ordinary, Values::special}) {
        SCOPED_TRACE(testing::Message() << to_string(type) << " x " << columns);
        RowMaker maker{type, columns, values};
        test(level.rows[static_cast<std::size_t>(type)], maker);
      }
    }
  }
}

SYMMEM_TEST_EVERY_LEVEL(Rows);

TEST_P(Rows, WideSumsAreNotRounded) {
  for_all_rows(*GetParam(), [](const RowLoops& loops, RowMaker& maker) {
    auto sources = maker.make(maker.type, 3);
    auto results = maker.make(DataType::float32, 2);
    const std::array destinations{results[0].bytes.data(), results[1].bytes.data()};
    loops.sum_wide(addresses_of(sources), destinations, maker.columns);
    const Bytes first(destinations[0], destinations[0] + maker.columns * sizeof(float));
    EXPECT_EQ(bits_of(to_floats(first, DataType::float32)), bits_of(sum_of(sources)));
    for (const RowMaker::Row& result : results) EXPECT_TRUE(result.bytes.holds(first));
  });
}

TEST_P(Rows, WeightedSumsGoInOrderAndRoundOnce) {
  for_all_rows(*GetParam(), [](const RowLoops& loops, RowMaker& maker) {
    constexpr std::array kWeights{0.3F, -1.7F, 1.0F, 1e-3F};
    for (const auto& [count, start] : {std::pair{0, 0.0F}, {0, -0.0F}, {1, -0.0F}, {4, 0.0F}}) {
      auto sources = maker.make(maker.type, count);
      Numbers32 sums(maker.columns, start);
      for (int source = 0; source < count; ++source) {
        for (std::size_t i = 0; i < sums.size(); ++i) {
          sums[i] += sources[source].numbers[i] * kWeights[source];
        }
      }
      RowMaker::Row result = maker.make(maker.type);
      loops.sum_weighted(addresses_of(sources), kWeights.data(), start, result.bytes.data(),
                         maker.columns);
      EXPECT_TRUE(result.bytes.holds(from_floats(sums, maker.type)));
    }
  });
}

float sum_of_squares(const Numbers32& numbers) {
  std::array<float, 32> sums{};
  for (std::size_t i = 0; i < numbers.size(); ++i) sums[i % 32] += numbers[i] * numbers[i];
  for (std::size_t half = 16; half != 0; half /= 2) {
    for (std::size_t i = 0; i < half; ++i) sums[i] += sums[i + half];
  }
  return sums[0];
}

/// In place: the output is the first source, and the residual is replaced.
void check_norm(const RowLoops& loops, RowMaker& maker, DataType source_type, std::size_t count,
                DataType weight_type, bool has_residual, bool has_fp8) {
  constexpr float kFp8Factor = 3.1F;
  const float offset = count == 1 ? 0.25F : 0;
  const std::size_t columns = maker.columns;
  auto sources = maker.make(source_type, count);
  RowMaker::Row weight = RowMaker{weight_type, columns, Values::special}.make(weight_type);
  RowMaker::Row residual = maker.make(maker.type);
  RowMaker::Row apart = maker.make(maker.type);
  GuardedBytes& output = source_type == maker.type ? sources[0].bytes : apart.bytes;
  GuardedBytes fp8(Bytes(columns), 1);

  Numbers32 x = sum_of(sources), y(columns), scaled(columns);
  for (std::size_t i = 0; has_residual && i < columns; ++i) x[i] += residual.numbers[i];
  const float factor = 1 / std::sqrt(sum_of_squares(x));
  float largest = 0;
  for (std::size_t i = 0; i < columns; ++i) {
    y[i] = x[i] * factor * (offset == 0 ? weight.numbers[i] : weight.numbers[i] + offset);
    scaled[i] = y[i] * kFp8Factor;
    largest = std::abs(y[i]) > largest ? std::abs(y[i]) : largest;
  }

  Numbers32 kept((columns + kRowStep - 1) / kRowStep * kRowStep, 1e30F);
  const std::vector<const std::byte*> addresses = addresses_of(sources);
  const NormRow row{.sources = addresses,
                    .has_float_sources = source_type == DataType::float32,
                    .ready_columns = columns,
                    .is_on_its_way = false,
                    .lines = has_residual ? Lines::taken : Lines::shared,
                    .columns = columns,
                    .kept = kept.data(),
                    .residual = has_residual ? residual.bytes.data() : nullptr,
                    .weight = weight.bytes.data(),
                    .has_float_weight = weight_type == DataType::float32,
                    .weight_offset = offset,
                    .output = output.data(),
                    .residual_output = residual.bytes.data(),
                    .keeps_result = has_fp8};
  EXPECT_EQ(bits_of({loops.keep_sum(row)}), bits_of({sum_of_squares(x)}));
  loops.write_norm(row, factor);
  EXPECT_TRUE(residual.bytes.holds(from_floats(x, maker.type)));
  const Bytes written(output.data(), output.data() + columns * size_of(maker.type));
  EXPECT_TRUE(output.holds(written));
  // A NaN that comes of the weight may keep its payload.
  EXPECT_EQ(from_floats(to_floats(written, maker.type), maker.type), from_floats(y, maker.type));
  if (!has_fp8) return;
  EXPECT_EQ(loops.largest_magnitude(kept.data(), columns), largest);
  loops.write_fp8(kept.data(), kFp8Factor, fp8.data(), columns);
  EXPECT_TRUE(fp8.holds(from_floats(scaled, DataType::float8_e4m3)));
}

TEST_P(Rows, TheNormAddsItsSquaresInOneOrder) {
  for_all_rows(*GetParam(), [](const RowLoops& loops, RowMaker& maker) {
    for (const bool has_fp8 : {false, true}) {
      check_norm(loops, maker, maker.type, 1, maker.type, false, has_fp8);
      check_norm(loops, maker, maker.type, 2, maker.type, true, has_fp8);
      check_norm(loops, maker, maker.type, 5, DataType::float32, true, has_fp8);
      check_norm(loops, maker, DataType::float32, 1, maker.type, true, has_fp8);
    }
  });
}

TEST_P(Rows, Fp8RoundsEveryTieAndItsNeighbours) {
  Numbers32 values;
  for (std::uint32_t upper = 0; upper < 1U << 13; ++upper) {
    for (const std::uint32_t step : {~0U, 0U, 1U}) {
      values.push_back(std::bit_cast<float>((upper << 19) + step));
    }
  }
  GuardedBytes fp8(Bytes(values.size()), 0);
  GetParam()->rows[static_cast<std::size_t>(DataType::float32)].write_fp8(
      values.data(), 1, fp8.data(), values.size());
  EXPECT_TRUE(fp8.holds(from_floats(values, DataType::float8_e4m3)));
}

}  // namespace
}  // namespace symmem::detail::simd
