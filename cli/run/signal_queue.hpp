#pragma once

#include <sys/types.h>

#include <chrono>
#include <optional>

#include "support/unique_fd.hpp"

namespace symmem::cli {

struct Signal {
  int number = 0;
  /// For SIGCHLD, the child.
  pid_t sender = 0;
  /// Typed at the terminal, which then sent it to the whole foreground group.
  bool from_terminal = false;
};

/// Catches SIGCHLD and the signals that ask a program to end, and hands them over in order.
/// A process has at most one.
class SignalQueue {
 public:
  SignalQueue();
  SignalQueue(const SignalQueue&) = delete;
  SignalQueue& operator=(const SignalQueue&) = delete;
  ~SignalQueue();

  /// The next signal, if one comes in time.
  [[nodiscard]] std::optional<Signal> take(std::chrono::milliseconds patience) const;

 private:
  detail::UniqueFd reader_;
  detail::UniqueFd writer_;
};

}  // namespace symmem::cli
