#pragma once

#include <string>

#include "bootstrap/team.hpp"

namespace symmem::detail {

class GroupState;

/// Collective. Sums and writes a few values through the multicast address of the group's lanes.
/// Returns why the group must do without multicast, the same on all ranks, or "" if it works.
std::string probe_multicast(Step& step, GroupState& group);

}  // namespace symmem::detail
