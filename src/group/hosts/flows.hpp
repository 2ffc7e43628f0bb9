#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "group/hosts/hosts_call.hpp"
#include "group/hosts/rows.hpp"

// Data that goes from one rank to one other, and so crosses the network once without any
// forwarding.
namespace symmem::detail {

/// Its two ends have as many bytes, however they are cut.
struct Flow {
  Direction direction;
  int peer;
  std::vector<Rows> parts;
};

/// Collective. At most one flow each way for a peer; `longest` is the most bytes of any rank's
/// flow. Within a host they pass through shared memory. A receive may overwrite the same bytes of
/// a send.
void exchange_flows(HostsCall& call, std::span<const Flow> flows, std::size_t longest);

}  // namespace symmem::detail
