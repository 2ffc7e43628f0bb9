#pragma once

#include <cstdint>
#include <memory>
#include <utility>

#include <symmem/group.hpp>

#include "exec/thresholds.hpp"

namespace symmem::detail {

class GpuLinks;
struct Geometry;

/// The way into a Group for the library's free functions, the command and the tests.
struct GroupAccess {
  static GroupState& state(const Group& group) noexcept { return *group.state_; }
  static const std::shared_ptr<GroupState>& shared_state(const Group& group) noexcept {
    return group.state_;
  }
  static Group group_of(std::shared_ptr<GroupState> state) noexcept {
    return Group(std::move(state));
  }

  SYMMEM_API static Site site(const Group& group) noexcept;
  SYMMEM_API static const Geometry& geometry(const Group& group) noexcept;

  /// Collective, in a group on one host. Tries the links among the GPUs that its ranks name.
  SYMMEM_API static GpuLinks try_links(const Group& group, Device device);

  /// Group::from_environment, without regard to SYMMEM_TEAMS on one machine.
  SYMMEM_API static Group from_environment_unsplit(const GroupOptions& options);

  /// Makes every lane look as if it had run that many calls. For all ranks, before any collective.
  static void set_epoch(const Group& group, std::uint64_t epoch);
};

}  // namespace symmem::detail
