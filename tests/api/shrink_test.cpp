#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <thread>
#include <vector>

#include "api/fixture.hpp"

namespace symmem::testing {
namespace {

SYMMEM_API_SUITE(Shrinking, !setup.is_time_sliced());
SYMMEM_API_SUITE(ShrinkingProcesses, setup.in_processes());
SYMMEM_API_SUITE(HostShrinking, !setup.on_gpu());

std::vector<int> members_of(const Group& group) {
  return {group.global_ranks().begin(), group.global_ranks().end()};
}

TEST_P(Shrinking, EndsThePeersWaitsAndLeavesOutARankThatHasClosed) {
  run(3, [](const Member& member, RankContext& context) {
    const Group& group = context.group();
    const Window<Word> window = make_window(context, 1);
    member.meet();
    if (member.is(1)) {
      group.close();
      EXPECT_TRUE(rejects([&] { static_cast<void>(group.shrink()); }, {"shrink", "closed"}));
      return;
    }
    if (member.is(2)) {
      EXPECT_TRUE(fails(context, [&] { window.wait(0, 0, context.options()); },
                        {ErrorCode::aborted, 0, {"shrinking"}}));
    }
    EXPECT_TRUE(rejects([&] { static_cast<void>(group.shrink(Duration(0))); }, {"patience"}));
    const Group smaller = group.shrink();
    EXPECT_EQ(members_of(smaller), (std::vector{0, 2}));
    EXPECT_EQ(smaller.backend(),
              group.backend() == Backend::nvshmem ? Backend::cuda : group.backend());
    expect_working(smaller);
  });
}

TEST_P(Shrinking, LeavesOutARankThatHangsAndTellsItSo) {
  run(3, [](const Member& member, RankContext& context) {
    const Group& group = context.group();
    if (!member.is(0)) {
      const Group smaller = group.shrink(5 * kBriefly);
      EXPECT_EQ(members_of(smaller), (std::vector{1, 2}));
      expect_working(smaller);
    }
    member.meet();
    for (int attempt = 0; member.is(0) && attempt < 2; ++attempt) {
      EXPECT_TRUE(raises([&] { static_cast<void>(group.shrink()); },
                         {ErrorCode::timeout, 0, {"shrink", "without it"}}));
    }
  });
}

TEST_P(HostShrinking, KeepsAllRanksAfterAMismatchHoweverOften) {
  start(5, [](const Member& member) {
    Group group = member.join();
    for (int turn = 0; turn < 20; ++turn) {
      Words values(member.is(turn % 5) ? 1 : 2);
      EXPECT_TRUE(raises([&] { all_reduce(group, values, values); }, {ErrorCode::mismatch}));
      group = group.shrink();
      ASSERT_EQ(members_of(group), (std::vector{0, 1, 2, 3, 4}));
    }
    expect_working(group);
  });
}

TEST_P(HostShrinking, WorksWithTheMostRanks) {
  start(most_ranks(), [](const Member& member) {
    const Group group = member.join();
    if (member.number() % 3 == 0) return;
    const Group smaller = group.shrink();
    EXPECT_EQ(smaller.size(), member.size() / 3 * 2);
    EXPECT_EQ(smaller.global_ranks()[smaller.rank()], member.number());
    barrier(smaller);
  });
}

TEST_P(HostShrinking, IsEndedByClosing) {
  run(2, [](const Member& member, RankContext& context) {
    if (member.is(1)) return;
    const std::jthread closer([&] {
      sleep_ms(20);
      context.group().close();
    });
    EXPECT_TRUE(rejects([&] { static_cast<void>(context.group().shrink()); }, {"closed"}));
  });
}

// Rank 1 answers the roll call and is stopped, so that its peers begin a group with it. The kill
// runs put the second death at random moments.
TEST_P(ShrinkingProcesses, AgreeThoughASecondRankDiesMeanwhile) {
  const Shared<std::atomic<pid_t>> second;
  const auto body = [&](const Member& member) {
    const Group group = member.join();
    if (member.is(1)) *second = ::getpid();
    member.meet();
    if (member.is(0)) member.die();
    std::jthread killer;
    if (member.is(2)) {
      sleep_ms(200);
      ::kill(*second, SIGSTOP);
      killer = std::jthread([&] {
        sleep_ms(200);
        ::kill(*second, SIGKILL);
      });
    }
    const Group smaller = group.shrink();
    EXPECT_EQ(members_of(smaller), (std::vector{2, 3}));
    expect_working(smaller);
  };
  start(4, body, {.dies_by_signal = {{0, SIGKILL}, {1, SIGKILL}}});
}

}  // namespace
}  // namespace symmem::testing
