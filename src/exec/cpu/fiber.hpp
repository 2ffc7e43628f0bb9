#pragma once

#include <ucontext.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>

#include "bootstrap/yielder.hpp"

namespace symmem::detail {

/// Runs blocking code on a stack of its own, so that its waits hand the thread back. It stays on
/// one thread, and the code may therefore hold locks and use thread-local state.
class Fiber final : private Yielder {
 public:
  /// `body` must not throw.
  explicit Fiber(std::function<void()> body);
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;
  /// The body must not be in the middle of a run.
  ~Fiber();

  /// Goes on with the body, or runs it anew if it had returned. Gives how long the wait at which it
  /// stopped has lasted; nothing if it returned.
  std::optional<std::uint64_t> resume();
  /// What this_context() gives inside.
  [[nodiscard]] const void* context() const noexcept { return static_cast<const Yielder*>(this); }

 private:
  /// One side of a switch. All but the registers are for the sanitizers.
  struct Context {
    ucontext_t registers = {};
    const void* stack = nullptr;
    std::size_t stack_bytes = 0;
    void* shadow = nullptr;
  };

  [[noreturn]] static void enter();
  void yield(std::uint64_t waited_ns) override;
  static void switch_between(Context& from, Context& to);

  std::function<void()> body_;
  void* memory_;
  Context inside_;
  Context outside_;
  std::optional<std::uint64_t> waited_ns_;
};

}  // namespace symmem::detail
