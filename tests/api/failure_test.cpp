#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <numeric>
#include <thread>

#include "api/fixture.hpp"
#include "harness/system.hpp"

namespace symmem::testing {
namespace {

SYMMEM_API_SUITE(Failures, true);
SYMMEM_API_SUITE(Endings, !setup.is_time_sliced());
SYMMEM_API_SUITE(Disagreements, !setup.is_time_sliced() && !setup.has_vendor());
SYMMEM_API_SUITE(Deaths, setup.in_processes());
SYMMEM_API_SUITE(Stops, setup.in_processes());
SYMMEM_API_SUITE(HostProcesses, setup.in_processes() && !setup.on_gpu());

/// A call in which a rank waits for rank 1.
struct Wait {
  const char* name;
  void (*call)(const Group&, const Window<Word>&, const Options&);
};

constexpr Wait kRendezvous = {"rendezvous", [](const Group& group, auto&, const Options& options) {
                                const Pool pool({group.device(), group.backend()});
                                group.rendezvous(pool.allocate<Word>(1, options.stream), options);
                              }};
constexpr Wait kBarrier = {
    "barrier", [](const Group& group, auto&, const Options& options) { barrier(group, options); }};
constexpr Wait kAllReduce = {
    "all_reduce", [](const Group& group, auto& window, const Options& options) {
      all_reduce(group, window.local(), window.local(), ReduceOp::sum, options);
    }};
constexpr Wait kWindowBarrier = {
    "window barrier",
    [](const Group&, auto& window, const Options& options) { window.barrier(0, options); }};
constexpr Wait kSignalWait = {
    "wait", [](const Group&, auto& window, const Options& options) { window.wait(1, 0, options); }};

constexpr Wait kSecondSignal = {"signal", [](const Group&, auto& window, const Options& options) {
                                  window.signal(1, 0, options);
                                  window.signal(1, 0, options);
                                }};
constexpr Wait kWaitUntil = {"wait_until", [](const Group&, auto& window, const Options& options) {
                               window.template as<std::uint32_t>().wait_until(1, 0, Compare::equal,
                                                                              1, options);
                             }};
constexpr Wait kReceive = {"receive", [](const Group& group, auto& window, const Options& options) {
                             receive(group, window.local(), 1, options);
                           }};

std::vector<int> all_but_rank_one(const Group& group) {
  std::vector<int> ranks(group.size() - 1);
  std::iota(ranks.begin() + 1, ranks.end(), 2);
  return ranks;
}

TEST_P(Failures, AnAbsentRankIsNamedAndTheOthersRegroup) {
  start(3, [](const Member& member) {
    for (const Wait& wait : {kBarrier, kAllReduce, kWindowBarrier}) {
      SCOPED_TRACE(wait.name);
      in_new_group(member, [&](const Member&, RankContext& context) {
        const Group& group = context.group();
        const Window<Word> window = make_window(context, kMiB / 4, 5);
        const ExpectedError cause = {ErrorCode::timeout, 1, {wait.name, "rank 1", "300 ms"}};
        member.meet();
        if (!member.is(1)) {
          const Options options = {.stream = context.stream(), .timeout = 3 * kBriefly};
          EXPECT_TRUE(fails(
              context, [&] { wait.call(group, window, options); }, cause));
        }
        member.meet();
        // The absent rank too learns the first cause, and the device still works.
        EXPECT_TRUE(raises([&] { group.check(); }, cause));
        for (const Wait& later : {kRendezvous, kAllReduce, kSignalWait}) {
          EXPECT_TRUE(raises([&] { later.call(group, window, context.options()); }, cause));
        }
        EXPECT_EQ(read(context, window.local()), Words(window.size(), 5));
        member.meet();
        if (!member.is(1)) expect_working(group.subgroup(all_but_rank_one(group)));
      });
    }
  });
}

TEST_P(Endings, AbortOrCloseEndsEveryWait) {
  start(2, [](const Member& member) {
    for (const Wait& wait : {kRendezvous, kAllReduce, kWindowBarrier, kSignalWait, kSecondSignal,
                             kWaitUntil, kReceive}) {
      for (const int aborter : {0, 1, Error::kNoRank}) {
        SCOPED_TRACE(wait.name + (", aborted by " + std::to_string(aborter)));
        const ExpectedError cause = aborter == Error::kNoRank
                                        ? ExpectedError{ErrorCode::peer_lost, 1, {"left"}}
                                        : ExpectedError{ErrorCode::aborted, aborter, {"enough"}};
        std::atomic<int> callbacks = 0;
        const auto on_failure = [&](const Error& error) {
          EXPECT_TRUE(matches(error, cause));
          ++callbacks;
        };
        const auto body = [&](const Member&, RankContext& context) {
          const Group& group = context.group();
          const Window<Word> window = make_window(context, 100);
          member.meet();
          const std::jthread ender([&] {
            sleep_ms(10);
            if (member.is(aborter)) group.abort("enough");
            if (member.is(1) && aborter == Error::kNoRank) group.close();
          });
          if (member.is(1)) return;
          EXPECT_TRUE(fails(
              context, [&] { wait.call(group, window, context.options()); }, cause));
          wait_until([&] { return callbacks > 0; });
        };
        in_new_group(member, body, {.on_failure = on_failure});
        EXPECT_LE(callbacks, 1);
      }
    }
  });
}

TEST_P(Disagreements, MakeAllRaiseAndWriteNothing) {
  struct Row {
    AllReduceCase odd;
    std::vector<std::string> mentions;
    AllReduceCase usual = {};
  };
  const auto large = [](Algorithm algorithm, std::size_t extra) {
    return AllReduceCase{.count = 200'000 + extra, .algorithm = algorithm};
  };
  const std::vector<Row> rows = {
      {{.count = 1001}, {"1000", "1001"}},
      {{.count = 0}, {"1000", "has 0"}},
      {{.count = 200'000}, {"1000", "200000"}},  // Another algorithm, and more blocks.
      {{.type = DataType::int32}, {"float32", "int32"}},
      {{.op = ReduceOp::max}, {"sum", "max"}},
      {{.algorithm = Algorithm::staged}, {"staged", "packet"}, {.algorithm = Algorithm::packet}},
      {large(Algorithm::one_shot, 1), {"200000", "200001"}, large(Algorithm::one_shot, 0)},
      {large(Algorithm::staged, 1), {"200000", "200001"}, large(Algorithm::staged, 0)}};
  start(3, [&](const Member& member) {
    int turn = 0;
    for (const Row& row : rows) {
      const int odd_rank = turn++ % 3;
      SCOPED_TRACE(describe(row.odd) + " on rank " + std::to_string(odd_rank));
      in_new_group(member, [&](const Member&, RankContext& context) {
        CaseRunner runner(context, kMiB);
        CaseData call = runner.load(member.is(odd_rank) ? row.odd : row.usual);
        EXPECT_TRUE(fails(context, [&] { call.enqueue(); },
                          {.code = ErrorCode::mismatch, .mentions = row.mentions}));
        member.meet();
        EXPECT_EQ(call.check_untouched(), "");
      });
    }
  });
}

TEST_P(Disagreements, OverTheOperationMakeAllRaise) {
  run(2, [](const Member& member, RankContext& context) {
    const Window<Word> window = make_window(context, 100, 5);
    const Wait& own = member.is(0) ? kBarrier : kAllReduce;
    EXPECT_TRUE(fails(context, [&] { own.call(context.group(), window, context.options()); },
                      {.code = ErrorCode::mismatch, .mentions = {"barrier", "all_reduce"}}));
    EXPECT_EQ(read(context, window.local()), Words(100, 5));
  });
}

TEST_P(Disagreements, OverARejectedCallNeverPairItsSuccessor) {
  run(3, [](const Member& member, RankContext& context) {
    CaseRunner runner(context, 64 * kKiB);
    CaseData call = runner.load(AllReduceCase{});
    if (member.is(1)) reject_a_call(context);
    EXPECT_TRUE(fails(context, [&] { call.enqueue(); },
                      {.code = ErrorCode::mismatch, .mentions = {"rejected"}}));
    member.meet();
    EXPECT_EQ(call.check_untouched(), "");
  });
}

/// Six ranks lose their rank 1 in one kind of wait after another; in the all-reduce they are four.
void die_in_turn(const Member& member, void (*before_death)()) {
  Group group = member.join();
  for (const Wait& wait : {kRendezvous, kBarrier, kAllReduce, kWindowBarrier, kSignalWait}) {
    SCOPED_TRACE(wait.name);
    {
      const RankContext context(group);
      const Window<Word> window = make_window(context, kMiB / 4);
      std::jthread killer;
      if (group.rank() == 1) {
        before_death();
        killer = std::jthread([&] {
          sleep_ms(60);
          member.die();
        });
        if (wait.name == kSignalWait.name) killer.join();
      }
      const auto repeat = [&] {
        while (true) {
          wait.call(group, window, context.options());
          context.synchronize();
        }
      };
      EXPECT_TRUE(raises(repeat, {ErrorCode::peer_lost, 1, {"rank 1"}}));
      EXPECT_TRUE(member.follows_death_promptly());
    }
    const int size = group.size();
    group = group.shrink();
    EXPECT_EQ(group.size(), size - 1);
    expect_working(group);
    member.meet();
  }
}

const ProcessOptions kOnlyRankZeroSurvives = {
    .dies_by_signal = {{1, SIGKILL}, {2, SIGKILL}, {3, SIGKILL}, {4, SIGKILL}, {5, SIGKILL}}};

TEST_P(Deaths, AreNamedWithinASecondAndSurvivorsGoOn) {
  const auto body = [](const Member& member) { die_in_turn(member, [] {}); };
  start(6, body, kOnlyRankZeroSurvives);
}

TEST_P(Deaths, AreNotHiddenByForkedWorkers) {
  if (!has_robust_mutexes()) GTEST_SKIP() << "this kernel or emulator has no robust mutexes";
  const auto body = [](const Member& member) { die_in_turn(member, fork_idle_worker); };
  start(6, body, kOnlyRankZeroSurvives);
}

TEST_P(Stops, AreAnErrorOnlyPastTheDeadline) {
  const Shared<std::atomic<pid_t>> sleeper;
  run(2, [&](const Member& member, RankContext& context) {
    const Buffer<Word> buffer = make_window(context, 1000).local();
    if (member.is(1)) *sleeper = ::getpid();
    member.meet();
    if (member.is(1)) {
      const auto repeat = [&] {
        while (true) expect_sum(context, buffer);
      };
      EXPECT_TRUE(raises(repeat, {ErrorCode::timeout, 1}));
      return;
    }
    ::kill(*sleeper, SIGSTOP);
    std::jthread waker([&] {
      sleep_ms(200);
      ::kill(*sleeper, SIGCONT);
    });
    for (int call = 0; call < 10; ++call) expect_sum(context, buffer);
    waker.join();

    ::kill(*sleeper, SIGSTOP);
    const auto repeat = [&] {
      while (true) {
        write(context, buffer, 1);
        all_reduce(
            context.group(), buffer, buffer, ReduceOp::sum,
            {.stream = context.stream(), .timeout = kBriefly, .algorithm = Algorithm::two_shot});
        context.synchronize();
      }
    };
    EXPECT_TRUE(raises(repeat, {ErrorCode::timeout, 1, {"rank 1"}}));
    ::kill(*sleeper, SIGCONT);
  });
}

TEST_P(HostProcesses, CtrlCEndsAWaitButAHandledSignalDoesNot) {
  const Shared<std::atomic<pid_t>> waiter;
  const auto body = [&](const Member& member, RankContext& context) {
    std::signal(SIGINT, SIG_DFL);
    std::signal(SIGALRM, [](int) {});
    if (member.is(1)) *waiter = ::getpid();
    member.meet();
    for (int tick = 0; member.is(0) && tick < 20; ++tick) {
      sleep_ms(2);
      ::kill(*waiter, SIGALRM);
    }
    expect_working(context);
    if (member.is(1)) barrier(context.group());
    sleep_ms(20);
    ::kill(*waiter, SIGINT);
    wait_until([&] { return raises([&] { context.group().check(); }, {ErrorCode::peer_lost, 1}); });
    ::_exit(EXIT_SUCCESS);
  };
  run(2, body, {.dies_by_signal = {{1, SIGINT}}});
}

}  // namespace
}  // namespace symmem::testing
