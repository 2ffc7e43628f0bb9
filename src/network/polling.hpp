#pragma once

#include <cstdint>

#include <symmem/types.hpp>

#include "bootstrap/deadline.hpp"
#include "bootstrap/interruption.hpp"
#include "bootstrap/yielder.hpp"

namespace symmem::detail {

/// Calls `is_ready` until it says so; false if the time runs out first. Throws if interrupted.
template <class IsReady, class Rest = void (*)(std::uint64_t)>
[[nodiscard]] bool poll_until(Duration timeout, IsReady is_ready, Rest rest = rest_or_yield) {
  for (const Deadline deadline(timeout); !is_ready();) {
    // Only after one more call: it may have become ready while the process was stopped.
    if (deadline.has_passed()) return is_ready();
    const auto waited = static_cast<std::uint64_t>(deadline.waited().count());
    if (waited > kLongWaitNs) throw_if_interrupted();
    rest(waited);
  }
  return true;
}

}  // namespace symmem::detail
