#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <string_view>

#include <symmem/device/machine.hpp>
#include <symmem/device/watch.hpp>
#include <symmem/error.hpp>

#include "bootstrap/team.hpp"
#include "support/fork.hpp"

namespace symmem::detail {

/// Whether a rank's group still works. It carries news between the peers, the code that waits and
/// the caller, and keeps the first cause of failure. Safe from any thread.
class Supervisor {
 public:
  using Callback = std::function<void(const Error&)>;

  struct Hooks {
    /// Runs before anyone hears of the failure.
    Callback contain;
    /// Runs later, on the monitor thread.
    Callback notify;
    /// Runs when an expiry is raised. False if work that followed it unaware may still be queued.
    std::function<bool()> acknowledge_expiry;
    std::function<Error(const device::detail::Fault&)> explain;
    std::function<Error(int rank)> why_gone;
  };

  Supervisor(Team& team, device::detail::Health& health, Hooks hooks);

  /// If so, admit() has nothing to throw and no peer is known to have gone. A few local loads.
  [[nodiscard, gnu::always_inline]] bool is_healthy() const noexcept {
    // Relaxed: this only decides whether to look closer.
    const auto load = [](const std::uint32_t& word) { return device::detail::load_relaxed(&word); };
    std::uint32_t trouble =
        load(health_.stopped) | load(health_.fatal.written) | load(health_.expired_signal.written);
    for (const std::uint32_t& word : health_.gone) trouble |= load(word);
    return trouble == 0 && !process_.is_inherited() && !is_suspended();
  }

  /// Throws if the group has failed or is closed. `action` leads the message.
  void check(std::string_view action);
  /// The same for a call that needs the group's memory, which also throws while that is away.
  void admit(std::string_view action);
  /// The same, for work that needs every rank: one that has left fails the group.
  void check_all_present(std::string_view action);
  /// Throws for a signal or wait whose own timeout has expired, until that has been acknowledged.
  void check_expiry(std::string_view action);
  /// The same, as a value.
  std::optional<Error> take_expiry();

  /// Fails the group on every rank. The first cause wins.
  void fail(const Error& cause);
  /// The same, unless a peer's death or failure is the cause. Throws if the group is closed.
  void retire(const Error& cause);
  [[nodiscard]] std::optional<Error> failure() const;
  /// From now on, calls are refused.
  void close() noexcept;
  [[nodiscard]] bool is_closed() const noexcept { return is_closed_; }
  void set_suspended(bool is_suspended) noexcept { is_suspended_ = is_suspended; }
  /// Relaxed: the caller orders its calls with suspend() and resume().
  [[nodiscard]] bool is_suspended() const noexcept {
    return is_suspended_.load(std::memory_order_relaxed);
  }
  /// Drops the caller's callback, and waits for it if it is running.
  void silence() noexcept;

  [[nodiscard]] bool is_forked_copy() const noexcept { return process_.is_inherited(); }

  /// For the team's monitor thread.
  void tick();

 private:
  void check_is_open(std::string_view action) const;
  void poll_failures();

  Team& team_;
  device::detail::Health& health_;
  ForkStamp process_;
  std::atomic<bool> is_suspended_ = false;
  Hooks hooks_;
  std::atomic<bool> is_closed_ = false;
  std::uint32_t ticks_ = 0;

  mutable std::mutex mutex_;
  std::optional<Error> failure_;
  std::mutex notify_mutex_;
};

}  // namespace symmem::detail
