// What a timeout, the log and a profiler are told.

#include <gmock/gmock.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <string>

#include "api/fixture.hpp"
#include "support/unique_fd.hpp"

namespace symmem::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

SYMMEM_API_SUITE(Timeouts, !setup.is_time_sliced() && !setup.has_vendor());
SYMMEM_API_SUITE(HostTimeouts, !setup.on_gpu());
SYMMEM_API_SUITE(ReplayedTimeouts, setup.on_gpu() && !setup.in_processes() && !setup.has_vendor());
SYMMEM_API_SUITE(Logs, setup.in_processes() && setup.backend <= Backend::cuda);
SYMMEM_API_SUITE(Profilers, setup.in_processes() && !setup.on_gpu());

TEST_P(Timeouts, NameEveryAbsentRankAndWhatEachLastDid) {
  run(4, [](const Member& member, RankContext& context) {
    const Group& group = context.group();
    const Window<Word> window = make_window(context, 1000);
    const Buffer<Word> buffer = window.local();
    member.meet();
    barrier(group, context.options());
    broadcast(group, buffer.slice(0, 10), 0, context.options());
    if (member.is(1)) window.signal(2, 5, context.options());
    if (member.is(3)) send(group, buffer.slice(0, 4), 0, context.options());
    context.synchronize();
    member.meet();
    const ExpectedError expected = {
        ErrorCode::timeout,
        {},
        {"all_reduce: ranks 1, 3 did not arrive within 500 ms",
         "ranks 0, 2: collective 3 (all_reduce, 1000 x int32)",
         "rank 1: collective 2 (broadcast, 10 x int32), then signal (peer 2, channel 5)",
         "rank 3: collective 2 (broadcast, 10 x int32), then send (peer 0, 16 B)"}};
    if (member.number() % 2 == 0) {
      const Options options = {.stream = context.stream(), .timeout = 5 * kBriefly};
      EXPECT_TRUE(fails(
          context, [&] { all_reduce(group, buffer, buffer, ReduceOp::sum, options); }, expected));
    }
    member.meet();
    EXPECT_TRUE(raises([&] { group.check(); }, expected));
  });
}

TEST_P(ReplayedTimeouts, NameEveryAbsentRank) {
  run(3, [](const Member& member, RankContext& context) {
    const Options options = {.stream = context.stream(), .timeout = 10 * kBriefly};
    const selftest::Graph graph = context.capture([&] { barrier(context.group(), options); });
    member.meet();
    for (int replay = 0; replay < (member.is(0) ? 9 : 3); ++replay) context.replay(graph);
    if (!member.is(0)) return context.synchronize();
    EXPECT_TRUE(raises([&] { context.synchronize(); },
                       {ErrorCode::timeout, {}, {"ranks 1, 2 did not arrive"}}));
  });
}

TEST_P(HostTimeouts, ShowRanksThatWaitForEachOtherInDifferentCalls) {
  run(3, [](const Member& member, RankContext& context) {
    const Window<Word> window = make_window(context, 1);
    window.barrier();
    const Options soon = {.timeout = 5 * kBriefly};
    const auto wait = [&] {
      if (member.is(0)) window.barrier(2, soon);
      if (member.is(1)) barrier(context.group());
      if (member.is(2)) make_window(context, 1);
    };
    EXPECT_TRUE(raises(wait, {ErrorCode::timeout,
                              1,
                              {"ranks 1, 2 did not arrive on channel 2",
                               "rank 0: window barrier 2 (channel 2); rank 1: collective 1 "
                               "(barrier); rank 2: rendezvous"}}));
  });
}

TEST_P(HostTimeouts, OfARendezvousSayWhatEachLaneLastDid) {
  const auto body = [](const Member& member, RankContext& context) {
    barrier(context.group(), {.lane = 1});
    if (member.is(1)) return;
    EXPECT_TRUE(raises([&] { context.group().rendezvous(allocate(context, 1), briefly(context)); },
                       {ErrorCode::timeout,
                        1,
                        {"rank 0: rendezvous on lane 0, and collective 1 (barrier) on lane 1",
                         "rank 1: collective 1 (barrier) on lane 1"}}));
  };
  start(2, [&](const Member& member) { in_new_group(member, body, {.lanes = 2}); });
}

/// What this process writes to standard error while it forms a group, uses it and fails it.
std::string errors_of_a_short_life(const Member& member) {
  const detail::UniqueFd original(::dup(STDERR_FILENO));
  const detail::UniqueFd file(::memfd_create("errors", 0));
  ::dup2(file.get(), STDERR_FILENO);
  {
    const RankContext context(member.join({.name = "tp"}));
    const Window<Word> window = make_window(context, 100);
    expect_sum(context, window.local());
    window.barrier(0, context.options());
    context.synchronize();
    EXPECT_TRUE(
        rejects([&] { broadcast(context.group(), window.local(), -1, context.options()); }));
    member.meet();
    context.group().abort("enough");
  }
  ::dup2(original.get(), STDERR_FILENO);
  std::array<char, 16384> text{};
  EXPECT_GE(::pread(file.get(), text.data(), text.size() - 1, 0), 0);
  return text.data();
}

TEST_P(Logs, ShowSetUpAndChoicesOnlyWhenAsked) {
  start(2, [](const Member& member) {
    ::setenv("SYMMEM_TIMEOUT", "15s", 1);
    const auto log_at = [&](const char* level) {
      ::setenv("SYMMEM_LOG", level, 1);
      return errors_of_a_short_life(member);
    };
    EXPECT_EQ(log_at(""), "");
    const std::string info = log_at("INFO");
    const std::string backend(to_string(GetParam().backend));
    EXPECT_THAT(info, HasSubstr("symmem [tp rank " + std::to_string(member.number()) +
                                " of 2] backend " + backend + ": named by the options\n"));
    for (const char* part : {member.device().is_cuda() ? "blocks a call" : "SIMD", "timeout 15 s",
                             "2 ranks, built in: packet_symmetric", "400 bytes is symmetric",
                             "rendezvous took", "aborted the group"}) {
      EXPECT_THAT(info, HasSubstr(part));
    }
    EXPECT_THAT(info, Not(HasSubstr("all_reduce")));
    EXPECT_THAT(log_at("2"), HasSubstr("collective 1 (all_reduce, 100 x int32): two_shot"));

    ::setenv("SYMMEM_LOG", member.is(0) ? "loud" : "off", 1);
    EXPECT_TRUE(rejects([&] { member.join(); }, {"SYMMEM_LOG", "loud", "debug"}));
  });
}

TEST_P(Profilers, GetARangeForEachOperationAlsoIfItThrows) {
#ifndef SYMMEM_TEST_PROFILER
  GTEST_SKIP() << "built without NVTX's header";
#else
  start(2, [](const Member& member) {
    ::setenv("NVTX_INJECTION64_PATH", SYMMEM_TEST_PROFILER, 1);
    EXPECT_EQ(errors_of_a_short_life(member),
              "(symmem::forming the group)(symmem::rendezvous)(symmem::all_reduce)"
              "(symmem::window barrier)(symmem::broadcast)");
  });
#endif
}

TEST_P(Profilers, ThatCannotBeLoadedAreIgnored) {
  start(2, [](const Member& member) {
    ::setenv("NVTX_INJECTION64_PATH", member.is(0) ? "/no/such/profiler.so" : "libm.so.6", 1);
    EXPECT_EQ(errors_of_a_short_life(member), "");
  });
}

}  // namespace
}  // namespace symmem::testing
