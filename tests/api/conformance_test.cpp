#include "selftest/conformance.hpp"

#include <sched.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>

#include "api/fixture.hpp"
#include "exec/cpu/simd/kernels.hpp"
#include "harness/system.hpp"

namespace symmem::testing {
namespace {

using selftest::Depth;

SYMMEM_API_SUITE(Conformance, true);
SYMMEM_API_SUITE(HostConformance, !setup.on_gpu());
SYMMEM_API_SUITE(Simd, !setup.on_gpu() && !setup.in_processes());
/// Every kernel once, on little data and few blocks: for compute-sanitizer.
SYMMEM_API_SUITE(Smoke, true);

/// Time for an emulator or a sanitizer.
const ProcessOptions kUnhurried = {.watchdog = std::chrono::seconds(280)};

void expect_conformance(const Group& group, Depth depth) {
  selftest::run_conformance(group, depth, [](const selftest::SectionResult& section) {
    EXPECT_GT(section.cases, 0) << section.name;
    std::string first;
    for (std::size_t index = 0; index < std::min<std::size_t>(section.wrong.size(), 10); ++index) {
      first += "\n  " + section.wrong[index];
    }
    EXPECT_EQ(section.wrong.size(), 0) << "of " << section.cases << " in " << section.name << first;
  });
}

// As subgroups of one world, so that a GPU creates each context only once.
TEST_P(Conformance, HoldsWith1And2And3And5And8Ranks) {
  const bool is_slow = GetParam().in_processes() && (GetParam().on_gpu() || is_emulated());
  const auto body = [&](const Member& member) {
    const Group world = member.join();
    for (const int size : {1, 2, 3, 5, 8}) {
      SCOPED_TRACE(std::to_string(size) + " ranks");
      std::vector<int> ranks(size);
      std::iota(ranks.begin(), ranks.end(), 0);
      if (member.number() < size) {
        expect_conformance(size == world.size() ? world : world.subgroup(ranks),
                           is_slow ? Depth::quick : Depth::full);
      }
      member.meet();
    }
  };
  start(8, body, kUnhurried);
}

TEST_P(HostConformance, NoticesWrongResultsAndOverruns) {
  run(2, [](const Member&, Workbench& bench) {
    AllReduceRig rig(bench, 64 * kKiB);
    const auto verdict_on = [&](const AllReduceCase& actual_call) {
      rig.load({});
      rig.enqueue(actual_call);
      EXPECT_NE(rig.check_untouched(), "");
      return rig.check_result();
    };
    EXPECT_EQ(verdict_on({}), "");
    EXPECT_TRUE(verdict_on({.count = 999}).starts_with("output: 1 of 1000 elements differ"));
    EXPECT_EQ(verdict_on({.count = 1001}), "output: bytes after it were overwritten");
    EXPECT_NE(verdict_on({.op = ReduceOp::max}), "");
  });
}

TEST_P(Simd, EveryLevelConforms) {
  for (const auto* level : detail::simd::supported_levels()) {
    SCOPED_TRACE(level->name);
    ::setenv("SYMMEM_SIMD", std::string(level->name).c_str(), 1);
    const auto body = [](const Member& member) { expect_conformance(member.join(), Depth::full); };
    start(3, body, kUnhurried);
  }
  ::setenv("SYMMEM_SIMD", "mmx", 1);
  start(2, [](const Member& member) {
    EXPECT_TRUE(rejects([&] { member.join(); }, {"SYMMEM_SIMD", "mmx"}));
  });
  ::unsetenv("SYMMEM_SIMD");
}

TEST_P(HostConformance, HoldsWithTheMostRanks) {
  run(most_ranks(), [](const Member&, Workbench& bench) {
    AllReduceRig rig(bench, 64 * kKiB);
    for (const Algorithm algorithm : selftest::kForcedAlgorithms) {
      const AllReduceCase call = {.count = 701, .algorithm = algorithm};
      EXPECT_EQ(rig.run(call), "") << describe(call);
    }
    expect_working(bench);
  });
}

// Ranks that only spun would take a scheduler tick for each call, and meet the watchdog.
TEST_P(HostConformance, EightRanksProgressOnOneCore) {
  const int core = ::sched_getcpu();
  start(8, [&](const Member& member) {
    cpu_set_t cores;
    CPU_ZERO(&cores);
    CPU_SET(core, &cores);
    ASSERT_EQ(::sched_setaffinity(0, sizeof(cores), &cores), 0);
    const Group group = member.join();
    for (Word round = 0; round < 3000; ++round) {
      std::array value = {round};
      all_reduce(group, value, value);
      ASSERT_EQ(value[0], 8 * round);
    }
  });
}

TEST_P(Smoke, EveryKernelRuns) {
  const auto body = [](const Member& member, Workbench& bench) {
    const Window<Word> window = make_window(bench, 1);
    AllReduceRig rig(bench, 64 * kKiB);
    for (const Algorithm algorithm : selftest::kForcedAlgorithms) {
      for (AllReduceCase call :
           {AllReduceCase{.type = DataType::float32},
            {.type = DataType::float64, .output_shift = 1},
            {.type = DataType::float16, .input_shift = 3},
            {.type = DataType::bfloat16, .placement = Placement::symmetric_in_place},
            {.type = DataType::int8, .op = ReduceOp::max}}) {
        call.count = 8001;
        call.algorithm = algorithm;
        call.max_blocks = 2;
        EXPECT_EQ(rig.run(call), "") << describe(call);
      }
    }
    EXPECT_TRUE(rejects([&] { rig.enqueue({.op = ReduceOp::bit_or}); }));
    window.signal(member.next(), 1, bench.options());
    window.wait(member.previous(), 1, bench.options());
    window.barrier(0, bench.options());
    barrier(bench.group(), bench.options());
    bench.synchronize();
  };
  run(3, body, kUnhurried);
}

}  // namespace
}  // namespace symmem::testing
