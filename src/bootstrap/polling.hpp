#pragma once

#include <cstdint>
#include <future>
#include <thread>

#include <symmem/types.hpp>

#include "bootstrap/deadline.hpp"
#include "bootstrap/interruption.hpp"
#include "bootstrap/yielder.hpp"
#include "support/signals_blocked.hpp"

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

/// For polls that cost others something, such as those of a store.
inline void sleep_between_polls(std::uint64_t waited_ns) {
  std::this_thread::sleep_for(std::min<Duration>(Duration(waited_ns / 4), kPollInterval));
}

/// Between two tries of a store that has been throwing for so long, and may log each.
inline Duration retry_interval(Duration outage) {
  return std::clamp<Duration>(outage / 4, std::chrono::milliseconds(100), std::chrono::seconds(30));
}

/// For work without a deadline: it runs on a thread that can be left behind.
template <class Work>
std::future<void> run_apart(Work work) {
  std::packaged_task<void()> task(std::move(work));
  std::future<void> done = task.get_future();
  const SignalsBlocked blocked;
  std::thread(std::move(task)).detach();
  return done;
}

}  // namespace symmem::detail
