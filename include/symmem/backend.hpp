#pragma once

#include <string>
#include <string_view>
#include <vector>

#include <symmem/export.hpp>
#include <symmem/types.hpp>

namespace symmem {

struct BackendInfo {
  Backend backend = Backend::host;
  bool available = false;
  /// The version of the driver or library found; empty if there is none.
  std::string version = {};
  /// Why the backend is unavailable and how to get it; empty if it is available.
  std::string reason = {};
  /// What the backend cannot do with the version found.
  std::string limits = {};
};

/// Creates no CUDA context, and leaves no library loaded but the CUDA driver. `automatic` gives the
/// best that is available, a GPU's before the host's.
SYMMEM_API BackendInfo backend_info(Backend backend);

inline bool is_cuda_available() {
  return backend_info(Backend::cuda).available;
}
inline bool is_nccl_available() {
  return backend_info(Backend::nccl).available;
}
inline bool is_nvshmem_available() {
  return backend_info(Backend::nvshmem).available;
}

/// Every backend, available or not. Creates no CUDA context.
SYMMEM_API std::vector<BackendInfo> backends();

/// The number of CUDA devices that symmem can use; 0 without a driver.
SYMMEM_API int device_count() noexcept;

/// Whether the device could be part of a multicast address. A window may still have none.
SYMMEM_API bool has_multicast_support(Device device);

/// The library's version, as "major.minor.patch".
SYMMEM_API std::string_view version() noexcept;

}  // namespace symmem
