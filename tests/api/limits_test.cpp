// The limits that the manual states: the last value works, and the next is refused.

#include <cstdlib>
#include <string>
#include <vector>

#include "api/fixture.hpp"
#include "harness/shared_store.hpp"

namespace symmem::testing {
namespace {

SYMMEM_API_SUITE(Limits, !setup.on_gpu());

// Alone, with ten minutes to wait: a refusal that needed the peers would meet the watchdog.
TEST(Alone, ARankOfTooManyIsRefusedAtOnce) {
  SharedStore store;
  run_ranks(Hosting::processes, 1, [&](const Rank&) {
    ::setenv("SYMMEM_WORLD_SIZE", "73", 1);
    ::setenv("SYMMEM_TIMEOUT", "10min", 1);
    EXPECT_TRUE(rejects([] { Group::from_environment(); }, {"1 to 72", "73"}));
    EXPECT_TRUE(rejects([&] { Group::from_store(store, 0, 70000); }, {"1 to 72", "70000"}));
    EXPECT_TRUE(rejects([] { ThreadWorld{73}; }, {"1 to 72", "73"}));
  });
}

TEST_P(Limits, OnLanesChannelsAndNamesAreExact) {
  start(2, [](const Member& member) {
    EXPECT_TRUE(rejects([&] { member.join({.lanes = 65}); }, {"1 to 64", "65"}));
    EXPECT_TRUE(rejects([&] { member.join({.signal_pad_bytes = 1024 * kMiB + 4}); }, {"1 GiB"}));
    EXPECT_TRUE(rejects([&] { member.join({.name = std::string(1025, 'n')}); }, {"1024", "1025"}));

    const Group group =
        member.join({.lanes = 64, .signal_pad_bytes = 80, .name = std::string(1024, 'n')});
    barrier(group, {.lane = 63});
    EXPECT_TRUE(rejects([&] { barrier(group, {.lane = 64}); }, {"0 to 63"}));
    const Window<Word> window = group.rendezvous(group.allocate<Word>(1));
    window.barrier(9);
    EXPECT_TRUE(rejects([&] { window.barrier(10); }, {"0 to 9", "signal_pad_bytes"}));
  });
}

TEST_P(Limits, OnSizesAndMessagesRefuseBeforeAnyAccess) {
  run(2, [](const Member& member, RankContext& context) {
    const Group& group = context.group();
    Word word = 5;
    const ArrayRef endless(&word, (std::size_t{1} << 48) + 1, DataType::uint8);
    const std::vector<std::string> mentions = {"281474976710657", "2^48"};
    EXPECT_TRUE(rejects([&] { all_reduce(group, endless, endless); }, mentions));
    EXPECT_TRUE(rejects([&] { send(group, endless, member.next()); }, mentions));
    EXPECT_TRUE(rejects([&] { receive(group, endless, member.next()); }, mentions));
    EXPECT_TRUE(
        raises([&] { allocate(context, std::size_t{1} << 60); }, {ErrorCode::out_of_memory}));
    EXPECT_EQ(word, 5);
    expect_working(context);
  });
}

TEST_P(Limits, OnColumnsAndExpertsAreExact) {
  run(2, [](const Member&, RankContext& context) {
    const auto normalise = [&](std::size_t columns) {
      const std::vector<float> weight(columns, 3);
      std::vector<float> row(columns, 2);
      all_reduce_rms_norm(context.group(), row, row, {.weight = weight, .epsilon = 0});
      EXPECT_EQ(row, weight);
    };
    normalise(32'768);
    EXPECT_TRUE(rejects([&] { normalise(32'769); }, {"32769", "1 to 32768"}));

    const auto prepare = [&](std::size_t experts) {
      ExpertExchange(context.group(),
                     {.experts = experts, .top_k = 1, .hidden = 4, .max_tokens = 1});
    };
    prepare(4096);
    EXPECT_TRUE(rejects([&] { prepare(4098); }, {"4098", "up to 4096"}));
  });
}

}  // namespace
}  // namespace symmem::testing
