#pragma once

#include <cstdint>

#include <symmem/device/machine.hpp>
#include <symmem/types.hpp>

#include "bootstrap/interruption.hpp"

namespace symmem::detail {

/// Calls `is_ready` until it says so; false if the time runs out first. Throws if interrupted.
template <class IsReady>
[[nodiscard]] bool poll_until(Duration timeout, IsReady is_ready) {
  const device::ThisBlock thread;
  const std::uint64_t start = thread.now_ns();
  for (std::uint64_t waited = 0; !is_ready(); waited = thread.now_ns() - start) {
    if (waited >= static_cast<std::uint64_t>(timeout.count())) return false;
    if (waited > kLongWaitNs) throw_if_interrupted();
    thread.rest(waited);
  }
  return true;
}

}  // namespace symmem::detail
