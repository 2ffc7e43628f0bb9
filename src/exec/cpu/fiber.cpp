#include "exec/cpu/fiber.hpp"

#include <sys/mman.h>

#include <utility>

#include "support/errors.hpp"
#include "support/rounding.hpp"
#include "support/sanitizers.hpp"

#ifdef SYMMEM_ASAN
#include <sanitizer/common_interface_defs.h>
#endif
#ifdef SYMMEM_TSAN
#include <sanitizer/tsan_interface.h>
#endif

namespace symmem::detail {
namespace {

/// As much as a thread has. Pages that are never touched cost nothing.
constexpr std::size_t kStackBytes = 8 * kMiB;
constexpr std::size_t kGuardBytes = 64 * kKiB;

}  // namespace

Fiber::Fiber(std::function<void()> body)
    : body_(std::move(body)),
      memory_(::mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0)) {
  if (memory_ == MAP_FAILED) fail_with_errno("map a stack for a fiber");
  ::mprotect(memory_, kGuardBytes, PROT_NONE);
  ::getcontext(&inside_.registers);
  inside_.stack = inside_.registers.uc_stack.ss_sp = static_cast<std::byte*>(memory_) + kGuardBytes;
  inside_.stack_bytes = inside_.registers.uc_stack.ss_size = kStackBytes;
  ::makecontext(&inside_.registers, enter, 0);
#ifdef SYMMEM_TSAN
  inside_.shadow = __tsan_create_fiber(0);
  outside_.shadow = __tsan_get_current_fiber();
#endif
}

Fiber::~Fiber() {
#ifdef SYMMEM_TSAN
  __tsan_destroy_fiber(inside_.shadow);
#endif
  ::munmap(memory_, kGuardBytes + kStackBytes);
}

std::optional<std::uint64_t> Fiber::resume() {
  Yielder* outer = std::exchange(current, static_cast<Yielder*>(this));
  switch_between(outside_, inside_);
  current = outer;
  return waited_ns_;
}

void Fiber::enter() {
  Fiber& fiber = *static_cast<Fiber*>(current);
#ifdef SYMMEM_ASAN
  __sanitizer_finish_switch_fiber(nullptr, &fiber.outside_.stack, &fiber.outside_.stack_bytes);
#endif
  while (true) {
    fiber.body_();
    fiber.waited_ns_.reset();
    switch_between(fiber.inside_, fiber.outside_);
  }
}

void Fiber::yield(std::uint64_t waited_ns) {
  waited_ns_ = waited_ns;
  switch_between(inside_, outside_);
}

void Fiber::switch_between(Context& from, Context& to) {
#ifdef SYMMEM_ASAN
  __sanitizer_start_switch_fiber(&from.shadow, to.stack, to.stack_bytes);
#endif
#ifdef SYMMEM_TSAN
  __tsan_switch_to_fiber(to.shadow, 0);
#endif
  ::swapcontext(&from.registers, &to.registers);
#ifdef SYMMEM_ASAN
  __sanitizer_finish_switch_fiber(from.shadow, nullptr, nullptr);
#endif
}

}  // namespace symmem::detail
