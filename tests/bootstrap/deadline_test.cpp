// Which time counts against a deadline, on clocks that the tests control.

#include "bootstrap/deadline.hpp"

#include <gtest/gtest.h>

#include <chrono>
#include <cstdint>
#include <functional>

#include <symmem/device/wait.hpp>

#include "harness/ranks.hpp"

namespace symmem::testing {
namespace {

constexpr std::uint64_t kMs = 1'000'000;

/// Each rest takes a millisecond, and whatever `meanwhile` adds.
struct ScriptedMachine : device::ThisBlock {
  // NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): machines are not polymorphic.
  [[nodiscard]] std::uint64_t now_ns() const { return now; }
  void rest(std::uint64_t) const { meanwhile(now += kMs); }
  // NOLINTEND(bugprone-derived-method-shadowing-base-method)

  std::function<void(std::uint64_t& now)> meanwhile;
  mutable std::uint64_t now = kMs;
};

/// After how many milliseconds a wait of one second for nothing ends.
double time_to_expire(bool is_kernel,
                      const std::function<void(std::uint64_t&, std::uint32_t&)>& meanwhile) {
  device::detail::Health health{};
  device::detail::FaultFlags flags{};
  const ScriptedMachine machine{{}, [&](std::uint64_t& now) { meanwhile(now, health.heartbeat); }};
  EXPECT_FALSE(device::wait_until(machine, {&health, &flags, 1000 * kMs, 0, is_kernel}, 1,
                                  [] { return false; }));
  return static_cast<double>(machine.now) / kMs;
}

TEST(Deadlines, OfAThreadLeaveOutAStop) {
  EXPECT_NEAR(time_to_expire(false, [](auto&, auto&) {}), 1000, 2);
  const auto stop = [](std::uint64_t& now, auto&) { now += now == 500 * kMs ? 9000 * kMs : 0; };
  EXPECT_NEAR(time_to_expire(false, stop), 10'000, 52);
}

TEST(Deadlines, OfAKernelStandStillWithTheHeartbeat) {
  const auto beat = [](std::uint64_t now, std::uint32_t& heartbeat) {
    heartbeat = 1 + now / (20 * kMs);
  };
  const auto stop = [&](std::uint64_t now, std::uint32_t& heartbeat) {
    if (now < 500 * kMs || now > 9500 * kMs) beat(now, heartbeat);
  };
  EXPECT_NEAR(time_to_expire(true, beat), 1000, 2);
  EXPECT_NEAR(time_to_expire(true, stop), 10'000, 120);
  EXPECT_NEAR(time_to_expire(true, [](auto&, auto&) {}), 1000, 2) << "with no heartbeat at all";
}

TEST(Deadlines, OfSetUpLeaveOutOneLongTurnButNotSlowOnes) {
  const detail::Deadline deadline(std::chrono::milliseconds(400));
  sleep_ms(450);
  EXPECT_FALSE(deadline.has_passed());
  sleep_ms(450);
  EXPECT_TRUE(deadline.has_passed());
}

}  // namespace
}  // namespace symmem::testing
