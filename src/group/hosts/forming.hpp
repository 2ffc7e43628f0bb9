#pragma once

#include <functional>
#include <memory>
#include <span>

#include <symmem/group.hpp>

#include "bootstrap/launch/launcher.hpp"
#include "bootstrap/team.hpp"
#include "network/topology.hpp"

// How a group forms whose ranks may be on several hosts. The options have their timeout.
namespace symmem::detail {

/// Thrown by all ranks of a team in which some cannot write to each other's memory.
struct BrokenLinks : Error {
  BrokenLinks(const std::string& fault, int first_of_part)
      : Error(ErrorCode::unavailable, fault), part(first_of_part) {}

  /// The place of the first rank among those that this one can form a team with.
  int part;
};

/// Collective. Forms the group as several teams, which NCCL joins.
std::shared_ptr<GroupState> form_apart(const Team& team, const GroupOptions& options,
                                       const BrokenLinks& broken);

/// If not, the launcher's ranks can simply meet at a Unix socket.
SYMMEM_API bool may_span_hosts(const Launch& launch);

std::shared_ptr<GroupState> form_from_launch(const Launch& launch, const GroupOptions& options);
/// The group keeps the store if the pointer owns it. `while_waiting` may throw to end the wait for
/// the others.
std::shared_ptr<GroupState> form_from_store(const std::shared_ptr<Store>& store, int rank, int size,
                                            const GroupOptions& options,
                                            std::function<void()> while_waiting);
/// Throws if one of those ranks of the parent's is on this host, and has died or left.
void check_can_join(const GroupState& parent, std::span<const int> ranks);
/// Collective among those ranks.
std::shared_ptr<GroupState> form_subgroup(GroupState& parent, std::span<const int> ranks,
                                          const GroupOptions& options);

/// Collective. The topology that a group of the launcher's ranks would have.
SYMMEM_API Topology survey_launch(const Launch& launch, Duration timeout);

}  // namespace symmem::detail
