#pragma once

#include <atomic>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "bootstrap/shm/control_page.hpp"
#include "support/unique_fd.hpp"

namespace symmem::detail {

/// The thread that holds a rank's liveness lock and writes its peers' deaths on the control page. A
/// socket that hangs up shows a death at once; the liveness locks show those that forked children
/// hide.
class Monitor {
 public:
  /// Returns once the liveness lock is held. `sockets` has each rank's
  /// Transport::hangup_descriptor.
  Monitor(ControlPage control, int rank, std::vector<int> sockets);
  Monitor(const Monitor&) = delete;
  Monitor& operator=(const Monitor&) = delete;
  ~Monitor() { stop(); }

  /// See Team::watch. What `tick` throws becomes the rank's failure.
  void watch(std::function<void()> tick);
  /// No tick starts after this. Waits for one that is running, unless that is the caller.
  void stop() noexcept;

 private:
  void run(std::promise<void> started);
  [[nodiscard]] bool is_watched(int peer) const noexcept;
  void await_hangups() const;
  void call_watcher();

  ControlPage control_;
  int rank_;
  std::shared_ptr<const void> exit_hook_;
  std::vector<int> sockets_;
  UniqueFd wakeup_;
  std::atomic<bool> is_stopping_ = false;

  std::mutex tick_mutex_;
  std::shared_ptr<const std::function<void()>> tick_;

  std::mutex join_mutex_;
  std::thread thread_;
  /// Apart from thread_, which forgets it when joined.
  std::thread::id thread_id_;
};

}  // namespace symmem::detail
