#include "operations/all_reduce/selftest.hpp"

#include <algorithm>

#include "support/arithmetic.hpp"

// The full product of type, operator, algorithm, placement, size and alignment is too large to run.
// Each list below is exhaustive in two or three of them, and rotates through the others.
namespace symmem::selftest {
namespace {

/// Whether the algorithm can work on such memory.
bool accepts(Algorithm algorithm, Placement placement) noexcept {
  if (algorithm == Algorithm::two_shot && !has_symmetric_output(placement)) return false;
  return has_symmetric_input(placement) ||
         (algorithm != Algorithm::one_shot && algorithm != Algorithm::two_shot);
}

void set_up_all_reduce(CaseData& data, const AllReduceCase& call) {
  const Placement placement = call.placement;
  data.period = std::clamp<std::size_t>(call.count, 1, 8191);
  Operand& input =
      data.add("input", input_memory(placement), call.type, call.count, call.input_shift);
  Operand& output = is_in_place(placement) ? input
                                           : data.add("output", output_memory(placement), call.type,
                                                      call.count, call.output_shift);
  input.give(data.pattern(call.type, data.rank(), call.values));
  output.expect(data.reduction(call.type, call.op, call.values));
  data.call = [op = call.op, &group = data.group(), &input, &output](const Options& options) {
    return all_reduce(group, input.array(), output.array(), op, options);
  };
  data.accepts = [placement](Algorithm used) { return accepts(used, placement); };
}

struct Route {
  Algorithm algorithm;
  Placement placement;
};

std::vector<Route> routes_of(Algorithm algorithm) {
  std::vector<Route> routes;
  for (const Placement placement : kPlacements) {
    if (accepts(algorithm, placement)) routes.push_back({algorithm, placement});
  }
  return routes;
}

std::vector<Route> all_routes() {
  std::vector<Route> routes = routes_of(Algorithm::automatic);
  for (const Algorithm algorithm : kForcedAlgorithms) {
    for (const Route route : routes_of(algorithm)) routes.push_back(route);
  }
  return routes;
}

AllReduceCase sum_of(DataType type, std::size_t count, Route route) {
  return {.type = type, .count = count, .algorithm = route.algorithm, .placement = route.placement};
}

/// Every type with every operator, each on the next of `routes`.
void add_arithmetic(TestCases& cases, const std::vector<Route>& routes, Values values) {
  for (const DataType type : kDataTypes) {
    for (const ReduceOp op : kReduceOps) {
      if (!has_operator(type, op)) continue;
      const std::size_t turn = cases.size();
      AllReduceCase call = sum_of(type, 601 + turn % 64, rotate(routes, turn));
      call.op = op;
      call.values = values;
      call.input_shift = turn % 5 / 3;
      call.output_shift = turn % 7 / 4;
      cases.push_back(call);
    }
  }
}

/// On every route, both sides of the sizes of words, vectors, cache lines, packets and pages.
void add_small_sizes(TestCases& cases) {
  constexpr std::array<std::size_t, 13> kBoundaries = {8,   16,  24,   32,   48,    56,          64,
                                                       128, 256, 1024, 4096, 16384, kPacketBytes};
  std::size_t turn = 0;
  for (const Route route : all_routes()) {
    cases.push_back(sum_of(rotate(kWidths, turn), 0, route));
    cases.push_back(sum_of(rotate(kWidths, turn), 1, route));
    for (const std::size_t bytes : kBoundaries) {
      const DataType type = rotate(kWidths, turn++);
      const std::size_t count = bytes / size_of(type);
      cases.push_back(sum_of(type, count - 1, route));
      cases.push_back(sum_of(type, count, route));
      if (route.algorithm == Algorithm::packet && bytes == kPacketBytes) continue;
      cases.push_back(sum_of(type, count + 1, route));
    }
  }
}

/// Where a GPU's sums of floats go as packets in two shots: whole slices, and ragged ones.
void add_middle_sizes(TestCases& cases) {
  for (const std::size_t bytes : {262'144, 300'016, 400'004, 1'048'576}) {
    const DataType type = rotate(detail::kModelFloats, cases.size());
    AllReduceCase call =
        sum_of(type, bytes / size_of(type), rotate(routes_of(Algorithm::automatic), cases.size()));
    call.values = Values::special;
    cases.push_back(call);
  }
}

/// On every route and width, operands that are misaligned alike and differently.
void add_alignments(TestCases& cases) {
  constexpr std::array<std::array<std::size_t, 2>, 4> kShiftPairs = {
      {{1, 1}, {0, 3}, {5, 0}, {7, 18}}};
  constexpr std::array<std::size_t, 3> kCounts = {3, 130, 2051};
  for (const Route route : all_routes()) {
    for (const DataType type :
         {kWidths[0], kWidths[1], kWidths[2], kWidths[3], DataType::complex128}) {
      for (const auto& [input_shift, output_shift] : kShiftPairs) {
        AllReduceCase call = sum_of(type, rotate(kCounts, cases.size()), route);
        call.input_shift = input_shift;
        call.output_shift = output_shift;
        cases.push_back(call);
      }
    }
  }
}

AllReduceCase staged_bytes(std::size_t count) {
  return sum_of(DataType::uint8, count, {Algorithm::staged, Placement::ordinary});
}

void add_large_sizes(TestCases& cases, std::size_t chunk) {
  for (const std::size_t bytes : {chunk - 1, chunk, chunk + 1})
    cases.push_back(staged_bytes(bytes));
  cases.push_back(sum_of(DataType::float32, chunk / sizeof(float) * 7 / 2,
                         {Algorithm::automatic, Placement::ordinary_in_place}));
  // Large enough for many thread blocks, and for several chunks on the host.
  constexpr std::size_t kBytes = std::size_t{3} << 19;
  for (const Route route : all_routes()) {
    if (route.algorithm == Algorithm::packet) continue;
    const DataType type = rotate(kWidths, cases.size());
    AllReduceCase call = sum_of(type, kBytes / size_of(type) + 3, route);
    call.input_shift = cases.size() % 3 / 2;
    call.output_shift = cases.size() % 5 / 3;
    cases.push_back(call);
  }
}

void add_block_limits(TestCases& cases) {
  for (const Algorithm algorithm : kForcedAlgorithms) {
    for (const int max_blocks : {1, 2, 3, 7, 32, 100'000}) {
      const std::size_t count = algorithm == Algorithm::packet ? 16'001 : 300'007;
      AllReduceCase call =
          sum_of(DataType::float32, count, rotate(routes_of(algorithm), cases.size()));
      call.max_blocks = max_blocks;
      cases.push_back(call);
    }
  }
}

TestCases quick_cases(const Setting& setting) {
  TestCases cases;
  add_arithmetic(cases, all_routes(), Values::special);
  for (const Algorithm algorithm : kForcedAlgorithms) {
    for (const DataType type :
         {DataType::float32, DataType::float16, DataType::bfloat16, DataType::int8}) {
      cases.push_back(
          sum_of(type, kPacketBytes / size_of(type), {algorithm, Placement::symmetric}));
    }
  }
  for (const DataType type : {DataType::float32, DataType::float16, DataType::bfloat16}) {
    cases.push_back(sum_of(type, 2048, {Algorithm::multicast, Placement::symmetric}));
  }
  add_middle_sizes(cases);
  for (const std::size_t count : {0, 1, 1'000'003}) cases.push_back(AllReduceCase{.count = count});
  cases.push_back(staged_bytes(setting.staging + 1));
  return cases;
}

TestCases full_cases(const Setting& setting) {
  TestCases cases;
  for (const Algorithm algorithm : kForcedAlgorithms) {
    add_arithmetic(cases, routes_of(algorithm), Values::ordinary);
    add_arithmetic(cases, routes_of(algorithm), Values::special);
  }
  add_small_sizes(cases);
  add_middle_sizes(cases);
  add_alignments(cases);
  add_large_sizes(cases, setting.staging);
  if (setting.context.group().device().is_cuda()) add_block_limits(cases);
  return cases;
}

TestCases replayed_cases() {
  TestCases cases = {
      AllReduceCase{.type = DataType::int32, .count = 33},
      sum_of(DataType::float32, 257, {Algorithm::packet, Placement::ordinary}),
      sum_of(DataType::bfloat16, 131'072, {Algorithm::automatic, Placement::ordinary}),
      sum_of(DataType::bfloat16, 20'001, {Algorithm::one_shot, Placement::symmetric}),
      sum_of(DataType::float32, 100'003, {Algorithm::two_shot, Placement::symmetric}),
      sum_of(DataType::float32, 100'003, {Algorithm::staged, Placement::ordinary})};
  for (TestCase& test : std::span(cases).subspan(1)) test.is_replayed = true;
  return cases;
}

}  // namespace

AllReduceCase::operator TestCase() const {
  return {concat(to_string(op), " of ", count, " ", to_string(type), ", ", name_of(placement),
                 ", shifted by ", input_shift, " and ", output_shift,
                 values == Values::special ? ", special values" : ""),
          [call = *this](CaseData& data) { set_up_all_reduce(data, call); }, algorithm, max_blocks};
}

Sections test_all_reduce(const Setting& setting) {
  Sections sections = {
      {"all-reduce", setting.is_quick ? quick_cases(setting) : full_cases(setting)}};
  if (has_graphs(setting.context.group()))
    sections.push_back({"graph replay", replayed_cases(), true});
  return sections;
}

}  // namespace symmem::selftest
