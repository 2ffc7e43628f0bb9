#include <numeric>

#include "operations/routed/selftest.hpp"

// All-gather and reduce-scatter with a count for each rank.
namespace symmem::selftest {
namespace {

struct UnevenCase {
  bool reduces;
  Placement placement;
  DataType type;
  std::vector<std::size_t> counts;
};

void set_up_uneven(CaseData& data, const UnevenCase& call) {
  std::vector<std::size_t> starts(call.counts.size() + 1);
  std::partial_sum(call.counts.begin(), call.counts.end(), starts.begin() + 1);
  const std::size_t own = call.counts[data.rank()];
  const std::size_t whole = starts.back();
  // An operand that is as large on every rank, of which the call takes the start.
  Operand& input = data.add("input", input_memory(call.placement), call.type, whole);
  Operand& output = data.add("output", output_memory(call.placement), call.type, whole);
  input.give(data.pattern(call.type, data.rank()));
  ArrayRef from = input.array();
  ArrayRef to = output.array();
  (call.reduces ? to : from).count = own;
  if (call.reduces) {
    const Pattern sums = data.reduction(call.type, ReduceOp::sum, Values::ordinary);
    output.expect(0, sums.elements(starts[data.rank()], own));
  } else {
    for (std::size_t sender = 0; sender < call.counts.size(); ++sender) {
      const Pattern sent = data.pattern(call.type, static_cast<int>(sender));
      output.expect(starts[sender], sent.elements(0, call.counts[sender]));
    }
  }
  data.call = [=, &group = data.group()](const Options& options) {
    return call.reduces ? reduce_scatter_v(group, from, to, call.counts, ReduceOp::sum, options)
                        : all_gather_v(group, from, to, call.counts, options);
  };
}

}  // namespace

Section uneven_cases(const Setting& setting) {
  const std::size_t large = setting.staging / setting.ranks / 3;
  const std::vector<std::vector<std::size_t>> cycles = {
      {7, 0, 130, 7}, {0, 0, 0, 0}, {5, 5, 5, 5}, {0, 1, 0, 0}, {large, 3, 0, large + 1}};
  TestCases cases;
  for (const std::vector<std::size_t>& cycle : cycles) {
    std::vector<std::size_t> counts(setting.ranks);
    for (std::size_t rank = 0; rank < counts.size(); ++rank) counts[rank] = cycle[rank % 4];
    for (const bool reduces : {false, true}) {
      for (const Placement placement : {Placement::ordinary, Placement::symmetric}) {
        const UnevenCase call{reduces, placement, DataType::bfloat16, counts};
        cases.push_back(
            {.description = concat(reduces ? "reduce_scatter_v" : "all_gather_v", " with counts ",
                                   cycle[0], ", ", cycle[1], "..., ", name_of(placement)),
             .set_up = [call](CaseData& data) { set_up_uneven(data, call); },
             .algorithm = Algorithm::automatic,
             .is_replayed = &cycle == cycles.data()});
      }
    }
    if (setting.is_quick) break;
  }
  return {"uneven shards", cases};
}

}  // namespace symmem::selftest
