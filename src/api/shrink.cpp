// How the survivors of a failure go on.

#include <optional>
#include <utility>
#include <vector>

#include <symmem/group.hpp>

#include "bootstrap/shm/membership.hpp"
#include "group/failure/fault_text.hpp"
#include "group/group_state.hpp"
#include "group/hosts/forming.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"

namespace symmem {

// Forming a group can end differently on different ranks if one dies in its last round. So a second
// vote decides, for all alike, whether the new group stands or is formed again.
Group Group::shrink(std::optional<Duration> patience) const {
  return detail::naming_errors("shrink", [&] {
    detail::GroupState& state = *state_;
    const detail::nvtx::Range range(state.profiler, "shrink");
    const Duration timeout = *state.options.timeout;
    if (state.hosts && !state.hosts->board) {
      detail::fail(ErrorCode::unavailable, "survivors on several hosts meet through the store, ",
                   "which this group may not keep; give from_store() a shared_ptr to it");
    }
    if (patience && patience->count() <= 0) {
      detail::reject("the patience must be positive; leave it unset to use the group's timeout");
    }
    // Peers that still wait in a call must come out of it.
    state.supervisor->retire(
        {ErrorCode::aborted, detail::concat("rank ", rank(), " is shrinking the group"), rank()});

    state.suspension->abandon();

    GroupOptions options = state.options;
    // NVSHMEM's collective calls would wait for the ranks that are lost.
    if (options.backend == Backend::nvshmem) options.backend = Backend::cuda;

    const auto vote = [&](bool says_yes, Duration time) {
      return state.hosts ? state.hosts->bulletin->agree_on_members(says_yes, time)
                         : state.team->agree_on_members(says_yes, time);
    };
    std::vector<int> members = vote(true, patience.value_or(timeout)).present;
    while (true) {
      state.log.info("shrinking to ", detail::format_ranks(members));
      std::optional<Group> formed;
      std::optional<Error> failure;
      try {
        formed = Group(detail::form_subgroup(state, members, options));
      } catch (const Error& error) {
        failure = error;
      }
      detail::Membership::Outcome outcome = vote(formed.has_value(), timeout);
      if (outcome.is_unanimous) return *formed;
      if (outcome.present == members) {
        throw failure.value_or(Error(ErrorCode::system, "a peer could not form the new group"));
      }
      members = std::move(outcome.present);
    }
  });
}

}  // namespace symmem
