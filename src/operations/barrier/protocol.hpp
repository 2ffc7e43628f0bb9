#pragma once

#include "protocol/collective.hpp"

namespace symmem::detail {

/// A barrier is a collective with no data.
template <class M>
SYMMEM_INLINE bool exchange_signatures(const M& machine, const Call& call, const Remote& remote) {
  return run_collective(machine, call, remote, [](Session<M>&) { return true; });
}

// clang-format off
#define SYMMEM_PROTOCOLS_barrier(X) \
  X(exchange_signatures, kListenerThreads, moving)
// clang-format on
SYMMEM_PROTOCOLS_barrier(SYMMEM_DECLARE_PROTOCOL)

}  // namespace symmem::detail
