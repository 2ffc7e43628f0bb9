// Groups of GPUs across hosts, which here are teams of one machine that NCCL takes for hosts.

#include <array>
#include <atomic>
#include <bit>
#include <cstdlib>
#include <memory>
#include <string>

#include "api/fixture.hpp"
#include "harness/shared_store.hpp"
#include "selftest/conformance.hpp"

namespace symmem::testing {
namespace {

using namespace std::chrono_literals;

SYMMEM_API_SUITE(AcrossHosts, setup.backend == Backend::cuda && setup.in_processes());

/// Without a store, the ranks meet as those of `symmem run` do.
Group join_hosts(const Member& member, const char* teams, const std::shared_ptr<Store>& store = {},
                 const GroupOptions& options = {}) {
  ::setenv("SYMMEM_TEAMS", teams, 1);
  ::setenv("NCCL_HOSTID", std::to_string(member.number()).c_str(), 1);
  if (store == nullptr) return member.join(options);
  return Group::from_store(store, member.number(), member.size(), member.complete(options));
}

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define SYMMEM_NEEDS_NCCL()                                                    \
  if (const BackendInfo nccl = backend_info(Backend::nccl); !nccl.available) { \
    GTEST_SKIP() << "NCCL is unavailable: " << nccl.reason;                    \
  }

TEST_P(AcrossHosts, TheSelfTestPassesEagerlyAndByReplay) {
  const auto body = [](const Member& member) {
    SYMMEM_NEEDS_NCCL();
    std::size_t cases = 0;
    for (const auto& section :
         run_conformance(join_hosts(member, "0,1,0"), selftest::Depth::quick)) {
      EXPECT_EQ(section.wrong, std::vector<std::string>()) << section.name;
      cases += section.cases;
    }
    EXPECT_GT(cases, 100U);
  };
  start(3, body, kUnhurried);
}

TEST_P(AcrossHosts, AGraphReplaysAfterASuspensionUnlessNcclMayHoldItsMemory) {
  start(3, [](const Member& member) {
    SYMMEM_NEEDS_NCCL();
    ::setenv("NCCL_GRAPH_REGISTER", "0", 1);
    RankContext context(join_hosts(member, "0,1,0"));
    const Group& group = context.group();
    const Buffer<Word> buffer = make_window(context, 100'000, 2).local();
    const selftest::Graph graph = context.capture(
        [&] { all_reduce(group, buffer, buffer, ReduceOp::sum, context.options()); });
    context.replay(graph);
    group.suspend(Contents::keep);
    EXPECT_FALSE(context.runtime().can_reach(buffer.data()));
    group.resume();
    context.replay(graph);
    context.synchronize();
    EXPECT_EQ(read(context, buffer), Words(buffer.size(), 18));
    if (member.is(1)) ::unsetenv("NCCL_GRAPH_REGISTER");
    EXPECT_TRUE(
        raises([&] { group.suspend(); }, {ErrorCode::unavailable, {}, {"NCCL_GRAPH_REGISTER=0"}}));
    barrier(group, context.options());
    context.synchronize();
  });
}

TEST_P(AcrossHosts, CallsReturnBeforeTheOtherHostHasMadeThem) {
  start(2, [](const Member& member) {
    SYMMEM_NEEDS_NCCL();
    RankContext context(join_hosts(member, "0,1"));
    const Group& group = context.group();
    const int peer = member.next();
    constexpr std::size_t kCount = 5 * kMiB;
    const Buffer<Word> small = allocate(context, 2);
    const Buffer<Word> large = allocate(context, kCount);
    const Buffer<Word> sent = allocate(context, kCount);
    const Buffer<Word> received = allocate(context, kCount);
    const Buffer<Word> passed = allocate(context, 700);
    const Buffer<float> floats = group.allocate<float>(kMiB, context.stream());
    const auto enqueue = [&] {
      const Options options = context.options();
      all_reduce(group, small, small, ReduceOp::sum, options);
      all_reduce(group, large, large, ReduceOp::sum, options);
      EXPECT_EQ(all_reduce(group, floats, floats, ReduceOp::sum,
                           {.stream = options.stream, .algorithm = Algorithm::engine}),
                Algorithm::engine);
      const Request receiving = start_receive(group, {received, peer}, options);
      send(group, sent, peer, options);
      receiving.wait();
      send_receive(group, passed, peer, passed, peer, options);
    };
    const auto check = [&](int turn, const std::function<void()>& calls) {
      for (const auto& buffer : {small, large, sent, passed})
        write(context, buffer, turn + member.number());
      context.upload(floats.data(), std::as_bytes(std::span<const float>(std::vector(kMiB, 1.5F))));
      // The engine connects for its own all-reduce at the first.
      if (turn != 0 && member.is(1)) member.meet();
      calls();
      if (turn != 0 && member.is(0)) member.meet();
      context.synchronize();
      EXPECT_EQ(read(context, small), Words(2, 2 * turn + 1));
      EXPECT_TRUE(read(context, large) == Words(kCount, 2 * turn + 1));
      EXPECT_TRUE(read(context, received) == Words(kCount, turn + peer));
      EXPECT_EQ(read(context, passed), Words(700, turn + peer));
      EXPECT_TRUE(read(context, floats.as<Word>()) == Words(kMiB, std::bit_cast<Word>(3.0F)));
    };
    check(0, enqueue);
    check(1, enqueue);
    const selftest::Graph graph = context.capture(enqueue);
    for (const int turn : {2, 3}) check(turn, [&] { context.replay(graph); });
    member.meet();
  });
}

TEST_P(AcrossHosts, TagsPassEachOtherAndASendOutlivesItsSender) {
  start(2, [](const Member& member) {
    SYMMEM_NEEDS_NCCL();
    const RankContext context(join_hosts(member, "0,1"));
    const Group& group = context.group();
    const std::array buffers{allocate(context, 3), allocate(context, 500), allocate(context, 9)};
    const Options options = context.options();
    if (member.is(0)) {
      for (int tag = 0; tag < 3; ++tag) write(context, buffers[tag], tag + 7);
      const std::array<Send, 2> tagged{{{buffers[1], 1, 1}, {buffers[2], 1, 2}}};
      start_batch(group, tagged, {}, options).wait();
      member.meet();
      send(group, buffers[0], 1, options);
      return group.close();
    }
    for (const int tag : {2, 1}) start_receive(group, {buffers[tag], 0, tag}, options).wait();
    member.meet();
    sleep_ms(500);
    receive(group, buffers[0], 0, options);
    context.synchronize();
    for (int tag = 0; tag < 3; ++tag) {
      EXPECT_EQ(read(context, buffers[tag]), Words(buffers[tag].size(), tag + 7));
    }
  });
}

TEST_P(AcrossHosts, AMismatchRaisesEverywhereAndWritesNothing) {
  start(3, [](const Member& member) {
    SYMMEM_NEEDS_NCCL();
    Group group = join_hosts(member, "0,1,1");
    // Between the hosts, with transfers of unequal sizes behind the letters; then within one.
    for (const int first_odd_rank : {1, 2}) {
      const RankContext context(group);
      const Buffer<Word> values =
          allocate(context, member.number() < first_odd_rank ? 70'000 : 90'000);
      write(context, values, 5);
      member.meet();
      EXPECT_TRUE(fails(
          context, [&] { all_reduce(group, values, values, ReduceOp::sum, context.options()); },
          {ErrorCode::mismatch, {}, {"has 70000", "has 90000", "is on host 1"}}));
      EXPECT_TRUE(read(context, values) == Words(values.size(), 5));
      if (first_odd_rank == 1) group = group.shrink();
    }
    expect_working(group.local_team());
  });
}

TEST_P(AcrossHosts, AMessageOfAnotherSizeIsNotReceived) {
  start(2, [](const Member& member) {
    SYMMEM_NEEDS_NCCL();
    const RankContext context(join_hosts(member, "0,1"));
    const Group& group = context.group();
    const Buffer<Word> values = allocate(context, 1000 + member.number());
    write(context, values, member.number());
    const auto pass = [&] {
      member.is(0) ? send(group, values, 1, context.options())
                   : receive(group, values, 0, context.options());
      barrier(group, context.options());
    };
    EXPECT_TRUE(fails(context, pass, {ErrorCode::mismatch, 0, {"has 1000", "has 1001"}}));
    EXPECT_EQ(read(context, values), Words(values.size(), member.number()));
    member.meet();
  });
}

TEST_P(AcrossHosts, ADeathEndsReplaysOnEveryHostAndTheSurvivorsGoOn) {
  const auto store = std::make_shared<SharedStore>();
  const auto body = [&](const Member& member) {
    SYMMEM_NEEDS_NCCL();
    RankContext context(join_hosts(member, "0,1,1", store));
    const Group& group = context.group();
    const Buffer<Word> values = allocate(context, 50'000);
    const selftest::Graph graph = context.capture(
        [&] { all_reduce(group, values, values, ReduceOp::sum, context.options()); });
    member.meet();
    if (member.is(1)) {
      sleep_ms(100);
      member.die();
    }
    const auto replay = [&] {
      for (int turn = 0; turn < 3; ++turn) context.replay(graph);
    };
    EXPECT_TRUE(fails(context, replay, {ErrorCode::peer_lost, 1, {"rank 1 on host 1"}}));
    EXPECT_TRUE(member.follows_death_promptly());
    const Group survivors = group.shrink();
    EXPECT_EQ(std::vector(survivors.global_ranks().begin(), survivors.global_ranks().end()),
              std::vector({0, 2}));
    expect_working(survivors);
  };
  start(3, body, with_death_of(1));
}

TEST_P(AcrossHosts, AReplayHasADeadlineAndIdleHostsHearOfIt) {
  start(3, [](const Member& member) {
    SYMMEM_NEEDS_NCCL();
    std::atomic<bool> has_heard = false;
    RankContext context(
        join_hosts(member, "0,1,2", {}, {.on_failure = [&](const Error&) { has_heard = true; }}));
    const Group& group = context.group();
    const selftest::Graph graph =
        context.capture([&] { barrier(group, {.stream = context.stream(), .timeout = 500ms}); });
    const ExpectedError silence{ErrorCode::timeout, 2, {"barrier: host 2 (", "within 500 ms"}};
    member.meet();
    if (!member.is(2)) {
      EXPECT_TRUE(fails(
          context, [&] { context.replay(graph); }, silence));
    }
    member.meet();
    for (int turn = 0; turn < 100 && !has_heard; ++turn) sleep_ms(10);
    EXPECT_TRUE(has_heard);
    EXPECT_TRUE(raises([&] { group.check(); }, {silence.code, silence.rank, {"host 2 ("}}));
  });
}

}  // namespace
}  // namespace symmem::testing
