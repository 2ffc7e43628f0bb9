#pragma once

#include <cstdint>

namespace symmem::detail {

/// While it lives, this thread rounds to nearest, keeps subnormals and traps nothing, whatever its
/// caller has set. Writing the control register is slow, so only callers that have changed it pay.
class DefaultFloatMode {
 public:
  DefaultFloatMode() noexcept : callers_(read()) {
    if (differs()) write(kDefault);
  }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;
  ~DefaultFloatMode() {
    if (differs()) write(callers_);
  }

 private:
#ifdef __x86_64__
  using Mode = std::uint32_t;
  static constexpr Mode kDefault = 0x1F80;
  /// The bits that record exceptions and control nothing.
  static constexpr Mode kFlags = 0x3F;

  static Mode read() noexcept {
    return __builtin_ia32_stmxcsr();
  }
  static void write(Mode mode) noexcept {
    asm volatile("ldmxcsr %0" : : "m"(mode) : "memory");
  }
#else
  using Mode = std::uint64_t;
  static constexpr Mode kDefault = 0;
  /// Exceptions are recorded in another register.
  static constexpr Mode kFlags = 0;

  static Mode read() noexcept {
    Mode mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(Mode mode) noexcept {
    asm volatile("msr fpcr, %0" : : "r"(mode) : "memory");
  }
#endif

  [[nodiscard]] bool differs() const noexcept {
    return (callers_ & ~kFlags) != kDefault;
  }

  Mode callers_;
};

}  // namespace symmem::detail
