#include "driver/driver.hpp"

#include <dlfcn.h>

#include <string>

#include "support/errors.hpp"

namespace symmem::detail::cu {
namespace {

struct Loaded {
  Driver functions;
  DriverStatus status;
};

std::string error_name(const Driver& functions, Result result) {
  const char* name = nullptr;
  functions.cuGetErrorName(result, &name);
  return name != nullptr ? name : concat("error ", result);
}

/// Returns the first symbol that the library lacks, or null.
const char* resolve(void* library, Driver& functions) {
  const char* missing = nullptr;
  const auto find = [&]<class Function>(Function& function, const char* symbol) {
    function = reinterpret_cast<Function>(::dlsym(library, symbol));
    if (function == nullptr && missing == nullptr) missing = symbol;
  };
#define SYMMEM_RESOLVE(name, suffix, ...) find(functions.name, #name suffix);
  SYMMEM_CUDA_FUNCTIONS(SYMMEM_RESOLVE)
  const char* missing_and_needed = missing;
  SYMMEM_CUDA_MULTICAST_FUNCTIONS(SYMMEM_RESOLVE)
#undef SYMMEM_RESOLVE
  return missing_and_needed;
}

/// Returns the problem, if there is one.
std::string load(Driver& functions, DriverStatus& status) {
  // Never closed: the driver's threads outlive us.
  void* library = ::dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps this text per thread.
    return concat("no CUDA driver (", ::dlerror(), "); install NVIDIA's driver");
  }
  const char* missing = resolve(library, functions);
  int version = 0;
  if (functions.cuDriverGetVersion != nullptr &&
      functions.cuDriverGetVersion(&version) == kSuccess) {
    status.version = concat(version / 1000, '.', version % 1000 / 10);
  }
  constexpr int kOldestVersion = 12000;
  if (version != 0 && version < kOldestVersion) {
    return concat("the CUDA driver is ", status.version, ", too old; install 12.0 or newer");
  }
  if (missing != nullptr) {
    return concat("libcuda.so.1 lacks ", missing, "; install NVIDIA's driver again");
  }
  Result result = functions.cuInit(0);
  if (result == kSuccess) result = functions.cuDeviceGetCount(&status.devices);
  if (result == kNoDevice || (result == kSuccess && status.devices == 0)) {
    return "the CUDA driver sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES";
  }
  if (result == kSuccess) return "";
  return concat("the CUDA driver does not start (", error_name(functions, result),
                "); check nvidia-smi, and do not fork after CUDA has started");
}

const Loaded& loaded() noexcept {
  // Never destroyed: buffers in static objects are freed after this would be.
  static const Loaded& instance = *[] {
    auto* fresh = new Loaded;  // NOLINT(bugprone-unhandled-exception-at-new)
    fresh->status.problem = load(fresh->functions, fresh->status);
    return fresh;
  }();
  return instance;
}

}  // namespace

const DriverStatus& driver_status() noexcept {
  return loaded().status;
}

const Driver& driver() {
  const Loaded& instance = loaded();
  if (!instance.status.problem.empty()) fail(ErrorCode::unavailable, instance.status.problem);
  return instance.functions;
}

const Driver& loaded_driver() noexcept {
  return loaded().functions;
}

void fail_with_result(Result result, std::string_view function) {
  fail(result == kOutOfMemory ? ErrorCode::out_of_memory : ErrorCode::system, function,
       " failed with ", error_name(loaded_driver(), result));
}

}  // namespace symmem::detail::cu
