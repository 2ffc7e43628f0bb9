#include "bootstrap/shm/monitor.hpp"

#include <poll.h>
#include <pthread.h>
#include <sys/eventfd.h>

#include <chrono>
#include <cstddef>
#include <exception>
#include <system_error>
#include <utility>

#include "bootstrap/shm/normal_exit.hpp"
#include "support/errors.hpp"
#include "support/signals_blocked.hpp"

namespace symmem::detail {
namespace {

constexpr std::chrono::milliseconds kTickInterval{20};
/// From the end of a process's monitor thread to that of its first thread.
constexpr std::chrono::milliseconds kTimeToEnd{200};

}  // namespace

Monitor::Monitor(ControlPage control, int rank, std::vector<int> sockets)
    : control_(std::move(control)),
      rank_(rank),
      exit_hook_(at_exit([page = control_, rank](bool is_normal) {
        if (is_normal) page.mark_exiting(rank);
      })),
      sockets_(std::move(sockets)),
      wakeup_(UniqueFd::opened_by([] { return ::eventfd(0, EFD_CLOEXEC); })) {
  if (!wakeup_) fail_with_errno("create an event for the group's monitor thread");
  std::promise<void> started;
  const std::future<void> start = started.get_future();
  try {
    const SignalsBlocked blocked;
    thread_ = std::thread(&Monitor::run, this, std::move(started));
  } catch (const std::system_error& error) {
    fail_with_errno("start the group's monitor thread", error.code().value());
  }
  thread_id_ = thread_.get_id();
  start.wait();
}

void Monitor::watch(std::function<void()> tick) {
  auto next = std::make_shared<const std::function<void()>>(std::move(tick));
  const std::scoped_lock lock(tick_mutex_);
  tick_.swap(next);
}

void Monitor::stop() noexcept {
  is_stopping_ = true;
  ::eventfd_write(wakeup_.get(), 1);
  if (std::this_thread::get_id() == thread_id_) return;
  const std::scoped_lock lock(join_mutex_);
  if (thread_.joinable()) thread_.join();
}

void Monitor::run(std::promise<void> started) {
  ::pthread_setname_np(::pthread_self(), "symmem-monitor");
  const bool holds_liveness = control_.lock_liveness(rank_);
  started.set_value();
  while (!is_stopping_) {
    try {
      await_hangups();
      for (int peer = 0; peer < control_.size(); ++peer) {
        if (!is_watched(peer) || !control_.has_lost_liveness(peer)) continue;
        control_.mark_ended(peer, sockets_[peer], kTimeToEnd);
      }
      call_watcher();
    } catch (const Error& error) {
      control_.mark_failed(rank_, error);
    } catch (const std::exception& error) {
      control_.mark_failed(rank_, Error(ErrorCode::system, error.what(), rank_));
    }
  }
  if (holds_liveness) control_.unlock_liveness(rank_);
}

bool Monitor::is_watched(int peer) const noexcept {
  return peer != rank_ && !control_.has_left(peer) && !control_.has_died(peer);
}

void Monitor::await_hangups() const {
  std::vector<pollfd> events{{wakeup_.get(), POLLIN, 0}};
  std::vector<int> peers{rank_};
  for (int peer = 0; peer < control_.size(); ++peer) {
    if (sockets_[peer] < 0 || !is_watched(peer)) continue;
    events.push_back({sockets_[peer], POLLRDHUP, 0});  // Not POLLIN: frames are for the steps.
    peers.push_back(peer);
  }
  if (::poll(events.data(), events.size(), kTickInterval.count()) < 0) {
    std::this_thread::sleep_for(kTickInterval);  // The liveness locks still work.
    return;
  }
  for (std::size_t i = 1; i < events.size(); ++i) {
    if (events[i].revents != 0) control_.mark_ended(peers[i], events[i].fd);
  }
}

void Monitor::call_watcher() {
  std::unique_lock lock(tick_mutex_);
  const auto tick = tick_;
  lock.unlock();
  if (tick && *tick && !is_stopping_) (*tick)();
}

}  // namespace symmem::detail
