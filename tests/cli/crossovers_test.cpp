#include "cli/tune/crossovers.hpp"

#include <gtest/gtest.h>

#include <cstddef>
#include <functional>
#include <vector>

namespace symmem::cli {
namespace {

constexpr std::size_t kNoLimit = ~std::size_t{0};
constexpr std::size_t kTestRounds = 8;

/// Sizes from 64 to 4096 bytes. A time of 0 says that the algorithm cannot take the size.
std::vector<Sample> heats_of(const std::function<std::vector<double>(double bytes)>& times) {
  std::vector<Sample> samples;
  for (std::size_t bytes = 64; bytes <= 4096; bytes *= 2) {
    Sample& sample = samples.emplace_back(Sample{bytes});
    for (const double time : times(static_cast<double>(bytes))) {
      sample.seconds.emplace_back(time == 0 ? 0 : kTestRounds, time);
    }
  }
  return samples;
}

TEST(Crossovers, AreFoundFromEitherSide) {
  const auto samples = heats_of([](double n) { return std::vector{4 * n, 380 + 2 * n, 1900 + n}; });
  for (const Limits& built_in : {Limits{0, 0}, {2048, 0}, {64, kNoLimit}, {4096, kNoLimit}}) {
    EXPECT_EQ(choose_limits(samples, built_in), (Limits{128, 1024}));
  }
}

TEST(Crossovers, StayUnlessTheGainIsClearAndSteady) {
  EXPECT_EQ(choose_limits(heats_of([](double) {
                            return std::vector{0.97, 1.0};
                          }),
                          {300}),
            Limits{300});
  auto samples = heats_of([](double) { return std::vector{0.5, 1.0}; });
  EXPECT_EQ(choose_limits(samples, {300}), Limits{4096});
  for (Sample& sample : samples) sample.seconds[0][0] = 50;
  EXPECT_EQ(choose_limits(samples, {300}), Limits{4096}) << "one slow round is no matter";
  for (Sample& sample : samples) sample.seconds[0][1] = sample.seconds[0][2] = 1;
  EXPECT_EQ(choose_limits(samples, {300}), Limits{300});
}

TEST(Crossovers, PassOverALoneWinAmongLosses) {
  const auto samples = heats_of([](double n) { return std::vector{n == 2048 ? 0.8 : 1.3, 1.0}; });
  EXPECT_EQ(choose_limits(samples, {0}), Limits{0});
}

TEST(Crossovers, LeaveSizesAloneThatWereNotMeasured) {
  const auto first_wins = heats_of([](double) { return std::vector{1.0, 2.0}; });
  const auto last_wins = heats_of([](double) { return std::vector{2.0, 1.0}; });
  EXPECT_EQ(choose_limits(first_wins, {kNoLimit}), Limits{kNoLimit});
  EXPECT_EQ(choose_limits(last_wins, {kNoLimit}), Limits{32});
  EXPECT_EQ(choose_limits({}, {300}), Limits{300});
}

TEST(Crossovers, GiveNoAlgorithmASizeThatItCannotTake) {
  const auto samples = heats_of([](double n) { return std::vector{n <= 512 ? 1.0 : 0.0, 2.0}; });
  EXPECT_EQ(choose_limits(samples, {64}), Limits{512});
}

}  // namespace
}  // namespace symmem::cli
