#include "operations/routed/selftest.hpp"

// Reductions of the strips of a matrix, each onto a root of its own.
namespace symmem::selftest {
namespace {

struct StripsCase {
  /// Whether the call is reduce_scatter, which cuts the strips itself, or tile_reduce.
  bool is_by_offsets;
  Axis axis;
  Placement placement;
  DataType type;
  ReduceOp op;
  /// Along the axis and across it.
  std::vector<std::size_t> lengths;
  std::size_t breadth;
  /// Strip i goes to rank `1 + i * root_step`, modulo the ranks.
  std::size_t root_step;
  std::size_t shift;
};

void set_up_strips(CaseData& data, const StripsCase& call) {
  const bool by_rows = call.axis == Axis::rows;
  // The last row or column belongs to no strip.
  std::size_t length = 1;
  for (const std::size_t each : call.lengths) length += each;
  const OperandTile input = data.add_matrix(
      "input", input_memory(call.placement), call.type, by_rows ? length : call.breadth,
      by_rows ? call.breadth : length, 3 * call.shift, call.shift);
  input.give(data.pattern(call.type, data.rank(), Values::special), 0, input.columns);
  const Pattern result = data.reduction(call.type, call.op, Values::special);

  std::vector<std::size_t> ends;
  std::vector<int> roots;
  std::vector<ConstMatrixRef> strips;
  std::vector<MatrixRef> outputs;
  for (const std::size_t each : call.lengths) {
    const std::size_t start = ends.empty() ? 0 : ends.back();
    const OperandTile strip = by_rows ? input.part(start, 0, each, call.breadth)
                                      : input.part(0, start, call.breadth, each);
    roots.push_back(static_cast<int>((1 + ends.size() * call.root_step) % data.ranks()));
    ends.push_back(start + each);
    strips.push_back(strip.matrix());
    if (roots.back() != data.rank()) continue;
    const OperandTile output =
        is_in_place(call.placement)
            ? strip
            : data.add_matrix("output", output_memory(call.placement), call.type, strip.rows,
                              strip.columns, call.shift);
    output.expect(result, by_rows ? start * input.columns : start, input.columns);
    outputs.push_back(output.matrix());
  }
  data.call = [=, &group = data.group(), whole = input.matrix()](const Options& options) {
    return call.is_by_offsets
               ? reduce_scatter(group, whole, call.axis, ends, roots, outputs, call.op, options)
               : tile_reduce(group, strips, roots, outputs, call.op, options);
  };
}

TestCase strips_case(const StripsCase& call, Algorithm algorithm) {
  return {.description = concat(call.is_by_offsets ? "reduce_scatter by offsets" : "tile_reduce",
                                " of ", call.lengths.size(), " strips of ",
                                call.axis == Axis::rows ? "rows " : "columns ", call.breadth,
                                " long, ", to_string(call.op), " of ", to_string(call.type), ", ",
                                name_of(call.placement), ", shifted by ", call.shift),
          .set_up = [call](CaseData& data) { set_up_strips(data, call); },
          .algorithm = algorithm,
          .is_replayed = call.placement == Placement::symmetric};
}

}  // namespace

Section tile_cases(const Setting& setting) {
  const std::size_t ranks = setting.ranks;
  const std::vector<std::size_t> equal(ranks, 8);
  const std::vector<std::size_t> uneven = {5, 0, 5, 1, 17};
  TestCases cases = {strips_case({true, Axis::columns, Placement::symmetric, DataType::bfloat16,
                                  ReduceOp::sum, uneven, 33, 1, 1},
                                 Algorithm::staged),
                     strips_case({false, Axis::rows, Placement::symmetric, DataType::float32,
                                  ReduceOp::sum, equal, 1000, 1, 0},
                                 Algorithm::one_shot)};
  if (setting.is_quick) return {"tiles", cases};

  for (const Algorithm algorithm : {Algorithm::automatic, Algorithm::one_shot, Algorithm::staged}) {
    for (const Placement placement : kPlacements) {
      if (algorithm == Algorithm::one_shot && !has_symmetric_input(placement)) continue;
      for (const Axis axis : {Axis::rows, Axis::columns}) {
        for (const bool is_by_offsets : {false, true}) {
          const std::size_t turn = cases.size();
          const DataType type = rotate(kDataTypes, turn / 3);
          const ReduceOp op = rotate(std::array{ReduceOp::sum, ReduceOp::avg, ReduceOp::max}, turn);
          cases.push_back(strips_case(
              {is_by_offsets, axis, placement, type, has_operator(type, op) ? op : ReduceOp::sum,
               turn % 7 < 3 ? equal : uneven,
               rotate(std::array<std::size_t, 3>{1, 64, 301}, turn / 2), turn % 5, turn % 11 / 6},
              algorithm));
        }
      }
    }
  }
  const std::size_t staged = setting.staging / (32 * ranks) + 3;
  for (const std::size_t breadth : {std::size_t{0}, staged}) {
    cases.push_back(strips_case({true, Axis::rows, Placement::ordinary, DataType::float32,
                                 ReduceOp::sum, equal, breadth, 1, 1},
                                Algorithm::automatic));
  }
  return {"tiles", cases};
}

}  // namespace symmem::selftest
