#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "fakes/bookkeeping.hpp"
#include "fakes/cuda/api.hpp"

// What every entry point of the fake driver is built from.
namespace symmem::fake {

inline constexpr Result kInvalidValue = 1;
inline constexpr Result kNotInitialized = 3;
inline constexpr Result kInvalidDevice = 101;
inline constexpr Result kInvalidContext = 201;
inline constexpr Result kOperatingSystem = 304;
inline constexpr Result kInvalidHandle = 400;
inline constexpr Result kIllegalState = 401;
inline constexpr Result kNotFound = 500;
inline constexpr Result kNotPermitted = 800;
inline constexpr Result kNotSupported = 801;
inline constexpr Result kCaptureUnsupported = 900;
inline constexpr Result kCaptureInvalidated = 901;
inline constexpr Result kCaptureIsolation = 905;
inline constexpr Result kCapturedEvent = 907;
inline constexpr Result kUnknown = 999;

struct Refusal {
  Result result;
};

/// Ends the call with `otherwise`.
inline void require(bool condition, Result otherwise = kInvalidValue) {
  if (!condition) throw Refusal{otherwise};
}

/// Guards all of the driver's state.
std::mutex& driver_mutex();

/// Runs an entry point's body under the mutex.
Result run_locked(const std::function<void()>& body);
/// The same, unless the driver is not initialised in this process or the test wants a failure.
Result call(const char* function, const std::function<void()>& body);
/// The same for an entry point that releases something, whose body runs even if it is to fail.
Result release_call(const char* function, const std::function<void()>& body);

/// The ordinal of the calling thread's context; refuses the call if there is none.
int current_device();
/// The GPU that an ordinal names, numbered alike in all processes; refuses a bad ordinal.
int physical_device(int ordinal);

enum class Wiring : std::uint8_t { nvlink, pcie, no_access, lost_writes };
/// What one physical device's accesses to another's memory meet. A multicast object is no device.
Wiring wiring(int from, int to);

/// Objects by the handle that the caller holds. Handles are never reused, so a stale one is caught.
template <class Handle, class Object>
class Handles {
 public:
  Handle add(std::shared_ptr<Object> object) {
    const auto handle = (Handle)(next_ += 0x100);  // Handles are integers or pointers.
    objects_.emplace(handle, std::move(object));
    return handle;
  }
  [[nodiscard]] const std::shared_ptr<Object>& at(Handle handle) const {
    const auto found = objects_.find(handle);
    require(found != objects_.end(), kInvalidHandle);
    return found->second;
  }
  std::shared_ptr<Object> take(Handle handle) {
    auto node = objects_.extract(handle);
    demand(!node.empty(), "a handle is released once");
    return std::move(node.mapped());
  }

 private:
  std::map<Handle, std::shared_ptr<Object>> objects_;
  std::uintptr_t next_ = 0;
};

}  // namespace symmem::fake
