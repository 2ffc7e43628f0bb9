#include "harness/processes.hpp"

#include <gmock/gmock.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <stdexcept>
#include <string>
#include <thread>

#include "harness/raises.hpp"
#include "harness/ranks.hpp"
#include "harness/shared.hpp"

namespace symmem::testing {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Property;
using ::testing::TestPartResult;

auto failure_of(int rank, const std::string& text) {
  return AllOf(Property(&TestPartResult::failed, true),
               Property(&TestPartResult::message,
                        AllOf(HasSubstr("rank " + std::to_string(rank)), HasSubstr(text))));
}

TEST(Ranks, MeetThoseThatStillRun) {
  for (const Hosting hosting : {Hosting::processes, Hosting::threads}) {
    const Shared<std::atomic<int>> seen;
    run_ranks(hosting, 3, [&](const Rank& rank) {
      if (rank.number() == 1) sleep_ms(20);
      seen->fetch_or(1 << rank.number());
      if (rank.number() == 2) return;
      rank.meet();
      EXPECT_EQ(seen->load(), 0b111);
    });
    EXPECT_EQ(seen->load(), 0b111);
  }
}

TEST(Processes, ReportFailuresExceptionsAndBadEnds) {
  const auto results = collect_from_processes(4, [](int rank) {
    if (rank == 0) std::thread([] { ADD_FAILURE() << "from a thread"; }).join();
    if (rank == 1) throw std::runtime_error("thrown");
    if (rank == 2) ::_exit(7);
    if (rank == 3) std::raise(SIGKILL);
  });
  EXPECT_THAT(results, ElementsAre(failure_of(0, "from a thread"), failure_of(1, "thrown"),
                                   failure_of(2, "status 7"), failure_of(3, "signal 9")));
}

TEST(Processes, ReportSkips) {
  const auto results = collect_from_processes(1, [](int) { GTEST_SKIP() << "no GPU"; });
  EXPECT_THAT(results, ElementsAre(AllOf(Property(&TestPartResult::skipped, true),
                                         Property(&TestPartResult::message, HasSubstr("no GPU")))));
}

TEST(Processes, RequireAnExpectedDeath) {
  const ProcessOptions options = {.dies_by_signal = {{1, SIGKILL}}};
  const auto kill_rank_one = [](int rank) {
    if (rank == 1) std::raise(SIGKILL);
  };
  EXPECT_THAT(collect_from_processes(2, kill_rank_one, options), IsEmpty());
  const auto survive = [](int) {};
  EXPECT_THAT(collect_from_processes(2, survive, options),
              ElementsAre(failure_of(1, "should have died")));
}

TEST(Processes, KillRanksThatHang) {
  const auto hang = [](int) {
    ::close(STDERR_FILENO);  // Its stack is of no interest.
    wait_until([] { return false; });
  };
  EXPECT_THAT(collect_from_processes(2, hang, {.watchdog = std::chrono::milliseconds(50)}),
              ElementsAre(failure_of(0, "watchdog"), failure_of(1, "watchdog")));
}

TEST(Raises, ComparesCodeRankAndMessage) {
  const auto time_out = [] { throw Error(ErrorCode::timeout, "rank 2 is late", 2); };
  EXPECT_TRUE(raises(time_out, {.code = ErrorCode::timeout, .rank = 2, .mentions = {"late"}}));
  EXPECT_FALSE(raises(time_out, {.code = ErrorCode::mismatch}));
  EXPECT_FALSE(raises(time_out, {.code = ErrorCode::timeout, .rank = 1}));
  EXPECT_FALSE(raises(time_out, {.code = ErrorCode::timeout, .mentions = {"late", "dead"}}));
  EXPECT_FALSE(raises([] {}, {.code = ErrorCode::timeout}));
}

}  // namespace
}  // namespace symmem::testing
