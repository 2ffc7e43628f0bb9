#pragma once

#include "group/collective_call.hpp"
#include "operations/barrier/protocol.hpp"

namespace symmem::detail {

/// A barrier at which the ranks compare those fields.
inline Algorithm launch_barrier(CollectiveCall& call, const SignatureFields& fields) {
  if (call.spans_hosts()) return call.across_hosts(fields, nullptr);
  const bool uses_switch = call.options().algorithm == Algorithm::multicast && call.has_multicast();
  return call.launch(fields, {uses_switch ? Algorithm::multicast : Algorithm::packet,
                              &protocols::exchange_signatures});
}

}  // namespace symmem::detail
