#include "cli/bench/operations.hpp"

namespace symmem::cli {

Operations benchmarks_of_routed() {
  const auto owner = [](int, int, int part) { return part; };
  const auto root = [](int, int, int) { return kRootRank; };
  // clang-format off
  return {
    {.name = "all_gather",
     .call = [](const Group& group, const Operands& with) -> Ran {
       return all_gather(group, with.input, with.output, with.options); },
     .bus_factor = all_but_own_part, .output = Parts::one_per_rank, .sender = owner},
    {.name = "reduce_scatter",
     .call = [](const Group& group, const Operands& with) -> Ran {
       return reduce_scatter(group, with.input, with.output, with.reduce_op, with.options); },
     .bus_factor = all_but_own_part, .input = Parts::one_per_rank, .reduces = true},
    {.name = "broadcast",
     .call = [](const Group& group, const Operands& with) -> Ran {
       return broadcast(group, with.output, kRootRank, with.options); },
     .root = Root::sends, .sender = root},
    {.name = "reduce",
     .call = [](const Group& group, const Operands& with) -> Ran {
       return reduce(group, with.input, with.output, kRootRank, with.reduce_op, with.options); },
     .root = Root::receives, .reduces = true},
    {.name = "gather",
     .call = [](const Group& group, const Operands& with) -> Ran {
       return gather(group, with.input, with.output, kRootRank, with.options); },
     .bus_factor = all_but_own_part, .output = Parts::one_per_rank, .root = Root::receives,
     .sender = owner},
    {.name = "scatter",
     .call = [](const Group& group, const Operands& with) -> Ran {
       return scatter(group, with.input, with.output, kRootRank, with.options); },
     .bus_factor = all_but_own_part, .input = Parts::one_per_rank, .root = Root::sends,
     .sender = root},
    {.name = "all_to_all",
     .call = [](const Group& group, const Operands& with) -> Ran {
       return all_to_all(group, with.input, with.output, with.options); },
     .bus_factor = all_but_own_part, .input = Parts::one_per_rank, .output = Parts::one_per_rank,
     .sender = owner},
  };
  // clang-format on
}

}  // namespace symmem::cli
