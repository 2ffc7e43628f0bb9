#include "bootstrap/interruption.hpp"

#include <chrono>
#include <utility>

#include <symmem/interruption.hpp>

#include "support/errors.hpp"

namespace symmem {
namespace {

struct Interruption {
  InterruptScope::Check check = nullptr;
  bool is_checking = false;
  bool has_fired = false;
  std::chrono::steady_clock::time_point next_check = {};
};

constinit thread_local Interruption interruption;

}  // namespace

InterruptScope::InterruptScope(Check should_stop) noexcept
    : outer_(std::exchange(interruption.check, should_stop)) {}

InterruptScope::~InterruptScope() {
  interruption.check = outer_;
  interruption.has_fired = false;
}

bool detail::can_be_interrupted() noexcept {
  return interruption.check != nullptr && !interruption.is_checking;
}

bool detail::is_interrupted() noexcept {
  if (!can_be_interrupted()) return false;
  if (interruption.has_fired) return true;
  // A check may be slow: Python's must take the interpreter's lock.
  constexpr std::chrono::milliseconds kCheckEvery{25};
  const auto now = std::chrono::steady_clock::now();
  if (now < interruption.next_check) return false;
  interruption.next_check = now + kCheckEvery;
  interruption.is_checking = true;
  interruption.has_fired = interruption.check();
  interruption.is_checking = false;
  return interruption.has_fired;
}

void detail::throw_if_interrupted() {
  if (is_interrupted()) fail(ErrorCode::aborted, "the wait was interrupted");
}

bool detail::is_inside_wait() noexcept {
  return interruption.is_checking;
}

}  // namespace symmem
