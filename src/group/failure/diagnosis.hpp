#pragma once

#include <symmem/device/watch.hpp>
#include <symmem/error.hpp>

#include "exec/plan.hpp"
#include "protocol/call.hpp"

// What a group tells people about itself: in a timeout's message, and in its log.
namespace symmem::detail {

class GroupState;

/// What waiting code reported, as an Error. A timeout also says which ranks did not arrive, and
/// what each rank last did.
Error explain(const GroupState& group, const device::detail::Fault& fault);
/// Adds to a timeout what each rank last did. Other errors are returned as they are.
Error with_last_calls(const GroupState& group, const Error& error);

void log_choices(const GroupState& group);
[[gnu::cold]] void log_call(const GroupState& group, int lane, const Call& call, const Plan& plan);

}  // namespace symmem::detail
