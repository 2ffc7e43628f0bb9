#include <atomic>

#include "api/fixture.hpp"

namespace symmem::testing {
namespace {

using selftest::Graph;

SYMMEM_API_SUITE(Replays, setup.on_gpu() && !setup.has_vendor());
SYMMEM_API_SUITE(Graphs, setup.on_gpu() && !setup.in_processes());
SYMMEM_API_SUITE(ReplayingProcesses, setup.is_time_sliced());

TEST_P(Replays, AThousandAreExactWithASlowRankAndEagerCalls) {
  run(2, [](const Member& member, RankContext& context) {
    CaseRunner runner(context, 64 * kKiB);
    const AllReduceCase captured = {.type = DataType::bfloat16, .count = 4096};
    const Graph graph = runner.capture(captured);
    member.meet();
    for (int replay = 0; replay < 1000; ++replay) {
      if (replay % 20 == member.number()) sleep_ms(1);
      ASSERT_EQ(runner.replay(captured, graph), "") << "replay " << replay;
      if (replay % 33 != 0) continue;
      const AllReduceCase eager = {.algorithm = selftest::kForcedAlgorithms[replay % 4]};
      ASSERT_EQ(runner.run(eager), "") << describe(eager) << " after replay " << replay;
    }
  });
}

TEST_P(Graphs, StayValidAfterALargerEagerCall) {
  run(2, [](const Member& member, RankContext& context) {
    CaseRunner runner(context, 64 * kMiB);
    const AllReduceCase small = {.count = kMiB / 4, .placement = Placement::ordinary};
    const Graph graph = runner.capture(small);
    member.meet();
    EXPECT_EQ(runner.run(AllReduceCase{.count = 64 * kMiB / 4, .placement = Placement::ordinary}),
              "");
    EXPECT_EQ(runner.replay(small, graph), "");
  });
}

TEST_P(Graphs, CaptureARendezvousOnlyIfEverySegmentIsMapped) {
  run(2, [](const Member& member, RankContext& context) {
    const Group& group = context.group();
    const Buffer<Word> known = make_window(context, 100, 9).local();
    const Buffer<Word> mapped = allocate(context, 100);
    // On one rank alone, it lies in a new segment.
    const Buffer<Word> fresh =
        member.is(1) ? member.make_pool().allocate<Word>(100) : allocate(context, 100);
    write(context, mapped, 1 + member.number());
    member.meet();
    const Graph graph = context.capture([&] {
      EXPECT_TRUE(rejects([&] { group.rendezvous(fresh, context.options()); }, {"capture"}));
      EXPECT_TRUE(rejects([&] { context.synchronize(); }, {"capture"}));
      group.rendezvous(known, context.options());
      const Window<Word> window = group.rendezvous(mapped, context.options());
      window.barrier(0, context.options());
      window.get(member.next(), known, context.options());
      all_reduce(group, known, known, ReduceOp::sum, context.options());
    });
    member.meet();
    context.replay(graph);
    context.synchronize();
    EXPECT_EQ(read(context, known), Words(100, 3));
    group.rendezvous(fresh, context.options());
    expect_sum(context, fresh);
  });
}

TEST_P(ReplayingProcesses, LearnOfADeathFromTheCheckAndTheCallback) {
  const auto body = [](const Member& member) {
    std::atomic<int> blamed = Error::kNoRank;
    RankContext context(
        member.join({.on_failure = [&](const Error& error) { blamed = error.rank(); }}));
    const Buffer<Word> buffer = make_window(context, 1000).local();
    const Graph graph = context.capture(
        [&] { all_reduce(context.group(), buffer, buffer, ReduceOp::sum, context.options()); });
    context.replay(graph);
    context.synchronize();
    member.meet();
    if (member.is(1)) {
      sleep_ms(50);
      member.die();
    }
    for (int replay = 0; replay < 100; ++replay) context.replay(graph);
    read(context, buffer);  // Waits for the replays, and asks the group nothing.
    EXPECT_TRUE(member.follows_death_promptly());
    wait_until([&] { return blamed == 1; });
    EXPECT_TRUE(raises([&] { context.group().check(); }, {ErrorCode::peer_lost, 1}));
  };
  start(2, body, with_death_of(1));
}

}  // namespace
}  // namespace symmem::testing
