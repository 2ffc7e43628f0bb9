#include "cli/bench/operations.hpp"

namespace symmem::cli {

Operations benchmarks_of_messages() {
  static constexpr auto kPrevious = [](int rank, int ranks, int) {
    return (rank + ranks - 1) % ranks;
  };
  const auto call = [](const Group& group, const Operands& with) -> Ran {
    send_receive(group, with.input, (group.rank() + 1) % group.size(), with.output,
                 kPrevious(group.rank(), group.size(), 0), with.options);
    return std::nullopt;
  };
  return {{.name = "send_receive", .call = call, .sender = kPrevious}};
}

}  // namespace symmem::cli
