#include <gtest/gtest.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <fstream>
#include <random>
#include <tuple>
#include <vector>

#include <symmem/device/config.hpp>

#include "bootstrap/teams.hpp"
#include "harness/system.hpp"
#include "support/errors.hpp"

namespace symmem::testing {
namespace {

using detail::concat;

using Forming = TeamTest;
using FormingProcesses = TeamTest;
INSTANTIATE_TEST_SUITE_P(, Forming, ::testing::Values(Way::sockets, Way::store, Way::threads),
                         TeamTest::name_of);
INSTANTIATE_TEST_SUITE_P(, FormingProcesses, ::testing::Values(Way::sockets, Way::store),
                         TeamTest::name_of);

TEST_P(Forming, WorksFromOneRankToTheMost) {
  for (const int size : {1, 2, 5, most_ranks()}) {
    run(size, [&](const Rank& rank, Team& team) {
      EXPECT_EQ(team.rank(), rank.number());
      EXPECT_EQ(team.size(), size);
      EXPECT_EQ(team.global_ranks().back(), size - 1);
      EXPECT_EQ(team.is_threads(), GetParam() == Way::threads);
      expect_working(team);
    });
  }
}

TEST_P(Forming, RepeatsUnderOneNameAndLeaksNothing) {
  start(4, [&](const Rank& rank) {
    std::minstd_rand random(rank.number() + 1);
    const auto kept = join(rank);
    rank.meet();
    const std::array before = {count_descriptors(), count_shared_mappings()};
    rank.meet();
    for (int round = 0; round < 25; ++round) {
      sleep_ms(static_cast<int>(random() % 3));
      expect_working(*join(rank), concat(round));
    }
    rank.meet();
    // Threads that count at the same moment would see each other's descriptors.
    if (GetParam() != Way::threads) {
      EXPECT_EQ((std::array{count_descriptors(), count_shared_mappings()}), before);
    }
    expect_working(*kept);
  });
}

TEST_P(Forming, KeepsTeamsOfDifferentNamesApart) {
  start(2, [&](const Rank& rank) {
    const auto form = [&](const std::string& name) {
      // join() sets variables, which two threads must not do at once.
      const auto team = GetParam() == Way::sockets ? Team::from_environment({kPatience, name})
                                                   : join(rank, {kPatience, name});
      expect_working(*team, name);
    };
    const std::jthread other([&] { run_reporting_exceptions([&](int) { form("left"); }, 0); });
    form("right");
  });
}

TEST_P(Forming, NamesTheAbsentAndWorksAtTheNextAttempt) {
  start(4, [&](const Rank& rank) {
    if (rank.number() < 2) {
      EXPECT_TRUE(raises([&] { join(rank, {2 * kBriefly}); },
                         {ErrorCode::timeout, 2, {"ranks 2, 3", "400 ms", "SYMMEM_TIMEOUT"}}));
    }
    rank.meet();
    expect_working(*join(rank));
  });
}

TEST_P(Forming, TwoClaimsToOneRankFailAll) {
  start(3, [&](const Rank& rank) {
    rank.meet();
    EXPECT_TRUE(raises([&] { join_as(std::min(rank.number(), 1), 3, {kPatience}); },
                       {ErrorCode::mismatch, 1, {"claimed twice"}}));
    rank.meet();
    expect_working(*join(rank));
  });
}

TEST_P(Forming, RefusesARankOutsideTheTeam) {
  start(1, [&](const Rank&) {
    EXPECT_TRUE(rejects([&] { join_as(-1, 1, {kBriefly}); }, {"-1"}));
    EXPECT_TRUE(rejects([&] { join_as(1, 1, {kBriefly}); }, {"1"}));
    EXPECT_TRUE(rejects([] { Team::make_hub(0); }, {"1 to 72"}));
    EXPECT_TRUE(rejects([] { Team::make_hub(kMaxRanks + 1); }, {"1 to 72"}));
  });
}

TEST_P(FormingProcesses, DifferentWorldSizesFailAll) {
  // In the second case rank 2 lies beyond the world that rank 0 knows of.
  for (const std::array<int, 3> sizes : {std::array{3, 3, 4}, {2, 3, 3}}) {
    SCOPED_TRACE(::testing::PrintToString(sizes));
    start(3, [&](const Rank& rank) {
      rank.meet();
      EXPECT_TRUE(raises([&] { join_as(rank.number(), sizes[rank.number()], {kPatience}); },
                         {.code = ErrorCode::mismatch, .mentions = {"a world size of 3"}}));
    });
  }
}

TEST_P(FormingProcesses, NeedsNoPrivilegeAndNoTemporaryDirectory) {
  start(3, [&](const Rank& rank) {
    become_nobody();
    const std::array<std::string, 3> directories = {"/" + std::string(199, 'x'), "/proc", ""};
    ::setenv("TMPDIR", directories[rank.number()].c_str(), 1);
    expect_working(*join(rank));
  });
}

TEST(Store, NamesARankThatSocketsCannotReach) {
  const auto expect_unreachable = [](bool (*separate)(), const std::string& reason) {
    SharedStore store;
    const Shared<std::atomic<bool>> is_separate;
    run_ranks(Hosting::processes, 3, [&](const Rank& rank) {
      if (rank.is(2)) *is_separate = separate();
      rank.meet();
      if (!*is_separate) GTEST_SKIP() << "this process may not move to " << reason;
      EXPECT_TRUE(raises([&] { Team::from_store(store, rank.number(), 3, {kPatience}); },
                         {ErrorCode::unavailable, 2, {reason}}));
    });
  };
  expect_unreachable(become_nobody, "another user");
  expect_unreachable([] { return ::unshare(CLONE_NEWNET) == 0; }, "another network namespace");
}

TEST(Store, NamesARankOnAnotherHost) {
  /// Shows rank 0 the others' cards as if they had another boot id.
  struct Foreign final : Store {
    void set(const std::string& key, const std::string& value) override {
      std::string changed = value;
      if (!key.ends_with("/0")) changed.replace(changed.find(boot_id), boot_id.size(), "elsewhere");
      store.set(key, changed);
    }
    std::optional<std::string> get(const std::string& key) override { return store.get(key); }

    SharedStore store;
    std::string boot_id;
  } store;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> store.boot_id;
  if (store.boot_id.empty()) GTEST_SKIP() << "this kernel has no boot id";
  run_ranks(Hosting::processes, 2, [&](const Rank& rank) {
    EXPECT_TRUE(raises([&] { Team::from_store(store, rank.number(), 2, {kPatience}); },
                       {ErrorCode::unavailable, 1, {"another host"}}));
  });
}

TEST(Store, IgnoresWhatItHeldBefore) {
  SharedStore store;
  store.set("symmem//0", "\"half a card");
  store.set("symmem//1", "rubbish 1 2 3");
  // Each job finds the cards of the one before, which had another size.
  for (const int size : {3, 2, 4}) {
    run_ranks(Hosting::processes, size, [&](const Rank& rank) {
      if (rank.is(size % 2)) sleep_ms(30);
      expect_working(*Team::from_store(store, rank.number(), size, {kPatience}));
    });
  }
}

TEST_P(Forming, SubteamsFollowTheListedOrderAndOutliveTheirParent) {
  start(5, [&](const Rank& rank) {
    auto team = join(rank);
    const std::vector<int> half = rank.number() % 2 == 0 ? std::vector{4, 0, 2} : std::vector{3, 1};
    const auto subteam = team->subteam(half, kPatience);
    team.reset();
    EXPECT_TRUE(std::ranges::equal(subteam->global_ranks(), half));
    EXPECT_EQ(half[subteam->rank()], rank.number());
    expect_working(*subteam, concat(half.size()));

    if (subteam->rank() > 1) return;
    const auto inner = subteam->subteam(std::array{1, 0}, kPatience);
    EXPECT_TRUE(std::ranges::equal(inner->global_ranks(), std::array{half[1], half[0]}));
    expect_working(*inner);
  });
}

TEST_P(Forming, SubteamsRefuseBadLists) {
  run(3, [](const Rank& rank, Team& team) {
    const int own = rank.number();
    const auto form = [&](const std::vector<int>& ranks) {
      return [&team, ranks] { std::ignore = team.subteam(ranks, kPatience); };
    };
    EXPECT_TRUE(rejects(form({}), {"not in the subgroup"}));
    EXPECT_TRUE(rejects(form({(own + 1) % 3}), {"not in the subgroup"}));
    EXPECT_TRUE(rejects(form({own, own}), {"twice"}));
    EXPECT_TRUE(rejects(form({own, 3}), {"rank 3"}));
    EXPECT_TRUE(rejects(form({-1, own}), {"rank -1"}));
    EXPECT_TRUE(raises(form(own == 0 ? std::vector{0, 2, 1} : std::vector{0, 1, 2}),
                       {.code = ErrorCode::mismatch, .mentions = {"0, 2, 1", "0, 1, 2"}}));
    rank.meet();
    expect_working(*team.subteam(std::array{0, 1, 2}, kPatience));
    rank.meet();
    team.leave();
    EXPECT_TRUE(rejects(form({own}), {"closed"}));
  });
}

}  // namespace
}  // namespace symmem::testing
