// A rank dies while a team forms, or ends without leaving one.

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include <symmem/interruption.hpp>

#include "bootstrap/shm/control_page.hpp"
#include "bootstrap/shm/normal_exit.hpp"
#include "bootstrap/teams.hpp"

namespace symmem::testing {
namespace {

using Loss = TeamTest;
INSTANTIATE_TEST_SUITE_P(, Loss, ::testing::Values(Way::sockets, Way::store), TeamTest::name_of);

TEST_P(Loss, OfARankThatWaitsForOthersIsNamedAtOnce) {
  for (const int victim : {0, 2}) {
    const auto body = [&](const Rank& rank) {
      rank.meet();
      if (rank.is(3)) return rank.meet();  // Never comes.
      if (rank.is(victim)) {
        // Between two calls of the store, whose lock would outlive the process.
        static thread_local const Rank* doomed = &rank;
        static int checks = 0;
        const InterruptScope scope([]() noexcept {
          if (++checks == 20) doomed->die();
          return false;
        });
        join(rank);
      }
      EXPECT_TRUE(raises([&] { join(rank); }, {ErrorCode::peer_lost, victim, {"died"}}));
      EXPECT_TRUE(rank.follows_death_promptly());
    };
    start(4, body, with_death_of(victim));
  }
}

TEST_P(Loss, OfPatienceIsNotTakenForADeath) {
  start(3, [&](const Rank& rank) {
    rank.meet();
    if (rank.is(2)) return rank.meet();  // Never comes.
    const Duration timeout = rank.is(0) ? Duration(3 * kBriefly) : kPatience;
    EXPECT_TRUE(raises([&] { join(rank, {timeout}); }, {ErrorCode::timeout, 2, {"600 ms"}}));
  });
}

TEST(NormalExit, IsKnownFromItsNoteWhereTheKernelDoesNotTell) {
  const detail::UniqueFd file = detail::ControlPage::create_file(3);
  const auto control = detail::ControlPage::in_file(file, 3);
  const auto parents = detail::at_exit([&](bool) { control.mark_exiting(2); });
  std::fflush(nullptr);
  for (const int rank : {0, 1}) {
    const pid_t child = ::fork();
    if (child == 0) {
      const auto hook = detail::at_exit([&](bool) { control.mark_exiting(rank); });
      std::exit(rank);
    }
    ::waitpid(child, nullptr, 0);
  }
  for (const int rank : {0, 1, 2}) {
    control.mark_ended(rank, -1);
    EXPECT_EQ(control.has_left(rank), rank == 0) << rank;
    EXPECT_EQ(control.has_died(rank), rank != 0) << rank;
  }
}

}  // namespace
}  // namespace symmem::testing
