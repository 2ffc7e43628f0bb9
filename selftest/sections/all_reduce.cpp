#include <algorithm>
#include <array>
#include <vector>

#include "exec/limits.hpp"
#include "selftest/all_reduce_runner.hpp"
#include "selftest/sections.hpp"

// The full product of type, operator, algorithm, placement, size and alignment is too large to run.
// Each list below is exhaustive in two or three of them, and rotates through the others.
namespace symmem::selftest {
namespace {

using Cases = std::vector<AllReduceCase>;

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
void add_arithmetic(Cases& cases, const std::vector<Route>& routes, Values values) {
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
void add_small_sizes(Cases& cases) {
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

/// On every route and width, operands that are misaligned alike and differently.
void add_alignments(Cases& cases) {
  constexpr std::array<std::array<std::size_t, 2>, 4> kShiftPairs = {
      {{1, 1}, {0, 3}, {5, 0}, {7, 18}}};
  constexpr std::array<std::size_t, 3> kCounts = {3, 130, 2051};
  for (const Route route : all_routes()) {
    for (const DataType type : kWidths) {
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

void add_large_sizes(Cases& cases, std::size_t chunk) {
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

void add_block_limits(Cases& cases) {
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

Cases quick_cases(Device device) {
  Cases cases;
  add_arithmetic(cases, all_routes(), Values::special);
  for (const Algorithm algorithm : kForcedAlgorithms) {
    cases.push_back(sum_of(DataType::float16, kPacketBytes / 2, {algorithm, Placement::symmetric}));
  }
  cases.push_back({.count = 0});
  cases.push_back({.count = 1});
  cases.push_back({.count = 1'000'003});
  cases.push_back(staged_bytes(detail::staging_bytes(device) + 1));
  return cases;
}

Cases full_cases(Device device) {
  Cases cases;
  for (const Algorithm algorithm : kForcedAlgorithms) {
    add_arithmetic(cases, routes_of(algorithm), Values::ordinary);
    add_arithmetic(cases, routes_of(algorithm), Values::special);
  }
  add_small_sizes(cases);
  add_alignments(cases);
  add_large_sizes(cases, detail::staging_bytes(device));
  if (device.is_cuda()) add_block_limits(cases);
  return cases;
}

}  // namespace

void check_all_reduce(RankContext& context, Depth depth, SectionResult& section) {
  const Device device = context.group().device();
  const Cases cases = depth == Depth::quick ? quick_cases(device) : full_cases(device);
  std::size_t capacity = 0;
  for (const AllReduceCase& call : cases) {
    capacity = std::max(capacity, call.count * size_of(call.type));
  }
  // No barrier parts the cases: a rank overwrites its buffers as soon as its own call is complete.
  AllReduceRunner runner(context, capacity);
  for (const AllReduceCase& call : cases) record(section, describe(call), runner.run(call));
}

void check_teams(RankContext& context, Depth /*depth*/, SectionResult& section) {
  const auto check = [&](const char* name, const Group& team) {
    const AllReduceCase call = {.type = DataType::bfloat16, .count = 5003};
    RankContext own(team);
    AllReduceRunner runner(own, call.count * size_of(call.type));
    record(section, name, runner.run(call));
    own.meet_on_host();
  };
  check("an all-reduce within the host", context.group().local_team());
  check("an all-reduce across the hosts", context.group().cross_team());
}

}  // namespace symmem::selftest
