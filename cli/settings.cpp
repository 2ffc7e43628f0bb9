#include "cli/settings.hpp"

#include <symmem/backend.hpp>

#include "exec/cpu/simd/kernels.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"

namespace symmem::cli {

Settings read_settings() {
  Settings settings = {.simd = detail::simd::select_level().name};
  for (const char* variable : {"SYMMEM_BACKEND", "TORCH_SYMMMEM"}) {
    if (const auto name = detail::environment(variable)) {
      settings.backend = detail::parse_backend(*name, variable);
      break;
    }
  }
  if (const auto time = detail::environment("SYMMEM_TIMEOUT")) {
    settings.timeout = detail::parse_duration(*time, "SYMMEM_TIMEOUT");
  }
  return settings;
}

Backend choose_backend(Backend named) {
  return named != Backend::automatic ? named : backend_info(Backend::automatic).backend;
}

void require_available(Backend backend) {
  const BackendInfo info = backend_info(backend);
  if (info.available) return;
  detail::fail(ErrorCode::unavailable, "the ", to_string(backend),
               " backend is unavailable: ", info.reason);
}

}  // namespace symmem::cli
