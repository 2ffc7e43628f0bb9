#include <array>

#include "api/fixture.hpp"

namespace symmem::testing {
namespace {

using selftest::Memory;
using selftest::Operand;

SYMMEM_API_SUITE(BadInput, !setup.is_time_sliced() && !setup.has_vendor());

/// Guarded operands for a rank of three, none of which a bad call may change.
struct Kit {
  /// `table` holds `values`.
  Kit(RankContext& context, CaseRunner& runner, const std::vector<std::int64_t>& values, bool odd)
      : group(context.group()),
        options(context.options()),
        is_odd(odd),
        data(runner.next_data()),
        input(data.add("input", Memory::symmetric, DataType::float32, 96)),
        output(data.add("output", Memory::symmetric, DataType::float32, 96)),
        given(data.add("table", Memory::ordinary, DataType::int64, values.size())),
        result(data.add("output's table", Memory::ordinary, DataType::int64, 12)) {
    given.give(0, selftest::bytes_of(values));
    input.give(0, data.pattern(DataType::float32, group.rank()).elements(0, 96));
    data.load();
  }

  [[nodiscard]] ArrayRef in(std::size_t count, std::size_t first = 0) const {
    return input.array(first, count);
  }
  [[nodiscard]] ArrayRef out(std::size_t count) const { return output.array(0, count); }
  [[nodiscard]] MatrixRef in_rows(std::size_t rows, std::size_t columns = 4) const {
    return {in(rows * columns), rows, columns};
  }
  [[nodiscard]] MatrixRef out_rows(std::size_t rows, std::size_t columns = 4) const {
    return {out(rows * columns), rows, columns};
  }
  /// Collective.
  [[nodiscard]] ExpertExchange experts() const {
    return {group,
            {.experts = 6, .top_k = 1, .hidden = 4, .max_tokens = 3, .type = DataType::float32},
            options};
  }

