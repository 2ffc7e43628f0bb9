// The caller's floating-point mode changes no result, and is left as it was.

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include <cstdint>

#include <functional>
#include <random>
#include <vector>

#include "api/fixture.hpp"

namespace symmem::testing {
namespace {

SYMMEM_API_SUITE(FloatModes, !setup.on_gpu() && !setup.in_processes());

#if defined(__x86_64__)
/// Flush to zero, subnormals as zero, and round up.
constexpr std::uint64_t kOddModeBits = 0xC040;
std::uint64_t control_register() {
  return _mm_getcsr() & ~0x3FU;
}
void set_control_register(std::uint64_t bits) {
  _mm_setcsr(static_cast<unsigned>(bits));
}
#else
/// Alternative half precision, flush to zero, and round up.
constexpr std::uint64_t kOddModeBits = 0x5400000;
std::uint64_t control_register() {
  std::uint64_t bits = 0;
  asm volatile("mrs %0, fpcr" : "=r"(bits));
  return bits;
}
void set_control_register(std::uint64_t bits) {
  asm volatile("msr fpcr, %0" : : "r"(bits) : "memory");
}
#endif

/// Its reciprocal rounds down.
constexpr std::size_t kColumns = 25;
constexpr std::size_t kRows = 8;
constexpr std::size_t kCount = kRows * kColumns;

/// Rows of subnormals alternate with rows of ordinary numbers.
std::vector<float> mixed_rows(int seed) {
  std::minstd_rand random(seed + 1);
  std::uniform_real_distribution<float> number(-1, 1);
  std::vector<float> values(kCount);
  for (std::size_t index = 0; index < kCount; ++index) {
    values[index] = number(random) * (index / kColumns % 2 == 0 ? 1e-39F : 1);
  }
  return values;
}

/// Rank 0 makes the call again in the odd mode. Other tests compare the first with a reference.
void expect_same_bits(const Member& member, const std::function<void(std::vector<float>&)>& call) {
  std::vector<float> expected(kCount);
  std::vector<float> actual(kCount);
  call(expected);
  const std::uint64_t normal = control_register();
  const std::uint64_t mode = normal | (member.is(0) ? kOddModeBits : 0);
  set_control_register(mode);
  call(actual);
  EXPECT_EQ(control_register(), mode);
  set_control_register(normal);
  EXPECT_NE(expected[0], 0);
  EXPECT_EQ(actual, expected);
}

TEST_P(FloatModes, ChangeNoReductionNormOrCombination) {
  run(3, [](const Member& member, RankContext& context) {
    const Group& group = context.group();
    const std::vector<float> input = mixed_rows(member.number());
    for (const ReduceOp op : {ReduceOp::sum, ReduceOp::avg, ReduceOp::max}) {
      expect_same_bits(member, [&](auto& output) { all_reduce(group, input, output, op); });
    }
    const std::vector<float> weight(kColumns, 1.1F);
    expect_same_bits(member, [&](auto& output) {
      all_reduce_rms_norm(group, input, output, {.weight = weight});
    });

    const ExpertExchange exchange(group, {.experts = 3,
                                          .top_k = 1,
                                          .hidden = kColumns,
                                          .max_tokens = kRows,
                                          .type = DataType::float32});
    std::vector<float> routed(kCount);
    const std::vector<std::int32_t> experts(kRows, member.next());
    exchange.dispatch({input, kRows, kColumns}, experts, {routed, kRows, kColumns});
    const std::vector<float> shares(kRows, 0.7F);
    expect_same_bits(member, [&](auto& output) {
      exchange.combine({routed, kRows, kColumns}, shares, {output, kRows, kColumns});
    });
  });
}

}  // namespace
}  // namespace symmem::testing
