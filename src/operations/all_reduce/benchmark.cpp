#include "cli/bench/operations.hpp"

namespace symmem::cli {

Operations benchmarks_of_all_reduce() {
  const auto call = [](const Group& group, const Operands& with) -> Ran {
    return all_reduce(group, with.input, with.output, with.reduce_op, with.options);
  };
  const auto bus_factor = [](int ranks) { return 2 * all_but_own_part(ranks); };
  return {{.name = "all_reduce", .call = call, .bus_factor = bus_factor, .reduces = true}};
}

}  // namespace symmem::cli
