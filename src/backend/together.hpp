#pragma once

#include <atomic>
#include <functional>
#include <string_view>

#include "bootstrap/team.hpp"

// Rounds of a step for work that may fail on some ranks alone. Each returns on all ranks or throws
// the same error on all, and leaves the step usable, so that they can catch it and fall back.
namespace symmem::detail {

/// For an action that waits for no peer.
void together(Step& step, const std::function<void()>& action);

/// For a vendor's collective call, which has no deadline and waits for ever if it fails on a peer.
/// It runs on a thread of its own. If a rank fails, dies or is late, the thread is told so and left
/// behind: `call` must own all that it uses.
void run_vendor_collective(Step& step, Duration timeout, std::string_view name,
                           std::function<void(const std::atomic<bool>& is_abandoned)> call);

}  // namespace symmem::detail
