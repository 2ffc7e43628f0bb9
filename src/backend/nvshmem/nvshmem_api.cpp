#include "backend/nvshmem/nvshmem_api.hpp"

#include "runtime/vendor_library.hpp"
#include "support/errors.hpp"

namespace symmem::detail::nvshmem {
namespace {

struct Loaded {
  Loaded() {
    void (*get_version)(int*, int*, int*) = nullptr;
    library.resolve(get_version, "nvshmemx_vendor_get_version_info");
    if (get_version != nullptr) {
      int major = 0;
      int minor = 0;
      int patch = 0;
      get_version(&major, &minor, &patch);
      functions.version = 10000 * major + 100 * minor + patch;
      info.version = concat(major, '.', minor, '.', patch);
    }
    if (functions.version >= kOldest) {
#define SYMMEM_RESOLVE(Returned, name, ...) library.resolve(functions.name, #name);
      SYMMEM_NVSHMEM_FUNCTIONS(SYMMEM_RESOLVE)
#undef SYMMEM_RESOLVE
    }

    info.reason = library.problem();
    if (info.reason.empty() && functions.version < kOldest) {
      info.reason = concat(library.path(), " is NVSHMEM ", info.version, ", too old");
    }
    info.available = info.reason.empty();
    if (info.available) {
      info.limits = "ranks must be processes, and the first group must hold all of them";
    } else {
      info.reason +=
          "; install NVSHMEM 3.3.9 or newer, as with `pip install nvidia-nvshmem-cu13` (or -cu12)";
    }
  }

  VendorLibrary library{{"libnvshmem_host.so.3", "nvshmem", "NVSHMEM_HOME"}};
  Api functions;
  BackendInfo info{Backend::nvshmem};
};

}  // namespace

BackendInfo inspect_library() {
  return Loaded().info;
}

const Api& api() {
  return load_for_good<Loaded>().functions;
}

void check(int status, const char* function) {
  if (status == 0) return;
  fail(ErrorCode::system, function, " failed with status ", status,
       "; NVSHMEM_DEBUG=INFO says why");
}

}  // namespace symmem::detail::nvshmem