  const Group& group;
  Options options;
  /// Whether this is the rank that differs.
  bool is_odd;
  CaseData data;
  Operand& input;
  Operand& output;
  Operand& given;
  Operand& result;
};

struct BadCall {
  std::vector<std::string> mentions;
  void (*call)(const Kit&);
  ErrorCode code = ErrorCode::invalid_argument;
  std::vector<std::int64_t> table = {1, 1, 1};
  std::vector<std::int64_t> odd_table = table;
};

using Sizes = std::vector<std::size_t>;
constexpr ReduceOp kSum = ReduceOp::sum;

// clang-format off
std::vector<BadCall> rejected_calls() {
  return {
    {{"root 3"}, [](const Kit& k) { reduce(k.group, k.in(8), k.out(8), 3, kSum, k.options); }},
    {{"root -1"}, [](const Kit& k) { gather(k.group, k.in(8), k.out(24), -1, k.options); }},
    {{"root 3"}, [](const Kit& k) { scatter(k.group, k.in(24), k.out(8), 3, k.options); }},
    {{"root -1"}, [](const Kit& k) { broadcast(k.group, k.in(8), -1, k.options); }},
    {{"root 7"}, [](const Kit& k) { tile_reduce(k.group, k.in_rows(2), k.out_rows(2), 7, kSum, k.options); }},
    {{"rank 3"}, [](const Kit& k) { send(k.group, k.in(8), 3, k.options); }},
    {{"rank -1"}, [](const Kit& k) { receive(k.group, k.out(8), -1, k.options); }},
    {{"21", "24"}, [](const Kit& k) { all_gather(k.group, k.in(8), k.out(21), k.options); }},
    {{"25", "divide"}, [](const Kit& k) { reduce_scatter(k.group, k.in(25), k.out(8), kSum, k.options); }},
    {{"overlap"}, [](const Kit& k) { all_gather(k.group, k.in(8, 1), k.in(24), k.options); }},
    {{"overlap"}, [](const Kit& k) { all_to_all(k.group, k.in(24), k.in(24, 8), k.options); }},
    {{"overlap"}, [](const Kit& k) { send_receive(k.group, k.in(8), 0, k.in(8, 4), 0, k.options); }},
    {{"overlap"}, [](const Kit& k) {
       all_to_all_vdev(k.group, k.in_rows(3), k.in_rows(3), k.given.array(), k.result.array(0, 6), k.options); }},
    {{"6 by 4"}, [](const Kit& k) { all_gather(k.group, k.in_rows(2), k.out_rows(3, 8), Axis::rows, k.options); }},
    {{"input"}, [](const Kit& k) {
       all_gather(k.group, {k.in(96), std::size_t{1} << 40, 4, std::size_t{1} << 40}, k.out_rows(3), Axis::rows, k.options); }},
    {{"counts", "pass"}, [](const Kit& k) {
       all_to_all(k.group, k.in(8), Sizes{4, 4, 1}, k.out(24), Sizes{4, 4, 4}, k.options); }},
    {{"ends at 1"}, [](const Kit& k) {
       reduce_scatter(k.group, k.in_rows(4), Axis::rows, Sizes{2, 1}, std::array{0, 1}, {}, kSum, k.options); }},
    {{"major_align"}, [](const Kit& k) {
       all_to_all_vdev_2d(k.group, k.in_rows(3), k.out_rows(3), k.given.array(), k.result.array(0, 6), 0, k.options); }},
    {{"max_tokens"}, [](const Kit& k) {
       k.experts().dispatch(k.in_rows(4), k.given.array(), k.out_rows(24), k.options); }},
    {{"7 experts"}, [](const Kit& k) {
       ExpertExchange(k.group, {.experts = 7, .top_k = 1, .hidden = 4, .max_tokens = 3}, k.options); }},
    {{"whole rows"}, [](const Kit& k) {
       all_reduce_rms_norm(k.group, k.in(9), k.out(9), {.weight = k.in(4, 50)}, k.options); }},
    {{"overlap"}, [](const Kit& k) {
       all_reduce_rms_norm(k.group, k.in(8), k.in(8, 4), {.weight = k.in(4, 50)}, k.options); }},
    {{"epsilon"}, [](const Kit& k) {
       all_reduce_rms_norm(k.group, k.in(8), k.out(8), {.weight = k.in(4, 50), .epsilon = -1}, k.options); }},
    {{"pass fp8_output"}, [](const Kit& k) {
       all_reduce_rms_norm(k.group, k.in(8), k.out(8), {.weight = k.in(4, 50), .scale_output = k.in(2, 60)}, k.options); }},
    {{"pass the end"}, [](const Kit& k) { k.output.window->slice(0, 31).put(0, k.in(8), k.options); }},
    {{"pass the end"}, [](const Kit& k) { k.input.window->slice(0, 31).get(0, k.out(8), k.options); }},
    {{"element 48"}, [](const Kit& k) {
       const Window<std::byte> window = *k.output.window;
       window.put_with_signal(0, k.in(8), window.as<std::uint64_t>(), 48, Update::add, 1, k.options); }},
    {{"aligned"}, [](const Kit& k) { write_value(k.group, nullptr, 1, k.options); }},
  };
}

void call_vdev(const Kit& k) {
  all_to_all_vdev(k.group, k.in_rows(8), k.out_rows(8), k.given.array(), k.result.array(0, 6), k.options);
}

void call_dispatch(const Kit& k) {
  k.experts().dispatch(k.in_rows(3), k.given.array(), k.out_rows(8), k.options);
}

constexpr ErrorCode kBad = ErrorCode::invalid_argument;
constexpr ErrorCode kMismatch = ErrorCode::mismatch;

/// In each, rank 1 is the odd one.
std::vector<BadCall> failing_calls() {
  return {
    {{"rank 1", "split 2 is -1"}, call_vdev, kBad, {1, 1, 1}, {1, 1, -1}},
    {{"rank 1", "split 0 is"}, call_vdev, kBad, {1, 1, 1}, {INT64_MAX, INT64_MAX, 2}},
    {{"rank 1", "does not fit"}, call_vdev, kBad, {1, 1, 1}, {3, 3, 3}},
    {{"rank 2", "needs 24 rows, but has 8"}, call_vdev, kBad, {0, 0, 8}},
    {{"rank 0", "needs 11 rows, but has 10"}, [](const Kit& k) {
       all_to_all_vdev_2d(k.group, k.in_rows(6), k.out_rows(10), k.given.array(), k.result.array(), 8, k.options); },
     kBad, {1, 1, 1, 1, 1, 1}},
    {{"rank 1", "starts at row -2"}, [](const Kit& k) {
       all_to_all_vdev_2d_offset(k.group, k.in_rows(8), k.out_rows(8), k.given.array(), k.result.array(0, 6), k.options); },
     kBad, {1, 1, 1, 0, 1, 2}, {1, 1, 1, 0, -2, 2}},
    {{"rank 1", "entry 1 names expert 6"}, call_dispatch, kBad, {0, 2, 4}, {0, 6, 4}},
    {{"rank 1", "names expert -2"}, call_dispatch, kBad, {0, 2, 4}, {-2, 2, 4}},
    {{"rank 2", "needs 9 rows, but has 8"}, call_dispatch, kBad, {4, 4, 4}},
    {{"come back"}, [](const Kit& k) { k.experts().combine(k.in_rows(8), k.in(3, 50), k.out_rows(3), k.options); }},

    {{"the root"}, [](const Kit& k) { broadcast(k.group, k.in(8), k.is_odd, k.options); }, kMismatch},
    {{"the root"}, [](const Kit& k) { reduce(k.group, k.in(8), k.out(8), k.is_odd, kSum, k.options); }, kMismatch},
    {{"the root"}, [](const Kit& k) {
       gather(k.group, k.in(8), k.out(24), k.is_odd, {.stream = k.options.stream, .algorithm = Algorithm::one_shot}); },
     kMismatch},
    {{"the root"}, [](const Kit& k) {
       scatter(k.group, k.in(24), k.out(8), k.is_odd, {.stream = k.options.stream, .algorithm = Algorithm::staged}); },
     kMismatch},
    {{"all_gather", "reduce_scatter"}, [](const Kit& k) {
       k.is_odd ? all_gather(k.group, k.in(8), k.out(24), k.options)
                : reduce_scatter(k.group, k.in(24), k.out(8), kSum, k.options); }, kMismatch},
    {{"all_to_all_vdev", "barrier"}, [](const Kit& k) {
       k.is_odd ? call_vdev(k) : void(barrier(k.group, k.options)); }, kMismatch},
    {{"the count", "8", "9"}, [](const Kit& k) {
       all_to_all(k.group, k.in(k.is_odd ? 27 : 24), k.out(k.is_odd ? 27 : 24), k.options); }, kMismatch},
    {{"the shape"}, [](const Kit& k) {
       const std::size_t rows = k.is_odd ? 2 : 4;
       all_gather(k.group, k.in_rows(rows, 8 / rows), k.out_rows(3 * rows, 8 / rows), Axis::rows, k.options); },
     kMismatch},
    {{"the shape"}, [](const Kit& k) {
       all_reduce_rms_norm(k.group, k.in(8), k.out(8), {.weight = k.in(k.is_odd ? 2 : 4, 50)}, k.options); },
     kMismatch},
    {{"the shape"}, [](const Kit& k) {
       const std::array<MatrixRef, 1> own = {k.out_rows(1)};
       const std::array roots = k.is_odd ? std::array{2, 1, 0} : std::array{0, 1, 2};
       reduce_scatter(k.group, k.in_rows(3), Axis::rows, Sizes{1, 2, 3}, roots, own, kSum, k.options); },
     kMismatch},
    {{"sends 2", "expects 3"}, [](const Kit& k) {
       all_to_all(k.group, k.in(6), Sizes{2, 2, 2}, k.out(8), Sizes{2, 2, k.is_odd ? 3U : 2U}, k.options); },
     kMismatch},
    {{"the count", "8", "9"}, [](const Kit& k) {
       if (k.group.rank() == 0) send(k.group, k.in(9), 1, k.options);
       if (k.is_odd) receive(k.group, k.out(8), 0, k.options);
       barrier(k.group, k.options); }, kMismatch},
    {{"rejected"}, [](const Kit& k) {
       if (k.is_odd) { EXPECT_TRUE(rejects([&] { broadcast(k.group, k.in(8), 3, k.options); })); }
       broadcast(k.group, k.in(8), 0, k.options); }, kMismatch},
  };
}
// clang-format on

TEST_P(BadInput, ThatEveryRankRejectsLeavesTheGroupWorking) {
  run(3, [](const Member& member, RankContext& context) {
    CaseRunner runner(context, 64 * kKiB);
    for (const BadCall& row : rejected_calls()) {
      Kit kit(context, runner, row.table, false);
      member.meet();
      EXPECT_TRUE(rejects([&] { row.call(kit); }, row.mentions));
      member.meet();
      EXPECT_EQ(kit.data.check(), "") << row.mentions.front();
    }
    expect_working(context);
  });
}

TEST_P(BadInput, ThatOnlyTheRanksTogetherCanSeeFailsThemAllAndWritesNothing) {
  start(3, [](const Member& member) {
    for (const BadCall& row : failing_calls()) {
      in_new_group(member, [&](const Member&, RankContext& context) {
        CaseRunner runner(context, 64 * kKiB);
        Kit kit(context, runner, member.is(1) ? row.odd_table : row.table, member.is(1));
        member.meet();
        EXPECT_TRUE(
            fails(context, [&] { row.call(kit); }, {.code = row.code, .mentions = row.mentions}));
        member.meet();
        EXPECT_EQ(kit.data.check(), "") << row.mentions.back();
      });
    }
  });
}

}  // namespace
}  // namespace symmem::testing
