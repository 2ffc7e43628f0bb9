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

namespace symmem::detail {

/// Whether a rank's group still works. It carries news between the peers, the code that waits and
/// the caller, and keeps the first cause of failure. Safe from any thread.
class Supervisor {
 public:
  using Callback = std::function<void(const Error&)>;

  /// `contain` runs before anyone hears of the failure, and `notify` later, on the monitor thread.
  Supervisor(Team& team, device::detail::Health& health, std::function<void()> contain,
             Callback notify);

  /// If so, check() has nothing to throw and no peer is known to have gone. A few local loads.
  [[nodiscard]] bool is_calm() const noexcept {
    // Relaxed: this only decides whether to look closer.
    const auto load = [](const std::uint32_t& word) { return device::detail::load_relaxed(&word); };
    std::uint32_t trouble =
        load(health_.stopped) | load(health_.fatal.written) | load(health_.expired_signal.written);
    for (const std::uint32_t& word : health_.gone) trouble |= load(word);
    return trouble == 0 && forks_ == process_forks.load(std::memory_order_relaxed);
  }

  /// Throws if the group has failed or is closed. `action` leads the message.
  void check(std::string_view action);
  /// The same, for work that needs every rank: one that has left fails the group.
  void check_all_present(std::string_view action);
  /// Throws, once, for a signal or wait whose own timeout has expired.
  void check_expiry(std::string_view action);

  /// Fails the group on every rank. The first cause wins.
  void fail(const Error& cause);
  /// From now on, calls are refused.
  void close() noexcept;
  [[nodiscard]] bool is_closed() const noexcept { return is_closed_; }
  /// Drops the caller's callback, and waits for it if it is running.
  void silence() noexcept;

  [[nodiscard]] bool is_forked_copy() const noexcept { return forks_ != process_forks; }

  /// For the team's monitor thread.
  void tick();

 private:
  /// How many forks lie between this process and the one that loaded the library.
  static inline std::atomic<std::uint32_t> process_forks = 0;

  void gather_news();
  [[nodiscard]] std::optional<Error> failure() const;

  Team& team_;
  device::detail::Health& health_;
  std::uint32_t forks_;
  std::function<void()> contain_;
  std::atomic<bool> is_closed_ = false;

  mutable std::mutex mutex_;
  std::optional<Error> failure_;
  std::mutex notify_mutex_;
  Callback notify_;
};

}  // namespace symmem::detail
