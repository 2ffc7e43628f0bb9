#pragma once

#include <functional>
#include <memory>
#include <span>

#include <symmem/group.hpp>

#include "bootstrap/launch/launcher.hpp"
#include "network/topology.hpp"

// How a group forms whose ranks may be on several hosts. The options have their timeout.
namespace symmem::detail {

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
