// What a rank's process may go through: exits, stops, limits and closed descriptors.

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/utsname.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <string>
#include <thread>
#include <tuple>
#include <vector>

#include "api/bindings.hpp"
#include "api/fixture.hpp"
#include "harness/shared_store.hpp"
#include "harness/system.hpp"

namespace symmem::testing {
namespace {

using namespace std::chrono_literals;

SYMMEM_API_SUITE(Process, !setup.on_gpu() && setup.in_processes());

bool kernel_keeps_exit_statuses() {
  utsname system{};
  ::uname(&system);
  return ::strverscmp(system.release, "6.16") >= 0 && !is_emulated();
}

/// Rank 2 of 3 calls `end` with its group open, in a child that it reaps at once or never.
void after_the_end_of_rank_2(const Member& member, void (*end)(), bool reaps,
                             const std::function<void(const Group&, const Window<Word>&)>& check) {
  std::fflush(nullptr);
  if (const pid_t child = member.is(2) ? ::fork() : 0; child != 0) {
    siginfo_t info{};
    ::waitid(P_PID, child, &info, WEXITED | (reaps ? 0 : WNOWAIT));
    member.meet();
    return member.meet();
  }
  const Group group = member.join();
  const Window<Word> window = group.rendezvous(group.allocate<Word>(1));
  if (member.is(2)) end();
  member.meet();
  sleep_ms(100);  // Some turns of the monitor.
  check(group, window);
  member.meet();
}

void expect_only_those_who_need_it_to_fail(const Group& group, const Window<Word>& window) {
  window.signal(1 - group.rank());
  window.wait(1 - group.rank());
  group.check();
  barrier(group.subgroup(std::array{0, 1}));
  sleep_ms(20);
  EXPECT_TRUE(raises([&] { window.wait(2); }, {ErrorCode::peer_lost, 2, {"has exited"}}));
}

void expect_failure_of_group(const Group& group, const Window<Word>&) {
  wait_until([&] { return raises([&] { group.check(); }, {ErrorCode::peer_lost, 2, {"died"}}); });
}

TEST_P(Process, ThatCallsExitFailsOnlyThoseWhoNeedIt) {
  start(3, [](const Member& member) {
    after_the_end_of_rank_2(
        member, [] { std::exit(0); }, true, expect_only_those_who_need_it_to_fail);
  });
}

TEST_P(Process, ThatSkipsItsExitHandlersFailsOnlyThoseWhoNeedIt) {
  if (!kernel_keeps_exit_statuses()) GTEST_SKIP() << "this needs Linux 6.16";
  const auto with_worker = [] {
    fork_idle_worker();
    ::_exit(0);
  };
  for (const auto end : {+[] { ::_exit(0); }, +with_worker}) {
    for (const bool reaps : {true, false}) {
      start(3, [&](const Member& member) {
        after_the_end_of_rank_2(member, end, reaps, expect_only_those_who_need_it_to_fail);
      });
    }
  }
}

TEST_P(Process, ThatEndsInAnyOtherWayFailsTheGroup) {
  const auto after_a_childs_exit = [] {
    if (::fork() == 0) std::exit(0);
    ::wait(nullptr);
    std::raise(SIGKILL);
  };
  for (const auto end : {+[] { std::exit(1); }, +[] { ::_exit(1); }, +after_a_childs_exit}) {
    for (const bool reaps : {true, false}) {
      start(3, [&](const Member& member) {
        after_the_end_of_rank_2(member, end, reaps, expect_failure_of_group);
      });
    }
  }
}

TEST_P(Process, ThatDiesEndsTheFormingOfAGroupWithinItsOwn) {
  for (const char* teams : {"", "0,1,0"}) {
    SharedStore store;
    const auto body = [&](const Member& member) {
      const Group parent = member.join();
      ::setenv("SYMMEM_TEAMS", teams, 1);
      member.meet();
      if (member.is(0)) {
        sleep_ms(100);
        member.die();
      }
      const auto form = [&](const std::vector<int>& ranks) {
        return detail::from_store_within(parent, ranks, {std::shared_ptr<Store>(), &store},
                                         2 - member.number(), {.timeout = 20s});
      };
      EXPECT_TRUE(raises(
          [&] {
            form({2, 1, 0});
          },
          {ErrorCode::peer_lost, 2, {"rank 0 of the parent"}}));
      EXPECT_TRUE(member.follows_death_promptly());
      member.meet();
      ::unsetenv("SYMMEM_TEAMS");
      expect_working(form({2, 1}));
    };
    start(3, body, with_death_of(0));
  }
}

TEST_P(Process, ThatWasStoppedHasNotUsedUpItsDeadline) {
  const Shared<std::atomic<pid_t>> waiter;
  SharedStore store;
  start(2, [&](const Member& member) {
    const GroupOptions options{.timeout = 1s};
    const Group group = member.join(options);
    const Window<Word> window = group.rendezvous(group.allocate<Word>(1));
    const std::function<void()> calls[] = {
        [&] { member.join(options); },
        [&] { Group::from_store(store, member.number(), 2, options); },
        [&] { group.rendezvous(member.make_pool().allocate<Word>(1)); }, [&] { barrier(group); },
        [&] { expect_working(group.shrink()); }};
    if (member.is(0)) *waiter = ::getpid();
    for (const auto& call : calls) {
      member.meet();
      if (member.is(1)) {
        sleep_ms(100);
        ::kill(*waiter, SIGSTOP);
        sleep_ms(1100);
        ::kill(*waiter, SIGCONT);
        sleep_ms(50);
      }
      EXPECT_NO_THROW(call()) << &call - calls;
    }
  });
}

TEST_P(Process, WithALimitOnFileSizesGetsAnError) {
  start(2, [](const Member& member) {
    const auto limit_files = [](rlim_t bytes) {
      rlimit limit{};
      ::getrlimit(RLIMIT_FSIZE, &limit);
      limit.rlim_cur = bytes;
      ::setrlimit(RLIMIT_FSIZE, &limit);
    };
    const ExpectedError refusal{.code = ErrorCode::system, .mentions = {"ulimit -f"}};
    // Too small for the control page, and then for the lanes.
    for (const rlim_t bytes : {kKiB, 256 * kKiB}) {
      limit_files(bytes);
      EXPECT_TRUE(raises([&] { member.join(); }, refusal));
      member.meet();
    }
    limit_files(2 * kMiB);
    const Pool pool = member.make_pool();
    EXPECT_TRUE(raises([&] { std::ignore = pool.allocate<char>(2 * kMiB + 1); }, refusal));
    pool.allocate<char>(2 * kMiB)[2 * kMiB - 1] = 1;
  });
}

TEST_P(Process, WithoutStandardDescriptorsKeepsThemClosedAndItsDataIntact) {
  start(2, [](const Member& member) {
    for (const int number : {0, 1, 2}) ::close(number);
    std::jthread printer([](const std::stop_token& token) {
      while (!token.stop_requested()) {
        for (const int number : {0, 1, 2}) ASSERT_LT(::write(number, "printed!", 8), 0);
      }
    });
    const RankContext context(member.join());
    std::vector<Window<Word>> windows;
    for (int turn = 0; turn < 10; ++turn) {
      windows.push_back(context.group().rendezvous(member.make_pool().allocate<Word>(100)));
      expect_sum(context, windows.back().local());
    }
    printer = {};
    for (const int number : {0, 1, 2}) EXPECT_LT(::fcntl(number, F_GETFD), 0);
    member.meet();
  });
}

TEST_P(Process, WhoseRankIsInDoubtFailsThoseWhoseIsNot) {
  const std::string job = std::to_string(::getpid());
  start(3, [&](const Member& member) {
    ::setenv("SLURM_PROCID", std::to_string(member.number()).c_str(), 1);
    ::setenv("SLURM_STEP_NUM_TASKS", "3", 1);
    ::setenv("SLURM_STEP_ID", "0", 1);
    ::setenv("SLURM_JOB_ID", job.c_str(), 1);
    ::setenv("SYMMEM_RANK", "0", 1);
    member.meet();
    EXPECT_TRUE(rejects([&] { member.join({.timeout = 20s}); }, {"SYMMEM_RANK=0", "SLURM_PROCID"}));
  });
}

}  // namespace
}  // namespace symmem::testing
