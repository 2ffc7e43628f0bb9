#pragma once

#include <optional>

#include <symmem/device/watch.hpp>
#include <symmem/error.hpp>

#include "bootstrap/deadline.hpp"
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
/// For a wait whose own timeout has run out.
Error still_pending(const GroupState& group, Duration timeout);

/// Finds, for a rank that waits in a set-up step, a peer that waits for it in a collective. With
/// threads of their own for the two, ranks may well be out of step for a while; so it counts only
/// where one thread does both on each rank, and once it has lasted.
class CrossedCalls {
 public:
  [[nodiscard]] std::optional<Error> find(const GroupState& group, std::string_view step);

 private:
  static constexpr std::chrono::milliseconds kPatience{700};

  std::optional<Deadline> patience_;
};

void log_choices(const GroupState& group);
[[gnu::cold]] void log_call(const GroupState& group, int lane, const Call& call, const Plan& plan,
                            const SignatureFields& fields);

}  // namespace symmem::detail
