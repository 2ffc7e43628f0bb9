#pragma once

#include <algorithm>
#include <chrono>
#include <utility>

#include <symmem/device/machine.hpp>
#include <symmem/types.hpp>

namespace symmem::detail {

/// The longest that a set-up wait sleeps before it looks at its deadline and its peers again.
inline constexpr std::chrono::milliseconds kPollInterval{5};

/// How long a rank that has given up keeps trying to tell the others why.
inline constexpr std::chrono::seconds kFlushTime{1};

/// For a loop that looks at it in every turn. Time for which the process was stopped does not
/// count: that shows as a turn far longer than the one before. Turns that are all slow count in
/// full.
class Deadline {
 public:
  explicit Deadline(Duration timeout) noexcept : timeout_(timeout) {}

  [[nodiscard]] bool has_passed() const noexcept {
    const Clock::time_point now = Clock::now();
    const Duration turn = now - std::exchange(last_look_, now);
    waited_ += std::min(turn, std::max(kLongestGap, 2 * std::exchange(last_turn_, turn)));
    return waited_ >= timeout_;
  }

  /// As of the latest has_passed().
  [[nodiscard]] Duration waited() const noexcept { return waited_; }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr Duration kLongestGap{device::ThisBlock::kLongestGapNs};

  Duration timeout_;
  mutable Clock::time_point last_look_ = Clock::now();
  mutable Duration last_turn_{};
  mutable Duration waited_{};
};

}  // namespace symmem::detail
