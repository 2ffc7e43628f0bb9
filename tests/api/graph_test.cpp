#include <atomic>

#include "api/fixture.hpp"

namespace symmem::testing {
namespace {

using selftest::Graph;

SYMMEM_API_SUITE(Replays, setup.on_gpu());
SYMMEM_API_SUITE(Graphs, setup.on_gpu() && !setup.in_processes());
SYMMEM_API_SUITE(ReplayingProcesses, setup.is_time_sliced());

TEST_P(Replays, AThousandAreExactWithASlowRankAndEagerCalls) {
  run(2, [](const Member& member, Workbench& bench) {
    AllReduceRig rig(bench, 64 * kKiB);
    const AllReduceCase captured = {.type = DataType::bfloat16, .count = 4096};
    const Graph graph = bench.capture([&] { rig.enqueue(captured); });
    member.meet();
    for (int replay = 0; replay < 1000; ++replay) {
      rig.load(captured);
      if (replay % 20 == member.number()) sleep_ms(1);
      bench.replay(graph);
      ASSERT_EQ(rig.check_result(), "") << "replay " << replay;
      if (replay % 33 != 0) continue;
      const AllReduceCase eager = {.algorithm = selftest::kForcedAlgorithms[replay % 4]};
      ASSERT_EQ(rig.run(eager), "") << describe(eager) << " after replay " << replay;
    }
  });
}

TEST_P(Graphs, StayValidAfterALargerEagerCall) {
  run(2, [](const Member& member, Workbench& bench) {
    AllReduceRig rig(bench, 64 * kMiB);
    const AllReduceCase small = {.count = kMiB / 4, .placement = Placement::ordinary};
    const Graph graph = bench.capture([&] { rig.enqueue(small); });
    member.meet();
    EXPECT_EQ(rig.run({.count = 64 * kMiB / 4, .placement = Placement::ordinary}), "");
    rig.load(small);
    bench.replay(graph);
    EXPECT_EQ(rig.check_result(), "");
  });
}

TEST_P(Graphs, RefuseAFirstRendezvousButNotARepeat) {
  run(2, [](const Member& member, Workbench& bench) {
    const Group& group = bench.group();
    const Buffer<Word> known = make_window(bench, 100, 3).local();
    const Buffer<Word> fresh = allocate(bench, 100);
    const Graph graph = bench.capture([&] {
      EXPECT_TRUE(rejects([&] { group.rendezvous(fresh, bench.options()); }, {"capture"}));
      EXPECT_TRUE(rejects([&] { bench.synchronize(); }, {"capture"}));
      group.rendezvous(known, bench.options());
      all_reduce(group, known, known, ReduceOp::sum, bench.options());
    });
    member.meet();
    bench.replay(graph);
    bench.synchronize();
    EXPECT_EQ(read(bench, known), Words(100, 6));
    group.rendezvous(fresh, bench.options());
    expect_sum(bench, fresh);
  });
}

TEST_P(ReplayingProcesses, LearnOfADeathFromTheCheckAndTheCallback) {
  const auto body = [](const Member& member) {
    std::atomic<int> blamed = Error::kNoRank;
    Workbench bench(
        member.join({.on_failure = [&](const Error& error) { blamed = error.rank(); }}));
    const Buffer<Word> buffer = make_window(bench, 1000).local();
    const Graph graph = bench.capture(
        [&] { all_reduce(bench.group(), buffer, buffer, ReduceOp::sum, bench.options()); });
    bench.replay(graph);
    bench.synchronize();
    member.meet();
    if (member.is(1)) {
      sleep_ms(50);
      member.die();
    }
    for (int replay = 0; replay < 100; ++replay) bench.replay(graph);
    read(bench, buffer);  // Waits for the replays, and asks the group nothing.
    EXPECT_TRUE(member.follows_death_promptly());
    wait_until([&] { return blamed == 1; });
    EXPECT_TRUE(raises([&] { bench.group().check(); }, {ErrorCode::peer_lost, 1}));
  };
  start(2, body, with_death_of(1));
}

}  // namespace
}  // namespace symmem::testing
