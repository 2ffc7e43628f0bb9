#pragma once

#include <cstdint>

#include <symmem/device/machine.hpp>

namespace symmem::detail {

/// On a thread that has other work, what a wait does between two polls in place of resting.
class Yielder {
 public:
  virtual void yield(std::uint64_t waited_ns) = 0;

  static constinit inline thread_local Yielder* current = nullptr;

 protected:
  ~Yielder() = default;
};

inline void rest_or_yield(std::uint64_t waited_ns) {
  if (Yielder::current != nullptr) return Yielder::current->yield(waited_ns);
  device::ThisBlock{}.rest(waited_ns);
}

/// Tells apart threads, and the fibers of one.
inline const void* this_context() noexcept {
  if (Yielder::current != nullptr) return Yielder::current;
  return static_cast<const void*>(&Yielder::current);
}

}  // namespace symmem::detail
