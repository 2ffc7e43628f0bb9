#include "operations/barrier/calls.hpp"

#include <symmem/collectives.hpp>

namespace symmem {

Algorithm barrier(const Group& group, const Options& options) {
  using namespace detail;
  return CollectiveCall::run(group, Operation::barrier, options,
                             [](CollectiveCall& call) { return launch_barrier(call, {}); });
}

}  // namespace symmem
