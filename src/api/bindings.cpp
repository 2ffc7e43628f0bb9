#include "api/bindings.hpp"

#include "group/collective_call.hpp"
#include "operations/barrier/calls.hpp"

namespace symmem::detail {

WeakGroup::WeakGroup(const Group& group) noexcept : state_(GroupAccess::shared_state(group)) {}

std::optional<Group> WeakGroup::lock() const noexcept {
  std::shared_ptr<GroupState> state = state_.lock();
  return state ? std::optional(GroupAccess::group_of(std::move(state))) : std::nullopt;
}

bool has_window(const Group& group, const void* address) {
  AddressMap::Cache cache;
  const Region* region = GroupAccess::state(group).space->addresses.find(address, cache);
  return region != nullptr && !region->peers.empty();
}

void count_rejected_call(const Group& group, CallKind kind, const Options& options) {
  const Operation operation = kind == CallKind::message ? Operation::send : Operation::barrier;
  GroupState& state = GroupAccess::state(group);
  if (state.supervisor->is_healthy()) return state.count_rejection(scope_of(operation), options);
  try {
    CollectiveCall::run(group, operation, options, [](CollectiveCall&) { reject("rejected"); });
  } catch (const Error& error) {
    if (error.code() != ErrorCode::invalid_argument) throw;
  }
}

void compare_registered_pools(const Group& group) {
  GroupAccess::state(group).registered_pools->always_compare();
}

void barrier_over(const Group& group, std::size_t count, std::uint64_t digest,
                  const Options& options) {
  CollectiveCall::run(group, Operation::barrier, options, [&](CollectiveCall& call) {
    if (count > kMostElements) reject(count, " elements overflow the size of memory");
    return launch_barrier(call, {.type = DataType::uint8, .count = count, .shape = digest});
  });
}

}  // namespace symmem::detail
