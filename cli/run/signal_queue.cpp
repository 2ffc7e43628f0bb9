#include "cli/run/signal_queue.hpp"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>

#include "support/errors.hpp"

namespace symmem::cli {
namespace {

// A pipe rather than sigwait, which would miss what is delivered to the CUDA driver's threads.
std::atomic<int> queue_writer = -1;

void enqueue(int number, siginfo_t* info, void* /*context*/) {
  const int saved_errno = errno;
  const bool has_key = number == SIGINT || number == SIGQUIT;
  const Signal signal = {number, info->si_pid, has_key && info->si_code == SI_KERNEL};
  [[maybe_unused]] const auto written = ::write(queue_writer, &signal, sizeof(signal));
  errno = saved_errno;
}

bool is_ignored(int number) {
  struct sigaction current = {};
  ::sigaction(number, nullptr, &current);
  return current.sa_handler == SIG_IGN;
}

}  // namespace

SignalQueue::SignalQueue() {
  std::array<int, 2> ends = {};
  if (::pipe2(ends.data(), O_CLOEXEC | O_NONBLOCK) != 0) detail::fail_with_errno("make a pipe");
  reader_ = detail::UniqueFd(ends[0]);
  writer_ = detail::UniqueFd(ends[1]);
  queue_writer = writer_.get();

  struct sigaction action = {};
  action.sa_sigaction = enqueue;
  action.sa_flags = SA_SIGINFO | SA_RESTART | SA_NOCLDSTOP;
  // Nested handlers would queue a rank's death ahead of the Ctrl-C that caused it.
  ::sigfillset(&action.sa_mask);
  for (const int number : {SIGCHLD, SIGINT, SIGTERM, SIGQUIT}) {
    ::sigaction(number, &action, nullptr);
  }
  const bool under_nohup = is_ignored(SIGHUP);
  if (!under_nohup) ::sigaction(SIGHUP, &action, nullptr);
}

SignalQueue::~SignalQueue() {
  queue_writer = -1;
}

std::optional<Signal> SignalQueue::take(std::chrono::milliseconds patience) const {
  pollfd readable = {reader_.get(), POLLIN, 0};
  ::poll(&readable, 1, static_cast<int>(patience.count()));
  Signal signal;
  if (::read(reader_.get(), &signal, sizeof(signal)) != sizeof(signal)) return std::nullopt;
  return signal;
}

}  // namespace symmem::cli
