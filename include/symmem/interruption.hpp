#pragma once

#include <symmem/export.hpp>

namespace symmem {

/// Lets Ctrl-C, or any other news, end the waits of the thread that makes it. While it lives, a
/// long wait calls `should_stop` every few hundredths of a second, and throws `aborted` once that
/// has returned true. That fails the group, unless the rank was still waiting for its peers to
/// arrive at a rendezvous or another set-up step.
class SYMMEM_API InterruptScope {
 public:
  using Check = bool (*)() noexcept;

  explicit InterruptScope(Check should_stop) noexcept;
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;
  ~InterruptScope();

 private:
  Check outer_;
};

}  // namespace symmem
