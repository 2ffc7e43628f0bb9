#include "group/requests/progress.hpp"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <system_error>
#include <utility>

#include "group/group_state.hpp"
#include "support/errors.hpp"
#include "support/signals_blocked.hpp"

namespace symmem::detail {

void Progress::adopt(std::unique_ptr<Activity> activity) {
  const std::scoped_lock lock(mutex_);
  activity->next_ = std::move(activities_);
  activities_ = std::move(activity);
  first_ = activities_.get();
}

void Progress::expect_work() {
  std::unique_lock lock(mutex_);
  has_new_work_ = true;
  if (!std::exchange(is_alert_, true)) wake(lock);
}

void Progress::hurry() {
  std::unique_lock lock(mutex_);
  wake(lock);
}

/// Gives up the lock.
void Progress::wake(std::unique_lock<std::mutex>& lock) {
  is_woken_ = true;
  try {
    if (!thread_.joinable() && !is_stopping_) {
      const SignalsBlocked blocked;
      thread_ = std::thread([self = shared_from_this()] { self->serve(); });
    }
  } catch (const std::system_error& error) {
    lock.unlock();
    const Error cause(
        ErrorCode::system,
        concat("rank ", group_.world_rank, " cannot start its progress thread: ", error.what()),
        group_.world_rank);
    give_up(cause);
    throw Error(cause);
  }
  lock.unlock();
  woken_.notify_one();
}

void Progress::finish(RequestState& request, std::exception_ptr error) {
  std::unique_lock lock(mutex_);
  if (request.is_done()) return;
  request.error_ = std::move(error);
  request.is_done_.store(true, std::memory_order_release);
  if (request.callbacks_.empty()) return;
  std::ranges::move(std::exchange(request.callbacks_, {}), std::back_inserter(callbacks_));
  wake(lock);
}

void Progress::add_callback(RequestState& request, std::function<void()> callback) {
  hurry();
  std::unique_lock lock(mutex_);
  if (!request.is_done()) return request.callbacks_.push_back(std::move(callback));
  lock.unlock();
  callback();
}

bool Progress::is_busy() const {
  for (Activity* activity = first_; activity != nullptr; activity = activity->next_.get()) {
    if (activity->is_busy()) return true;
  }
  return false;
}

std::optional<Error> Progress::ending() const {
  // Relaxed: the supervisor's lock orders its cause.
  if (device::detail::load_relaxed(&group_.executor->health().stopped) == 0) return std::nullopt;
  return group_.supervisor->is_closed() ? cancellation() : group_.supervisor->failure();
}

Error Progress::cancellation() const {
  return group_.supervisor->failure().value_or(
      Error(ErrorCode::aborted,
            concat("the request was cancelled, as rank ", group_.world_rank, " closed the group"),
            group_.world_rank));
}

void Progress::give_up(const Error& cause) const {
  try {
    group_.supervisor->check("");
  } catch (const Error&) {
    return;
  }
  group_.supervisor->fail(cause);
}

void Progress::note_interruption() const {
  give_up({ErrorCode::aborted, concat("rank ", group_.world_rank, " was interrupted"),
           group_.world_rank});
}

bool Progress::stop() {
  std::unique_lock lock(mutex_);
  is_stopping_ = true;
  wake(lock);
  bool is_called_by_request = false;
  for (Activity* activity = first_; activity != nullptr; activity = activity->next_.get()) {
    activity->stop(cancellation());
    is_called_by_request = is_called_by_request || activity->has_called();
  }
  if (is_called_by_request) return false;

  lock.lock();
  std::thread thread = std::move(thread_);
  lock.unlock();
  if (current == this) {
    // The fibers must be out of the group before this returns, and only this thread can run them.
    while (advance() >= Pace::stalled) std::this_thread::yield();
    if (thread.joinable()) thread.detach();
  } else if (thread.joinable()) {
    thread.join();
  }
  return true;
}

void Progress::serve() {
  using namespace std::chrono_literals;
  using Clock = std::chrono::steady_clock;
  // A peer that has just moved is likely to move again before a nap would end.
  constexpr Duration kYieldFor = 200us;
  constexpr Duration kAlertFor = 20ms;
  constexpr Duration kShortestNap = 50us;
  constexpr Duration kAlertNap = 500us;
  constexpr Duration kLongestNap = 1ms;

  ::pthread_setname_np(::pthread_self(), "symmem-progress");
  current = this;
  Clock::time_point last_move;
  Clock::time_point last_work;
  while (true) {
    const Pace pace = advance();
    run_callbacks();
    const Clock::time_point now = Clock::now();
    if (pace == Pace::moving) {
      last_move = now;
      continue;
    }
    if (pace == Pace::stalled && now - last_move < kYieldFor) {
      std::this_thread::yield();
      continue;
    }
    std::unique_lock lock(mutex_);
    if (is_stopping_ && pace == Pace::idle && callbacks_.empty()) return;
    if (std::exchange(has_new_work_, false)) last_work = now;
    is_alert_ = now - last_work < kAlertFor;
    Duration nap = is_alert_ || is_stopping_ ? kAlertNap : kLongestNap;
    if (pace == Pace::stalled) nap = std::clamp<Duration>((now - last_move) / 8, kShortestNap, nap);
    const auto is_woken = [&] { return std::exchange(is_woken_, false); };
    if (pace == Pace::idle && !is_alert_) {
      woken_.wait(lock, is_woken);
    } else {
      woken_.wait_for(lock, nap, is_woken);
    }
  }
}

Pace Progress::advance() {
  Pace pace = Pace::idle;
  for (Activity* activity = first_; activity != nullptr; activity = activity->next_.get()) {
    pace = std::max(pace, activity->advance());
  }
  return pace;
}

void Progress::run_callbacks() {
  while (true) {
    std::unique_lock lock(mutex_);
    if (callbacks_.empty()) return;
    const std::function<void()> callback = std::move(callbacks_.front());
    callbacks_.pop_front();
    lock.unlock();
    try {
      callback();
    } catch (const std::exception& error) {
      if (is_stopping_) continue;
      give_up({ErrorCode::aborted,
               concat("a callback of rank ", group_.world_rank, " threw: ", error.what()),
               group_.world_rank});
    }
  }
}

/// A callback waits.
void Progress::yield(std::uint64_t waited_ns) {
  if (advance() != Pace::moving) device::ThisBlock{}.rest(waited_ns);
}

}  // namespace symmem::detail
