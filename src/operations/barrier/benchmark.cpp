#include "cli/bench/operations.hpp"

namespace symmem::cli {

Operations benchmarks_of_barrier() {
  const auto call = [](const Group& group, const Operands& with) -> Ran {
    return barrier(group, with.options);
  };
  return {{.name = "barrier", .call = call, .bus_factor = [](int) { return 0.0; }}};
}

}  // namespace symmem::cli
