#include "backend/nccl/nccl_api.hpp"

#include "runtime/vendor_library.hpp"
#include "support/errors.hpp"

namespace symmem::detail::nccl {
namespace {

struct Loaded {
  Loaded() {
    Result (*get_version)(int*) = nullptr;
    library.resolve(get_version, "ncclGetVersion");
    if (get_version != nullptr) get_version(&functions.version);
    if (functions.version != 0) info.version = format_version(functions.version);
#define SYMMEM_RESOLVE(since, Returned, name, ...) \
  if (functions.version >= (since)) library.resolve(functions.name, #name);
    SYMMEM_NCCL_FUNCTIONS(SYMMEM_RESOLVE)
#undef SYMMEM_RESOLVE

    info.reason = library.problem();
    if (info.reason.empty() && functions.version < kOldest) {
      info.reason = concat(library.path(), " is NCCL ", format_version(functions.version),
                           ", too old for symmetric memory");
    }
    info.available = info.reason.empty();
    if (!info.available) {
      info.reason +=
          "; install NCCL 2.28 or newer, as with `pip install nvidia-nccl-cu13` (or -cu12)";
    }
  }

  VendorLibrary library{{"libnccl.so.2", "nccl", "NCCL_HOME"}};
  Api functions;
  BackendInfo info{Backend::nccl};
};

std::string describe_limits(int version) {
  std::string limits;
  const auto note = [&](int since, const char* feature) {
    if (version >= since) return;
    limits += concat(limits.empty() ? "" : "; ", feature, " NCCL ", format_version(since));
  };
  note(kWithPeerPointers, "peers are mapped by the CUDA driver before");
  note(kWithPointerCalls, "multicast is set up by the CUDA driver before");
  note(kWithSharedGpus, "ranks cannot share a GPU before");
  note(kWithUnevenWindows, "the ranks' segments must have one size before");
  return limits;
}

}  // namespace

BackendInfo inspect_library() {
  Loaded loaded;
  if (loaded.info.available) loaded.info.limits = describe_limits(loaded.functions.version);
  return loaded.info;
}

const Api& api() {
  return load_for_good<Loaded>().functions;
}

std::string format_version(int version) {
  const int major = version < 10000 ? 1000 : 10000;  // The coding changed with 2.9.
  return concat(version / major, '.', version % major / 100, '.', version % 100);
}

void check(Result result, std::string_view function) {
  if (result == kSuccess) return;
  const std::string_view detail = api().ncclGetLastError(nullptr);
  fail(ErrorCode::system, function, " failed: ", api().ncclGetErrorString(result),
       detail.empty() ? "" : concat("; NCCL's last warning: ", detail));
}

}  // namespace symmem::detail::nccl
