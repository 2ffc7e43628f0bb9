#include <array>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstring>
#include <thread>

#include "api/fixture.hpp"
#include "exec/limits.hpp"
#include "group/group_access.hpp"
#include "harness/system.hpp"

namespace symmem::testing {
namespace {

using selftest::kForcedAlgorithms;

SYMMEM_API_SUITE(AllReduce, !setup.is_time_sliced() && !setup.has_vendor());
/// Once for each backend.
SYMMEM_API_SUITE(HugeBuffers, setup.on_gpu() != setup.in_processes());

// Worked out by hand, so that the library and its reference cannot share a misreading.
TEST_P(AllReduce, FollowsTheRulesForNumbers) {
  struct Row {
    DataType type;
    ReduceOp op;
    std::array<std::uint64_t, 3> inputs;
    std::uint64_t result;
  };
  static constexpr Row kRows[] = {
      // (1 + 2^24) - 2^24 is 0; from any other start it is 1.
      {DataType::float32, ReduceOp::sum, {0x3F800000, 0x4B800000, 0xCB800000}, 0},
      // 256 + 1 + 1 is 258 only if it is rounded once.
      {DataType::bfloat16, ReduceOp::sum, {0x4380, 0x3F80, 0x3F80}, 0x4381},
      // The largest float16 thrice: the sum does not fit, but the mean does.
      {DataType::float16, ReduceOp::avg, {0x7BFF, 0x7BFF, 0x7BFF}, 0x7BFF},
      {DataType::float32, ReduceOp::sum, {1, 2, 4}, 7},  // Subnormals.
      {DataType::float32, ReduceOp::sum, {0x80000000, 0x80000000, 0x80000000}, 0x80000000},
      {DataType::float32, ReduceOp::min, {0, 0x80000000, 0}, 0x80000000},
      {DataType::float32, ReduceOp::max, {0x80000000, 0, 0x80000000}, 0},
      {DataType::float32, ReduceOp::max, {0x3F800000, 0xFFC00001, 0x7F800000}, 0x7FFFFFFF},
      {DataType::float16, ReduceOp::min, {0x7E01, 0xFC00, 0}, 0x7FFF},
      // 100 + 100 + 1 wraps to -55, whose third is -18.
      {DataType::int8, ReduceOp::avg, {100, 100, 1}, 0xEE},
      {DataType::int32, ReduceOp::product, {0x10000, 0x10001, 3}, 0x30000}};
  run(3, [](const Member& member, RankContext& context) {
    const auto window = make_window(context, 2);
    void* const data = window.local().data();
    const auto reduce = [&](const Group& group, DataType type, ReduceOp op, std::uint64_t bits) {
      context.upload(data, std::as_bytes(std::span(&bits, 1)));
      all_reduce(group, {data, 1, type}, {data, 1, type}, op, context.options());
      return read(context, window.local());
    };
    for (const Row& row : kRows) {
      EXPECT_EQ(reduce(context.group(), row.type, row.op, row.inputs[member.number()]),
                (Words{static_cast<Word>(row.result), 0}))
          << "row " << &row - kRows;
    }
    member.meet();
    const Group alone = context.group().subgroup(std::array{member.number()});
    EXPECT_EQ(reduce(alone, DataType::float32, ReduceOp::sum, 0xFFC00001)[0], 0x7FFFFFFF);
  });
}

TEST_P(AllReduce, ChoosesBySizeAndByWhatIsSymmetric) {
  run(3, [](const Member& member, RankContext& context) {
    const Buffer<Word> buffer = allocate(context, kMiB);
    member.meet();
    const auto choice_for = [&](const Buffer<Word>& operand) {
      const Algorithm algorithm =
          all_reduce(context.group(), operand, operand, ReduceOp::sum, context.options());
      context.synchronize();
      return to_string(algorithm);
    };
    EXPECT_EQ(choice_for(buffer), "staged");
    context.group().rendezvous(buffer, context.options());  // The window need not be kept.
    EXPECT_EQ(choice_for(buffer), "two_shot");
    EXPECT_EQ(choice_for(buffer.slice(5, 2)), "packet");
  });
}

TEST_P(AllReduce, RejectsBadArgumentsAndGoesOn) {
  run(2, [](const Member& member, RankContext& context) {
    constexpr std::size_t kCount = 2 * kMiB / sizeof(Word);
    const Buffer<Word> symmetric = make_window(context, kCount, 7).local();
    const Buffer<Word> ordinary = allocate(context, kCount);
    write(context, ordinary, 8);
    member.meet();

    const auto expect_rejected = [&](const std::string& mention, ConstArrayRef input,
                                     ArrayRef output, Options options = {},
                                     ReduceOp op = ReduceOp::sum) {
      options.stream = context.stream();
      EXPECT_TRUE(rejects([&] { all_reduce(context.group(), input, output, op, options); },
                          {"all_reduce", mention}));
    };
    const auto raw = [&](std::size_t byte, std::size_t count, DataType type = DataType::int32) {
      return ArrayRef(symmetric.as<std::byte>().data() + byte, count, type);
    };
    expect_rejected("packet", symmetric, symmetric, {.algorithm = Algorithm::packet});
    expect_rejected("symmetric input", ordinary, symmetric, {.algorithm = Algorithm::one_shot});
    expect_rejected("symmetric input", ordinary, symmetric, {.algorithm = Algorithm::two_shot});
    expect_rejected("symmetric output", symmetric, ordinary, {.algorithm = Algorithm::two_shot});
    expect_rejected("99", symmetric, symmetric, {.algorithm = Algorithm{99}});
    expect_rejected("lane 1", symmetric, symmetric, {.lane = 1});
    expect_rejected("lane -1", symmetric, symmetric, {.lane = -1});
    expect_rejected("timeout", symmetric, symmetric, {.timeout = Duration(-1)});
    expect_rejected("max_blocks", symmetric, symmetric, {.max_blocks = -1});
    expect_rejected("float32", symmetric.as<float>(), ordinary.as<float>(), {}, ReduceOp::bit_xor);
    expect_rejected("99", symmetric, symmetric, {}, ReduceOp{99});
    expect_rejected("float32", symmetric, ordinary.as<float>());
    expect_rejected("9", symmetric.slice(0, 10), ordinary.slice(0, 9));
    expect_rejected("overlap", symmetric.slice(0, 10), symmetric.slice(9, 10));
    expect_rejected("overlap", symmetric.slice(1, 10), symmetric.slice(0, 10));
    expect_rejected("null", {nullptr, 1, DataType::int32}, raw(0, 1));
    expect_rejected("aligned", raw(2, 1), raw(2, 1));
    expect_rejected("99", raw(0, 1, DataType{99}), raw(0, 1, DataType{99}));
    expect_rejected("end", raw(4, kCount), raw(4, kCount));
    expect_rejected("overflow", raw(0, ~std::size_t{0} / 4 + 2), raw(0, ~std::size_t{0} / 4 + 2));
    if (member.device().is_cuda()) {
      Words on_host(4);
      expect_rejected("device", on_host, raw(0, 4));
      expect_rejected("host", raw(0, 4), Pool().allocate<Word>(4));
    }

    EXPECT_EQ(read(context, symmetric), Words(kCount, 7));
    EXPECT_EQ(read(context, ordinary), Words(kCount, 8));
    all_reduce(context.group(), {nullptr, 0, DataType::int32}, {nullptr, 0, DataType::int32},
               ReduceOp::sum, context.options());
    expect_sum(context, symmetric);
  });
}

TEST_P(AllReduce, IsExactWhileEpochsWrap) {
  start(3, [](const Member& member) {
    for (const int bits : {16, 31, 32}) {
      // A flag that holds 32 bits of the epoch is zero at 2^32: each algorithm gets that call once.
      for (std::size_t first = 0; first < (bits == 32 ? kForcedAlgorithms.size() : 1); ++first) {
        in_new_group(member, [&](const Member&, RankContext& context) {
          detail::GroupAccess::set_epoch(context.group(), (std::uint64_t{1} << bits) - 5);
          CaseRunner runner(context, 64 * kKiB);
          for (std::size_t turn = first; turn < first + 10; ++turn) {
            if (member.is(static_cast<int>(turn % 3))) sleep_ms(1);
            const AllReduceCase call = {.count = 9001, .algorithm = kForcedAlgorithms[turn % 4]};
            EXPECT_EQ(runner.run(call), "") << "near 2^" << bits << ", " << describe(call);
          }
        });
      }
    }
  });
}

TEST_P(AllReduce, OfOrdinaryMemoryIsExactAroundTheStagingSize) {
  run(2, [](const Member& member, RankContext& context) {
    const std::size_t staging = detail::staging_bytes(member.device());
    CaseRunner runner(context, staging * 7 / 2);
    for (const std::size_t bytes : {staging - 1, staging, staging + 1, staging * 7 / 2}) {
      EXPECT_EQ(runner.run(AllReduceCase{.type = DataType::uint8,
                                         .count = bytes,
                                         .algorithm = Algorithm::staged,
                                         .placement = Placement::ordinary}),
                "")
          << bytes;
    }
  });
}

TEST_P(AllReduce, WithANormMatchesFloat64DespiteOutliersAndAliasing) {
  run(2, [](const Member& member, RankContext& context) {
    constexpr std::size_t kColumns = 1024;
    // Whole numbers of at most 8 significant bits, which bfloat16 holds exactly.
    const auto input_of = [](int rank, std::size_t column) {
      return column % 400 == 7 ? 0x1p40F : static_cast<float>((column * 7 + rank) % 101) - 50;
    };
    std::vector<std::uint16_t> row(kColumns);
    std::vector<float> weights(kColumns);
    std::vector<double> sums(kColumns);
    double squares = 0;
    for (std::size_t column = 0; column < kColumns; ++column) {
      row[column] = std::bit_cast<std::uint32_t>(input_of(member.number(), column)) >> 16;
      weights[column] = 1 + static_cast<float>(column) / 999;
      sums[column] = double{input_of(0, column)} + input_of(1, column);
      squares += sums[column] * sums[column];
    }
    const Buffer<float> weight = allocate(context, kColumns).as<float>();
    const ArrayRef data(context.allocate(2 * kColumns).data(), kColumns, DataType::bfloat16);
    context.upload(weight.data(), std::as_bytes(std::span(weights)));
    context.upload(data.data, std::as_bytes(std::span(row)));
    member.meet();
    all_reduce_rms_norm(context.group(), data, data, {.weight = weight}, context.options());
    context.synchronize();
    std::memcpy(row.data(), context.download(data.data, 2 * kColumns).data(), 2 * kColumns);
    for (std::size_t column = 0; column < kColumns; ++column) {
      const double exact = sums[column] / std::sqrt(squares / kColumns + 1e-6) * weights[column];
      ASSERT_NEAR(std::bit_cast<float>(std::uint32_t{row[column]} << 16), exact,
                  std::abs(exact) / 255)
          << column;
    }
  });
}

TEST_P(AllReduce, ANormHasTheSameBitsWhereLimitsOnBlocksDifferButGridsDoNot) {
  run(2, [](const Member& member, RankContext& context) {
    constexpr std::size_t kColumns = 8192;
    constexpr std::size_t kCount = 8 * kColumns;
    const auto array = [&](std::size_t count) {
      const auto values = selftest::generate(
          {DataType::float32, count, count, selftest::Values::summable}, member.number());
      std::byte* data = context.allocate(values.size()).data();
      context.upload(data, values);
      return ArrayRef{data, count, DataType::float32};
    };
    const ArrayRef input = array(kCount);
    const ArrayRef output = array(kCount);
    const ArrayRef weight = array(kColumns);
    const auto result_with = [&](int max_blocks) {
      const Options options{
          .stream = context.stream(), .algorithm = Algorithm::staged, .max_blocks = max_blocks};
      member.meet();
      all_reduce_rms_norm(context.group(), input, output, {.weight = weight}, options);
      context.synchronize();
      return context.download(output.data, kCount * sizeof(float));
    };
    const std::vector<std::byte> with_unequal_limits = result_with(member.is(0) ? 32 : 0);
    EXPECT_TRUE(with_unequal_limits == result_with(0));
  });
}

TEST_P(AllReduce, LanesProgressIndependently) {
  const auto body = [](const Member& member, RankContext& first) {
    RankContext second(first.group());
    std::array runners = {CaseRunner(first, 64 * kKiB), CaseRunner(second, 64 * kKiB, 1)};
    std::atomic<bool> has_other_advanced = false;
    const auto drive = [&](int lane) {
      // Lane 1 must get on while rank 0's first call on lane 0 waits for rank 1.
      if (member.is(1) && lane == 0) wait_until([&] { return has_other_advanced.load(); });
      for (std::size_t turn = 0; turn < 40; ++turn) {
        const AllReduceCase call = {.count = 5000 + turn + lane,
                                    .algorithm = kForcedAlgorithms[turn % 4]};
        EXPECT_EQ(runners[lane].run(call), "") << "lane " << lane << ", " << describe(call);
        if (lane == 1 && turn == 10) has_other_advanced = true;
      }
    };
    const std::jthread other([&] {
      run_reporting_exceptions(drive, 1);
      has_other_advanced = true;
    });
    drive(0);
  };
  start(2, [&](const Member& member) { in_new_group(member, body, {.lanes = 2}); });
}

TEST_P(AllReduce, TwoStreamsOrThreadsOnOneLaneAreOrderedOrRefused) {
  run(2, [](const Member& member, RankContext& first) {
    RankContext second(first.group());
    std::array runners = {CaseRunner(first, 64 * kKiB), CaseRunner(second, 64 * kKiB)};
    const AllReduceCase call = {.count = 9001, .algorithm = Algorithm::staged};
    CaseData earlier = runners[0].load(call);
    CaseData later = runners[1].load(call);
    if (member.device().is_cuda()) {
      if (member.is(1)) sleep_ms(20);
      earlier.enqueue();
      later.enqueue();
      EXPECT_EQ(later.check(), "");
      EXPECT_EQ(earlier.check(), "");
      first.synchronize();
    } else if (member.is(0)) {
      // Whichever thread comes first holds the lane, since rank 1 stays away.
      std::atomic<int> refusals = 0;
      const auto contend = [&](CaseData& data) {
        try {
          data.enqueue();
          ADD_FAILURE() << "a call completed without rank 1";
        } catch (const Error& error) {
          if (matches(error, {.mentions = {"another thread", "lane 0"}})) ++refusals;
          first.group().abort();
        }
        EXPECT_EQ(data.check_untouched(), "");
      };
      std::jthread other(contend, std::ref(later));
      contend(earlier);
      other.join();
      EXPECT_EQ(refusals, 1);
    }
  });
}

TEST_P(HugeBuffers, AreRightOnBothSidesOf2To31And2To32) {
  if (is_emulated()) GTEST_SKIP() << "an emulator takes minutes over 8 GiB";
  constexpr std::size_t k2To31 = std::size_t{1} << 31;
  constexpr std::size_t kWords = (2 * k2To31 + 4096) / sizeof(Word);
  // Two words lie before each boundary, and two after it.
  static constexpr std::array kProbes = {0UL, k2To31 / 4 - 2, k2To31 / 2 - 2, kWords - 4};
  ::setenv("SYMMEM_NVSHMEM_ARENA", "4200M", 1);
  const Shared<std::atomic<bool>> is_short_of_memory;
  const auto body = [&](const Member& member, RankContext& context) {
    Buffer<Word> buffer;
    for (int turn = 0; turn < 2; ++turn) {  // In turn, so that each sees what the other has left.
      try {
        if (member.is(turn)) buffer = allocate(context, kWords);
      } catch (const Error& error) {
        EXPECT_TRUE(matches(error, {ErrorCode::out_of_memory}));
        *is_short_of_memory = true;
      }
      member.meet();
    }
    if (*is_short_of_memory) GTEST_SKIP() << "there is no room for two buffers of 4 GiB";

    const Window<Word> window = context.group().rendezvous(buffer, context.options());
    for (std::size_t probe = 0; probe < kProbes.size(); ++probe) {
      write(context, window.slice(kProbes[probe], 4).peer(member.next()), 1 << probe);
    }
    barrier(context.group(), context.options());
    // As bytes, so that the count passes each boundary too.
    const auto bytes = buffer.as<std::uint8_t>();
    const auto reduce = [&](const Buffer<std::uint8_t>& part, Algorithm algorithm) {
      all_reduce(context.group(), part, part, ReduceOp::sum,
                 {.stream = context.stream(), .algorithm = algorithm});
    };
    reduce(bytes, Algorithm::two_shot);
    reduce(bytes, Algorithm::staged);
    reduce(bytes.slice(0, k2To31), Algorithm::one_shot);
    reduce(bytes.slice(2 * k2To31, 4096), Algorithm::two_shot);
    context.synchronize();
    const std::array<Words, 4> expected = {Words(4, 8), Words{16, 16, 8, 8}, Words{16, 16, 32, 32},
                                           Words(4, 64)};
    for (std::size_t probe = 0; probe < kProbes.size(); ++probe) {
      EXPECT_EQ(read(context, buffer.slice(kProbes[probe], 4)), expected[probe]) << probe;
    }
  };
  run(2, body, kUnhurried);
  ::unsetenv("SYMMEM_NVSHMEM_ARENA");
}

}  // namespace
}  // namespace symmem::testing
