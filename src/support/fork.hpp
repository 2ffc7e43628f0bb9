#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <thread>

// A child of fork has its parent's objects, but not the threads that were changing them or held
// their locks. So it must neither use nor destroy them.
namespace symmem::detail {

/// How many forks lie between this process and the one that loaded the library. Relaxed loads
/// suffice: it changes only while the process has one thread.
[[gnu::visibility("hidden")]] extern std::atomic<std::uint32_t> fork_depth;

/// Remembers the process that made it.
class ForkStamp {
 public:
  [[nodiscard]] bool is_inherited() const noexcept {
    return depth_ != fork_depth.load(std::memory_order_relaxed);
  }

 private:
  std::uint32_t depth_ = fork_depth.load(std::memory_order_relaxed);
};

/// Makes the objects anew, without reading or destroying what they were.
template <class... Objects>
void abandon(Objects&... objects) noexcept {
  (std::construct_at(&objects), ...);
}

/// Like std::once_flag, but for once in each child of fork, and never in the process that made it.
class OncePerFork {
 public:
  /// `action` must not throw.
  template <class Action>
  void run(const Action& action) noexcept {
    const std::uint32_t done = done_here();
    const std::uint32_t running = done + 1;
    // Acquire and release: every caller sees what the action did.
    for (std::uint32_t seen = 0; (seen = state_.load(std::memory_order_acquire)) != done;) {
      if (seen != running && state_.compare_exchange_strong(seen, running)) {
        action();
        return state_.store(done, std::memory_order_release);
      }
      std::this_thread::yield();
    }
  }

 private:
  static std::uint32_t done_here() noexcept {
    return 2 * fork_depth.load(std::memory_order_relaxed);
  }

  std::atomic<std::uint32_t> state_ = done_here();
};

}  // namespace symmem::detail
