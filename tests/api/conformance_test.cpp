#include "selftest/conformance.hpp"

#include <sched.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>

#include "api/fixture.hpp"
#include "exec/cpu/simd/kernels.hpp"
#include "harness/system.hpp"
#include "selftest/routed_cases.hpp"
#include "selftest/sections.hpp"

namespace symmem::testing {
namespace {

using selftest::Depth;

/// For the other backends, see tests/vendor.
SYMMEM_API_SUITE(Conformance, setup.backend <= Backend::cuda);
SYMMEM_API_SUITE(HostConformance, !setup.on_gpu());
SYMMEM_API_SUITE(Simd, !setup.on_gpu() && !setup.in_processes());
SYMMEM_API_SUITE(Multicast, setup.backend == Backend::cuda && !setup.in_processes());
/// Every kernel once, on little data and few blocks: for compute-sanitizer.
SYMMEM_API_SUITE(Smoke, setup.backend <= Backend::cuda);

void expect_right(const selftest::SectionResult& section) {
  EXPECT_GT(section.cases, 0) << section.name;
  std::string first;
  for (std::size_t index = 0; index < std::min<std::size_t>(section.wrong.size(), 10); ++index) {
    first += "\n  " + section.wrong[index];
  }
  EXPECT_EQ(section.wrong.size(), 0) << "of " << section.cases << " in " << section.name << first;
}

void expect_conformance(const Group& group, Depth depth) {
  selftest::run_conformance(group, depth, expect_right);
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
  run(2, [](const Member&, RankContext& context) {
    AllReduceRunner runner(context, 64 * kKiB);
    const auto verdict_on = [&](const AllReduceCase& actual_call) {
      runner.load({});
      runner.enqueue(actual_call);
      EXPECT_NE(runner.check_untouched(), "");
      return runner.check_result();
    };
    EXPECT_EQ(verdict_on({}), "");
    EXPECT_TRUE(verdict_on({.count = 999}).starts_with("output: 1 of 1000 elements differ"));
    EXPECT_EQ(verdict_on({.count = 1001}), "output: bytes after it were overwritten");
    EXPECT_NE(verdict_on({.op = ReduceOp::max}), "");
  });
}

TEST_P(HostConformance, NoticesAWrongOperandAndAFalseClaim) {
  run(2, [](const Member&, RankContext& context) {
    selftest::CaseRunner runner(context, 64 * kKiB);
    const selftest::TestCase honest =
        selftest::case_of({.operation = &selftest::routed_operations()[3],
                           .algorithm = Algorithm::staged,
                           .columns = 9});
    const auto verdict_on = [&](Algorithm claim) {
      selftest::TestCase idle = honest;
      idle.set_up = [&](selftest::CaseData& data) {
        honest.set_up(data);
        data.call = [claim](const Options&) { return claim; };
      };
      return runner.run(idle);
    };
    EXPECT_EQ(runner.run(honest), "");
    EXPECT_TRUE(verdict_on(Algorithm::staged).starts_with("output: 18 of 18 elements differ"));
    EXPECT_EQ(verdict_on(Algorithm::packet), "it claims to have used packet");
  });
}

// Where there is multicast, the suite counts a call that could use it and does not as wrong.
TEST_P(Multicast, RunsWhereverItCanAndConforms) {
  // The fake driver's GPUs are then on a switch; the real one ignores it.
  ::setenv("SYMMEM_FAKE_MULTICAST", "1", 1);
  const auto body = [](const Member& member) {
    if (device_count() < member.size() || !has_multicast_support(member.device())) {
      GTEST_SKIP() << "multicast needs " << member.size() << " GPUs on an NVSwitch";
    }
    in_new_group(member, [](const Member&, RankContext& context) {
      const Group& group = context.group();
      const Window<float> window = make_window(context, 1024).as<float>();
      ASSERT_TRUE(window.has_multicast_support()) << window.multicast_reason();
      const Buffer<float> whole = window.local().slice(0, 48);
      const Buffer<float> part = window.local().slice(512, 16);
      const Buffer<float> ordinary = allocate(context, 16).as<float>();
      const Options options = {.stream = context.stream(), .algorithm = Algorithm::multicast};
      const std::vector used = {all_reduce(group, whole, whole, ReduceOp::sum, options),
                                all_reduce(group, part, ordinary, ReduceOp::sum, options),
                                reduce(group, part, ordinary, 1, ReduceOp::sum, options),
                                reduce_scatter(group, whole, ordinary, ReduceOp::sum, options),
                                all_gather(group, ordinary, whole, options),
                                barrier(group, options)};
      EXPECT_EQ(used, std::vector(used.size(), Algorithm::multicast));
      EXPECT_EQ(all_reduce(group, part, part, ReduceOp::max, options), Algorithm::packet);
      context.synchronize();
      expect_conformance(group, Depth::full);
    });
  };
  start(3, body, kUnhurried);
  ::unsetenv("SYMMEM_FAKE_MULTICAST");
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
  run(most_ranks(), [](const Member&, RankContext& context) {
    AllReduceRunner runner(context, 64 * kKiB);
    for (const Algorithm algorithm : selftest::kForcedAlgorithms) {
      const AllReduceCase call = {.count = 701, .algorithm = algorithm};
      EXPECT_EQ(runner.run(call), "") << describe(call);
    }
    expect_working(context);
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
  const auto body = [](const Member& member, RankContext& context) {
    const Window<Word> window = make_window(context, 1);
    AllReduceRunner runner(context, 64 * kKiB);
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
        EXPECT_EQ(runner.run(call), "") << describe(call);
      }
    }
    EXPECT_TRUE(rejects([&] { runner.enqueue({.op = ReduceOp::bit_or}); }));
    window.signal(member.next(), 1, context.options());
    window.wait(member.previous(), 1, context.options());
    window.barrier(0, context.options());
    barrier(context.group(), context.options());
    context.synchronize();
  };
  run(3, body, kUnhurried);
}

TEST_P(Smoke, EveryOtherOperationRuns) {
  const auto body = [](const Member&, RankContext& context) {
    for (const auto check :
         {selftest::check_collectives, selftest::check_tiles, selftest::check_messages,
          selftest::check_one_sided, selftest::check_splits, selftest::check_experts,
          selftest::check_norm}) {
      selftest::SectionResult section = {.name = "a quick section"};
      check(context, Depth::quick, section);
      expect_right(section);
    }
  };
  run(3, body, kUnhurried);
}

}  // namespace
}  // namespace symmem::testing
