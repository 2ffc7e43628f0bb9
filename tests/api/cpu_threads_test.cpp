// Collectives on the threads that a caller lends, and on the group's own.

#include <algorithm>
#include <array>
#include <atomic>
#include <cfenv>
#include <ctime>
#include <future>
#include <numeric>
#include <stdexcept>
#include <thread>
#include <vector>

#include "api/fixture.hpp"
#include "group/group_access.hpp"
#include "group/group_state.hpp"
#include "selftest/conformance.hpp"

namespace symmem::testing {
namespace {

using Task = CpuThreads::Task;

SYMMEM_API_SUITE(LentThreads, !setup.on_gpu() && !setup.in_processes());
SYMMEM_API_SUITE(LentThreadsOfProcesses, !setup.on_gpu() && setup.in_processes());

constexpr std::size_t kFineGrain = 4 * kKiB;
/// Enough for eight threads, and too much for a packet.
constexpr std::size_t kManyWords = 64 * kKiB + 3;

void on_new_threads(int tasks, const Task& task) {
  std::vector<std::jthread> threads;
  for (int index = 1; index < tasks; ++index) threads.emplace_back(task, index);
  task(0);
}

void last_to_first(int tasks, const Task& task) {
  while (tasks-- > 0) task(tasks);
}

void in_turn_on_another_thread(int tasks, const Task& task) {
  std::jthread([&] {
    for (int index = 0; index < tasks; ++index) task(index);
  }).join();
}

GroupOptions lending(int count, std::function<void(int, const Task&)> parallel_for = {}) {
  return {.cpu_threads = {count, std::move(parallel_for), {}, kFineGrain}};
}

void expect_exact_sum(const Group& group, std::size_t count, const Options& options = {}) {
  Words values(count);
  std::iota(values.begin(), values.end(), group.rank());
  all_reduce(group, values, values, ReduceOp::sum, options);
  Words expected(count);
  for (std::size_t index = 0; index < count; ++index) {
    expected[index] =
        group.size() * static_cast<Word>(index) + group.size() * (group.size() - 1) / 2;
  }
  EXPECT_TRUE(values == expected);
}

void expect_quick_conformance(const Group& group) {
  for (const auto& section : selftest::run_conformance(group, selftest::Depth::quick)) {
    EXPECT_EQ(section.wrong, std::vector<std::string>()) << section.name;
  }
}

TEST_P(LentThreadsOfProcesses, ConformWithUnequalNumbers) {
  const auto body = [](const Member& member) {
    for (const std::array counts : {std::array{1, 3, 8}, {8, 3, 5}, {8, 8, 100}}) {
      expect_quick_conformance(member.join(lending(counts[member.number()])));
    }
  };
  start(3, body, kUnhurried);
}

TEST_P(LentThreads, ConformInWhateverOrderThePoolsRunTheirTasks) {
  const auto body = [](const Member& member) {
    const std::array pools{on_new_threads, last_to_first, in_turn_on_another_thread};
    int most_tasks = 0;
    expect_quick_conformance(member.join(lending(3 + member.number(), [&](int tasks, auto& task) {
      most_tasks = std::max(most_tasks, tasks);
      pools[member.number()](tasks, task);
    })));
    EXPECT_EQ(most_tasks, 3);
  };
  start(3, body, kUnhurried);
}

TEST_P(LentThreads, FollowThePoolsSizeAndKeepTheBits) {
  start(2, [](const Member& member) {
    int available = 1;
    int tasks_seen = 1;
    GroupOptions options = lending(8, [&](int tasks, const Task& task) {
      tasks_seen = tasks;
      // A new thread inherits the mode.
      std::fesetround(FE_UPWARD);
      on_new_threads(tasks, task);
      std::fesetround(FE_TONEAREST);
    });
    options.cpu_threads.available = [&] { return available; };
    const Group group = member.join(options);
    std::vector<float> input(std::size_t{33} * 1000);
    for (std::size_t index = 0; index < input.size(); ++index) {
      input[index] = 1.0F / static_cast<float>(index % 1013 + 3 + member.number());
    }
    const std::vector<float> weight(1000, 0.3F);
    std::array<std::vector<float>, 2> first;
    for (const std::array counts : {std::array{1, 1}, {3, 8}, {20, 8}, {8, 1}, {0, 2}, {5, 6}}) {
      available = counts[member.number()];
      barrier(group);
      const int expected = std::max(std::ranges::min(counts), 1);
      std::array results{input, input};
      tasks_seen = 1;
      all_reduce(group, input, results[0]);
      EXPECT_EQ(std::exchange(tasks_seen, 1), expected);
      all_reduce_rms_norm(group, input, results[1], {.weight = weight});
      EXPECT_EQ(std::exchange(tasks_seen, 1), expected);
      if (first[0].empty()) first = results;
      EXPECT_TRUE(results == first) << expected << " threads";
      expect_exact_sum(group, 256);
      EXPECT_EQ(tasks_seen, 1) << "a small call left the calling thread";
    }
  });
}

TEST_P(LentThreads, AreSharedByLanesAndLeftAloneByTheProgressThread) {
  start(2, [](const Member& member) {
    GroupOptions options = lending(4);
    options.lanes = 2;
    const Group group = member.join(options);
    const auto on_lane = [&](int lane) {
      for (int turn = 0; turn < 10; ++turn) expect_exact_sum(group, kManyWords, {.lane = lane});
    };
    std::jthread other(on_lane, 1);
    on_lane(0);
    other.join();

    std::atomic<int> lent_calls = 0;
    const Group lent = member.join(lending(4, [&](int tasks, const Task& task) {
      ++lent_calls;
      on_new_threads(tasks, task);
    }));
    if (member.is(1)) sleep_ms(20);
    std::promise<void> ended;
    const Request request =
        symmem::start(lent, [&](const Options& own) { expect_exact_sum(lent, kManyWords, own); });
    request.on_completion([&] { ended.set_value(); });
    ended.get_future().wait();
    request.wait();
    EXPECT_EQ(lent_calls, 0);
  });
}

TEST_P(LentThreadsOfProcesses, OfTheGroupSleepBetweenCallsAndHaveLittleScratch) {
  start(2, [](const Member& member) {
    constexpr int kThreads = 8;
    const Group group = member.join(lending(kThreads));
    const detail::LaneLayout layout = detail::GroupAccess::geometry(group).layout;
    EXPECT_LT(layout.staging + layout.staging_bytes, kThreads * kMiB);
    expect_exact_sum(group, kManyWords);
    const std::clock_t before = std::clock();
    sleep_ms(300);
    EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 20);
  });
}

TEST_P(LentThreadsOfProcesses, AllLeaveAtADeadlineAMismatchOrADeath) {
  const auto body = [](const Member& member) {
    const auto join = [&] {
      return member.join(lending(4, member.is(0) ? on_new_threads : nullptr));
    };
    const Group late = join();
    if (member.is(0)) {
      EXPECT_TRUE(raises([&] { expect_exact_sum(late, kManyWords, {.timeout = kBriefly}); },
                         {ErrorCode::timeout, 1}));
    }
    member.meet();
    const Group odd = join();
    Words values(member.is(0) ? kManyWords : 7, 1);
    EXPECT_TRUE(raises([&] { all_reduce(odd, values, values); },
                       {.code = ErrorCode::mismatch, .mentions = {std::to_string(kManyWords)}}));
    EXPECT_TRUE(values == Words(values.size(), 1));
    const Group bereft = join();
    member.meet();
    if (member.is(1)) {
      sleep_ms(50);
      member.die();
    }
    EXPECT_TRUE(raises([&] { expect_exact_sum(bereft, kManyWords); }, {ErrorCode::peer_lost, 1}));
    EXPECT_TRUE(member.follows_death_promptly());
  };
  start(2, body, with_death_of(1));
}

TEST_P(LentThreads, AllLeaveWhenTheCallingThreadIsInterrupted) {
  // The other threads have every block by the time that the calling one looks for its own.
  const auto with_a_slow_caller = [](int tasks, const Task& task) {
    on_new_threads(tasks, [&](int index) {
      if (index == 0) sleep_ms(30);
      task(index);
    });
  };
  for (const auto pool : {on_new_threads, last_to_first, +with_a_slow_caller}) {
    start(2, [&](const Member& member) {
      const Group group = member.join(lending(4, pool));
      if (member.is(0)) {
        const InterruptScope scope([]() noexcept { return true; });
        EXPECT_TRUE(raises([&] { expect_exact_sum(group, kManyWords); },
                           {.code = ErrorCode::aborted, .mentions = {"interrupted"}}));
      }
      member.meet();
    });
  }
}

TEST_P(LentThreads, FailOnAllRanksForABadCountOrAPoolThatThrows) {
  start(2, [](const Member& member) {
    EXPECT_TRUE(rejects([&] { member.join(lending(member.number())); }, {"cpu_threads is 0"}));
    const auto broken = [](int, const Task&) { throw std::runtime_error("the pool is closed"); };
    const Group group = member.join(lending(2, member.is(0) ? +broken : on_new_threads));
    EXPECT_TRUE(raises([&] { expect_exact_sum(group, kManyWords); },
                       {ErrorCode::system, 0, {"the pool is closed"}}));
  });
}

}  // namespace
}  // namespace symmem::testing
