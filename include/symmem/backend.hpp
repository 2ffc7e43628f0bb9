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
};

/// Every backend, available or not. Creates no CUDA context.
SYMMEM_API std::vector<BackendInfo> backends();

/// The number of CUDA devices that symmem can use; 0 without a driver.
SYMMEM_API int device_count() noexcept;

/// The library's version, as "major.minor.patch".
SYMMEM_API std::string_view version() noexcept;

}  // namespace symmem
