#include "runtime/cuda/driver.hpp"

#include <string>

#include "runtime/vendor_library.hpp"
#include "support/errors.hpp"
#include "support/unique_fd.hpp"

namespace symmem::detail::cu {
namespace {

std::string error_name(const Driver& functions, Result result) {
  const char* name = nullptr;
  functions.cuGetErrorName(result, &name);
  return name != nullptr ? name : concat("error ", result);
}

/// Returns the problem, if there is one.
std::string load(VendorLibrary& library, Driver& functions, DriverStatus& status) {
  if (!library.problem().empty()) {
    return concat("no CUDA driver (", library.problem(), "); install NVIDIA's driver");
  }
#define SYMMEM_RESOLVE(name, suffix, ...) library.resolve(functions.name, #name suffix);
  SYMMEM_CUDA_FUNCTIONS(SYMMEM_RESOLVE)
#undef SYMMEM_RESOLVE
#define SYMMEM_RESOLVE(name, suffix, ...) library.resolve_if_present(functions.name, #name suffix);
  SYMMEM_CUDA_MULTICAST_FUNCTIONS(SYMMEM_RESOLVE)
#undef SYMMEM_RESOLVE
  int version = 0;
  if (functions.cuDriverGetVersion != nullptr &&
      functions.cuDriverGetVersion(&version) == kSuccess) {
    status.version = concat(version / 1000, '.', version % 1000 / 10);
  }
  constexpr int kOldestVersion = 12000;
  if (version != 0 && version < kOldestVersion) {
    return concat("the CUDA driver is ", status.version, ", too old; install 12.0 or newer");
  }
  if (!library.problem().empty()) return library.problem() + "; install NVIDIA's driver again";
  const StandardDescriptorGuard guard;  // The driver keeps what it opens here.
  Result result = functions.cuInit(0);
  if (result == kSuccess) result = functions.cuDeviceGetCount(&status.devices);
  if (result == kNoDevice || (result == kSuccess && status.devices == 0)) {
    return "the CUDA driver sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES";
  }
  if (result == kSuccess) return "";
  return concat("the CUDA driver does not start (", error_name(functions, result),
                "); check nvidia-smi, and do not fork after CUDA has started");
}

struct Loaded {
  Loaded() { status.problem = load(library, functions, status); }

  VendorLibrary library{{"libcuda.so.1"}};
  Driver functions;
  DriverStatus status;
};

const Loaded& loaded() noexcept {
  // Never destroyed: the driver's threads outlive us, and so do buffers in static objects.
  static const Loaded& instance = *new Loaded;  // NOLINT(bugprone-unhandled-exception-at-new)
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
