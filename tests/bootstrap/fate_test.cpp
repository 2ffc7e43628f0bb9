#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <tuple>

#include "bootstrap/teams.hpp"
#include "harness/system.hpp"

namespace symmem::testing {
namespace {

using Fate = TeamTest;
using Death = TeamTest;
INSTANTIATE_TEST_SUITE_P(, Fate, ::testing::Values(Way::sockets, Way::threads), TeamTest::name_of);
INSTANTIATE_TEST_SUITE_P(, Death, ::testing::Values(Way::sockets), TeamTest::name_of);

TEST_P(Fate, ARankThatLeavesEndsTheOthersStep) {
  run(3, [](const Rank& rank, Team& team) {
    if (rank.is(2)) {
      sleep_ms(20);
      team.leave();
      team.leave();
      return;
    }
    EXPECT_TRUE(raises([&] { gather(team); }, {ErrorCode::peer_lost, 2, {"has left"}}));
    EXPECT_TRUE(team.is_gone(2));
    EXPECT_FALSE(team.failure_of(2).has_value());
  });
}

TEST_P(Fate, ARankMayLeaveAsSoonAsItsStepReturns) {
  start(4, [&](const Rank& rank) {
    for (int round = 0; round < 30; ++round) expect_working(*join(rank));
  });
}

TEST_P(Fate, TheFirstAnnouncedFailureReachesAll) {
  run(3, [](const Rank& rank, Team& team) {
    const ExpectedError first = {ErrorCode::aborted, 1, {"the first"}};
    if (rank.is(2)) {
      wait_until([&] { return team.is_gone(1); });
    } else {
      const std::jthread announcer([&] {
        if (!rank.is(1)) return;
        sleep_ms(20);
        team.announce_failure({ErrorCode::aborted, "the first" + std::string(5000, '.'), 1});
        team.announce_failure({ErrorCode::system, "the second"});
      });
      EXPECT_TRUE(raises([&] { gather(team); }, first));
    }
    EXPECT_TRUE(matches(team.why_gone(1), first));
    expect_working(*team.subteam(std::array{0, 1, 2}, kPatience));
  });
}

TEST_P(Fate, NotesStartAsZeroAndAreShared) {
  run(3, [](const Rank& rank, Team& team) {
    const std::span own(team.notes(rank.number()), Team::kNoteBytes);
    EXPECT_EQ(std::ranges::count(own, std::byte{0}), Team::kNoteBytes);
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(own.data()) % 64, 0);
    std::ranges::fill(own, static_cast<std::byte>(rank.number() + 1));
    gather(team);
    for (int peer = 0; peer < 3; ++peer) {
      const std::span theirs(team.notes(peer), Team::kNoteBytes);
      EXPECT_EQ(std::ranges::count(theirs, static_cast<std::byte>(peer + 1)), Team::kNoteBytes);
      EXPECT_FALSE(team.is_gone(peer));
    }
  });
}

TEST_P(Fate, TheWatcherTicksUntilLeaveAndMayFailTheRank) {
  run(2, [](const Rank& rank, Team& team) {
    std::atomic<int> ticks = 0;
    team.watch([&] {
      if (++ticks == 2 && rank.is(0)) throw Error(ErrorCode::system, "from the watcher");
    });
    wait_until([&] { return ticks > 2 && team.is_gone(0); });
    EXPECT_TRUE(matches(team.why_gone(0), {ErrorCode::system, {}, {"from the watcher"}}));
    team.leave();
    const int at_leave = ticks;
    sleep_ms(50);
    EXPECT_EQ(ticks, at_leave);
  });
}

enum class Moment : std::uint8_t { before_the_step, between_rounds, after_the_last_round };

/// Rank 1 of 4 dies. The others raise, and go on in a subteam.
void die_or_survive(const Rank& rank, Team& team, Moment moment) {
  const auto pass = [&](Moment now) {
    if (rank.is(1) && now == moment) rank.die();
  };
  const auto body = [&](Step& step) {
    step.gather({});
    pass(Moment::between_rounds);
    step.gather({std::string(1 << 20, 'x')});  // More than a dead rank's socket will take.
    pass(Moment::after_the_last_round);
  };
  rank.meet();
  pass(Moment::before_the_step);
  EXPECT_TRUE(raises([&] { team.run_step("trial", {kPatience}, body); },
                     {ErrorCode::peer_lost, 1, {"trial", "rank 1 has died"}}));
  EXPECT_TRUE(rank.follows_death_promptly());
  EXPECT_TRUE(raises(
      [&] {
        std::ignore = team.subteam(std::array{3, 2, 1, 0}, kPatience);
      },
      {ErrorCode::peer_lost, 2, {"rank 1 of the parent"}}));
  expect_working(*team.subteam(std::array{0, 2, 3}, kPatience));
}

constexpr std::array kMoments = {Moment::before_the_step, Moment::between_rounds,
                                 Moment::after_the_last_round};

TEST_P(Death, IsNamedAtOnceAndSurvivorsGoOn) {
  for (const Moment moment : kMoments) {
    SCOPED_TRACE(static_cast<int>(moment));
    const auto body = [&](const Rank& rank, Team& team) { die_or_survive(rank, team, moment); };
    run(4, body, with_death_of(1));
  }
}

TEST_P(Death, IsSeenThoughForkedWorkersHoldTheSockets) {
  if (!has_robust_mutexes()) GTEST_SKIP() << "this kernel or emulator has no robust mutexes";
  for (const Moment moment : kMoments) {
    SCOPED_TRACE(static_cast<int>(moment));
    const auto body = [&](const Rank& rank, Team& team) {
      if (rank.is(1)) fork_idle_worker();
      die_or_survive(rank, team, moment);
    };
    run(4, body, with_death_of(1));
  }
}

TEST_P(Death, IsSeenOutsideStepsAndIncludesAnExitWithoutLeaving) {
  run(2, [](const Rank& rank, Team& team) {
    rank.meet();
    if (rank.is(0)) ::_exit(EXIT_SUCCESS);
    wait_until([&] { return team.is_gone(0); });
    EXPECT_TRUE(matches(team.why_gone(0), {ErrorCode::peer_lost, 0, {"without closing"}}));
    ::_exit(EXIT_SUCCESS);
  });
}

TEST_P(Death, OfAForkedChildLeavesItsParentInTheTeam) {
  start(2, [&](const Rank& rank) {
    auto team = join(rank);
    run_processes(1, [&](int) {
      EXPECT_TRUE(rejects([&] { gather(*team); }, {"forked"}));
      team->announce_failure({ErrorCode::aborted, "from the child"});
      team.reset();
    });
    sleep_ms(50);  // Two turns of the monitors.
    expect_working(*team);
  });
}

TEST_P(Death, IsNotInferredFromAStop) {
  const Shared<std::atomic<pid_t>> stopped;
  run(2, [&](const Rank& rank, Team& team) {
    if (rank.is(0)) *stopped = ::getpid();
    rank.meet();
    std::jthread waker;
    if (rank.is(1)) {
      ::kill(*stopped, SIGSTOP);
      waker = std::jthread([&] {
        sleep_ms(200);
        ::kill(*stopped, SIGCONT);
      });
    }
    EXPECT_NO_THROW(expect_working(team));
    EXPECT_FALSE(team.is_gone(0));
  });
}

}  // namespace
}  // namespace symmem::testing
