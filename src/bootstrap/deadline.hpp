#pragma once

#include <algorithm>
#include <chrono>

#include <symmem/types.hpp>

namespace symmem::detail {

/// The longest that a set-up wait sleeps before it looks at its deadline and its peers again.
inline constexpr std::chrono::milliseconds kPollInterval{5};

/// How long a rank that has given up keeps trying to tell the others why.
inline constexpr std::chrono::seconds kFlushTime{1};

class Deadline {
 public:
  explicit Deadline(Duration timeout) noexcept : end_(Clock::now() + std::min(timeout, kForever)) {}

  [[nodiscard]] bool has_passed() const noexcept { return Clock::now() >= end_; }

 private:
  using Clock = std::chrono::steady_clock;
  /// Duration::max() would overflow the clock.
  static constexpr Duration kForever = std::chrono::years{100};

  Clock::time_point end_;
};

}  // namespace symmem::detail
