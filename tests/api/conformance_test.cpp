#include "selftest/conformance.hpp"

#include <sched.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>

#include "api/fixture.hpp"
#include "exec/cpu/simd/kernels.hpp"
#include "group/group_access.hpp"
#include "group/group_state.hpp"
#include "harness/system.hpp"
#include "operations/routed/selftest.hpp"
#include "protocol/common.hpp"

namespace symmem::testing {
namespace {

using selftest::Depth;

/// For the other backends, see tests/vendor.
SYMMEM_API_SUITE(Conformance, setup.backend <= Backend::cuda);
SYMMEM_API_SUITE(HostConformance, !setup.on_gpu());
SYMMEM_API_SUITE(Simd, !setup.on_gpu() && !setup.in_processes());
SYMMEM_API_SUITE(Links, setup.backend == Backend::cuda && !setup.in_processes());
/// Every kernel, on little data: for compute-sanitizer, and for each backend of a GPU.
SYMMEM_API_SUITE(Smoke, setup.on_gpu() ? !setup.in_processes() : setup.in_processes());

class Multicast : public ApiTest {
 protected:
  /// Starts three ranks, or skips the test.
  static void on_a_switch(const std::function<void(const Member&)>& body) {
    // The fake driver's GPUs are then on a switch; the real one ignores it.
    ::setenv("SYMMEM_FAKE_MULTICAST", "1", 1);
    const auto checked = [&](const Member& member) {
      if (device_count() < member.size() || !has_multicast_support(member.device())) {
        GTEST_SKIP() << "multicast needs " << member.size() << " GPUs on an NVSwitch";
      }
      body(member);
    };
    start(3, checked, kUnhurried);
    ::unsetenv("SYMMEM_FAKE_MULTICAST");
  }
};
INSTANTIATE_TEST_SUITE_P(, Multicast, ::testing::Values(Setup{Backend::cuda, Hosting::threads}),
                         ::testing::PrintToStringParamName());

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

// As subgroups of one world, so that a GPU creates each context only once. Protocols are the same
// for threads and for processes, so each size runs in full as one of them, and quickly as the
// other.
TEST_P(Conformance, HoldsWith1And2And3And5And8Ranks) {
  const bool are_processes_slow = GetParam().on_gpu() || is_emulated();
  const auto body = [&](const Member& member) {
    const Group world = member.join();
    for (const int size : {1, 2, 3, 5, 8}) {
      SCOPED_TRACE(std::to_string(size) + " ranks");
      std::vector<int> ranks(size);
      std::iota(ranks.begin(), ranks.end(), 0);
      const bool is_for_processes = !are_processes_slow && (size == 2 || size == 5);
      if (member.number() < size) {
        expect_conformance(
            size == world.size() ? world : world.subgroup(ranks),
            is_for_processes == GetParam().in_processes() ? Depth::full : Depth::quick);
      }
      member.meet();
    }
  };
  start(8, body, kUnhurried);
}

// One GPU would otherwise never run what stages data between several.
TEST_P(Links, ConformWithTheirProtocols) {
  const auto body = [](const Member& member) {
    if (device_count() > 1) GTEST_SKIP() << "with several GPUs, Conformance does this";
    const Group group = member.join();
    (*detail::GroupAccess::state(group).lanes)[0].geometry.layout.has_links = true;
    expect_conformance(group, Depth::full);
  };
  start(5, body, kUnhurried);
}

TEST_P(HostConformance, NoticesWrongResultsAndOverruns) {
  run(2, [](const Member&, RankContext& context) {
    CaseRunner runner(context, 64 * kKiB);
    const auto verdict_on = [&](std::size_t count, ReduceOp op = ReduceOp::sum) {
      CaseData expected = runner.load(AllReduceCase{.count = 1000});
      // Where the case's own operands are.
      CaseData twin = runner.next_data();
      const ArrayRef input =
          twin.add("", selftest::Memory::symmetric, DataType::float32, count).array();
      const ArrayRef output =
          twin.add("", selftest::Memory::symmetric, DataType::float32, count).array();
      EXPECT_EQ(expected.check_untouched(), "");
      all_reduce(context.group(), input, output, op);
      EXPECT_NE(expected.check_untouched(), "");
      return expected.check();
    };
    EXPECT_EQ(verdict_on(1000), "");
    EXPECT_TRUE(verdict_on(999).starts_with("output: 1 of 1000 elements differ"));
    EXPECT_EQ(verdict_on(1001), "output: bytes after it were overwritten");
    EXPECT_NE(verdict_on(1000, ReduceOp::max), "");
  });
}

TEST_P(HostConformance, NoticesAWrongOperandAndAFalseClaim) {
  run(2, [](const Member&, RankContext& context) {
    CaseRunner runner(context, 64 * kKiB);
    const selftest::TestCase honest =
        selftest::case_of({.operation = &selftest::routed_operations()[3],
                           .algorithm = Algorithm::staged,
                           .columns = 9});
    const auto verdict_on = [&](Algorithm claim) {
      selftest::TestCase idle = honest;
      idle.set_up = [&](CaseData& data) {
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
  on_a_switch([](const Member& member) {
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
                                broadcast(group, whole, 2, options),
                                barrier(group, options)};
      EXPECT_EQ(used, std::vector(used.size(), Algorithm::multicast));
      EXPECT_EQ(all_reduce(group, part, part, ReduceOp::max, options), Algorithm::packet);
      context.synchronize();
      expect_conformance(group, Depth::full);
    });
  });
}

TEST_P(Multicast, StoresUnaskedButSumsOnlyIfTheGroupAsks) {
  const auto check = [](const Member& member, RankContext& context, bool has_asked) {
    const Group& group = context.group();
    const Options options = {.stream = context.stream()};
    const Window<float> window = make_window(context, kMiB).as<float>();
    // More than the staging area holds, and not whole vectors.
    const Buffer<float> ordinary = allocate(context, 4 * kMiB + 1).as<float>();
    EXPECT_EQ(broadcast(group, window.local(), 1, options), Algorithm::multicast);
    for (const Buffer<float>& data :
         {window.local(), ordinary, member.is(1) ? ordinary.slice(0, kMiB) : window.local()}) {
      std::vector<float> values(data.size());
      std::vector<float> sums(data.size());
      for (std::size_t i = 0; i < values.size(); ++i) {
        values[i] = static_cast<float>(i % 1021 + group.rank());
        sums[i] = static_cast<float>(i % 1021 * 3 + 3);
      }
      copy(group, values, data, options);
      const Algorithm used = all_reduce(group, data, data, ReduceOp::sum, options);
      EXPECT_EQ(used == Algorithm::multicast, has_asked);
      copy(group, data, values, options);
      context.synchronize();
      EXPECT_TRUE(values == sums);
    }
    EXPECT_EQ(all_reduce(group, window.local(), window.local(), ReduceOp::max, options),
              Algorithm::two_shot);
    context.synchronize();
  };
  on_a_switch([&](const Member& member) {
    in_new_group(member,
                 [&](const Member&, RankContext& context) { check(member, context, false); });
    in_new_group(member, [&](const Member&, RankContext& context) { check(member, context, true); },
                 {.sum_algorithm = Algorithm::multicast});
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
  run(most_ranks(), [](const Member&, RankContext& context) {
    CaseRunner runner(context, 64 * kKiB);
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

TEST_P(Smoke, EveryOperationRuns) {
  const auto body = [](const Member&, RankContext& context) {
    reject_a_call(context);
    context.synchronize();
    context.meet_on_host();
    expect_conformance(context.group(), Depth::quick);
  };
  run(3, body, kUnhurried);
}

// They need a power of two of ranks, and aligned sizes.
TEST_P(Smoke, TheUnrolledKernelsRun) {
  run(4, [](const Member&, RankContext& context) {
    CaseRunner runner(context, 64 * kKiB);
    for (const DataType type : {DataType::float32, DataType::float16, DataType::bfloat16}) {
      EXPECT_EQ(runner.run(AllReduceCase{.type = type, .count = 512}), "");
      for (const selftest::RoutedOperation& operation : selftest::routed_operations()) {
        const selftest::RoutedCase call = {.operation = &operation, .type = type, .columns = 128};
        if (!selftest::accepts(operation, Algorithm::packet, call.placement)) continue;
        EXPECT_EQ(runner.run(selftest::case_of(call)), "") << operation.name;
      }
    }
  });
}

/// Runs a protocol that meets no peer, as calls across hosts do. One GPU may not allow those.
void launch_alone(const RankContext& context, const detail::Protocol& protocol, detail::Call work,
                  std::span<std::byte* const> sources, std::span<std::byte* const> targets) {
  detail::GroupState& state = detail::GroupAccess::state(context.group());
  constexpr int kBlocks = 3;
  work.lane = (*state.lanes)[0].own;
  work.layout = state.executor->geometry().layout;
  work.watch = state.watch(context.options());
  work.world_size = static_cast<int>(sources.size());
  work.part_shift = 0;
  work.piece_bytes = detail::round_up(work.bytes / kBlocks + 1, detail::kLinePair);
  const std::vector lanes(sources.size(), work.lane);
  const detail::Remote remote{{lanes.data(), 0}, {sources.data(), 0}, {targets.data(), 0}};
  const int blocks = context.group().device().is_cuda() ? kBlocks : 1;
  if (blocks == 1) work.piece_bytes = work.bytes;
  EXPECT_TRUE(state.executor->run(protocol, work, remote, blocks, context.stream()));
}

TEST_P(Smoke, TheKernelsOfCallsAcrossHostsRun) {
  run(1, [](const Member&, RankContext& context) {
    constexpr std::size_t kCount = 1000;
    CaseRunner runner(context, 64 * kKiB);
    const auto add = [](CaseData& data, DataType type) -> selftest::Operand& {
      return data.add("array", selftest::Memory::ordinary, type, kCount);
    };
    for (const DataType type : selftest::kDataTypes) {
      SCOPED_TRACE(to_string(type));
      CaseData data = runner.next_data();
      std::vector<std::byte*> sources;
      std::vector<std::vector<std::byte>> terms;
      for (int source = 0; source < 3; ++source) {
        selftest::Operand& term = add(data, type);
        term.give(data.pattern(type, source));
        sources.push_back(term.data);
        terms.push_back(term.before);
      }
      selftest::Operand& sum = add(data, type);
      sum.expect(0, selftest::reduce(terms, type, ReduceOp::sum));
      const bool is_narrow = detail::accumulator_type(type) != type;
      selftest::Operand& wide = add(data, DataType::float32);
      selftest::Operand& narrow = add(data, type);
      if (is_narrow) {
        wide.expect(0, selftest::bytes_of(selftest::to_floats(terms[0], type)));
        narrow.expect(0, terms[0]);
      }
      data.load();

      detail::Call fold{};
      fold.output = sum.data;
      fold.bytes = sum.before.size();
      fold.type = type;
      fold.op = ReduceOp::sum;
      launch_alone(context, detail::protocols::fold_arrays, fold, sources, sources);
      const auto convert = [&](std::byte* from, DataType given, const selftest::Operand& to) {
        detail::Call work{};
        work.bytes = kCount * size_of(given);
        work.set(detail::Conversion(given, to.type));
        launch_alone(context, detail::protocols::convert_array, work,
                     std::array{from, from + work.bytes}, std::array{to.data, to.data});
      };
      if (is_narrow) {
        convert(sources[0], type, wide);
        convert(wide.data, DataType::float32, narrow);
      }
      EXPECT_EQ(data.check(), "");
    }
  });
}

}  // namespace
}  // namespace symmem::testing
