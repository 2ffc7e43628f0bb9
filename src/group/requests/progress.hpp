#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include <symmem/error.hpp>

#include "bootstrap/yielder.hpp"
#include "group/requests/request_state.hpp"

namespace symmem::detail {

class GroupState;

/// How some work is getting on. Of several, the greatest counts.
enum class Pace : std::uint8_t {
  idle,
  attended,  ///< It is pending, but not for the progress thread to do just now.
  stalled,
  moving,
};

/// Requests of one kind, which the progress thread advances unless a caller does.
class Activity {
 public:
  Activity() = default;
  Activity(const Activity&) = delete;
  Activity& operator=(const Activity&) = delete;
  virtual ~Activity() = default;

  /// Never waits for a peer. Once stop() has run, it soon gives `idle`.
  virtual Pace advance() = 0;
  /// Ends what is pending, as the group is going.
  virtual void stop(const Error& cause) = 0;
  /// Whether the host has work of it left that needs the group's memory.
  [[nodiscard]] virtual bool is_busy() { return false; }
  /// Whether the calling code runs as part of one of its requests.
  [[nodiscard]] virtual bool has_called() const noexcept { return false; }

 private:
  friend class Progress;
  std::unique_ptr<Activity> next_;
};

/// A group's progress thread, which starts with the first request that needs it.
///
/// Waking a thread costs more than a small collective. So while requests keep coming it is not
/// woken: it looks every few hundred microseconds for work that no caller has done meanwhile.
///
/// The caller's code, in a callback or a destructor, may drop the group on this very thread. The
/// thread therefore shares this object, and leaves the group alone once is_stopping().
class Progress final : public std::enable_shared_from_this<Progress>, private Yielder {
 public:
  explicit Progress(GroupState& group) noexcept : group_(group) {}

  template <class Kind, class... Arguments>
  Kind& add(Arguments&... arguments) {
    auto activity = std::make_unique<Kind>(arguments...);
    Kind& added = *activity;
    adopt(std::move(activity));
    return added;
  }

  /// There is new work, which its caller may be about to wait for.
  void expect_work();
  /// There is work that nobody is going to wait for.
  void hurry();

  /// Ends a request, unless it has ended. The thread then runs its callbacks.
  void finish(RequestState& request, std::exception_ptr error = nullptr);
  void add_callback(RequestState& request, std::function<void()> callback);

  /// Whether any activity is.
  [[nodiscard]] bool is_busy() const;

  /// Why no request can go on, once the group has failed or is closed.
  [[nodiscard]] std::optional<Error> ending() const;
  /// The same, for a group that is going.
  [[nodiscard]] Error cancellation() const;
  /// Fails the group, unless it has failed for another cause or is closed.
  void give_up(const Error& cause) const;
  /// The same, for a wait that its InterruptScope has ended.
  void note_interruption() const;

  /// Ends all requests, and never waits for a peer. False if some are still being worked on, by the
  /// very code that called.
  bool stop();
  [[nodiscard]] bool is_stopping() const noexcept { return is_stopping_; }

 private:
  void adopt(std::unique_ptr<Activity> activity);
  void wake(std::unique_lock<std::mutex>& lock);
  void serve();
  Pace advance();
  void run_callbacks();
  void yield(std::uint64_t waited_ns) override;

  GroupState& group_;
  std::atomic<Activity*> first_ = nullptr;
  std::atomic<bool> is_stopping_ = false;

  std::mutex mutex_;
  std::unique_ptr<Activity> activities_;
  std::deque<std::function<void()>> callbacks_;
  std::condition_variable woken_;
  bool is_woken_ = false;
  bool has_new_work_ = false;
  /// Whether the thread is going to look again soon by itself.
  bool is_alert_ = false;
  std::thread thread_;
};

}  // namespace symmem::detail
