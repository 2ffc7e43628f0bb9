#include "settings.hpp"

#include <string>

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
  if (named != Backend::automatic) return named;
  for (const BackendInfo& info : backends()) {
    if (info.available && info.backend != Backend::host) return info.backend;
  }
  return Backend::host;
}

void require_available(Backend backend) {
  // Probing the others would start the CUDA driver in every rank of a CPU job.
  if (backend == Backend::host) return;
  std::string reason = "it is not part of this build";
  for (const BackendInfo& info : backends()) {
    if (info.backend != backend) continue;
    if (info.available) return;
    reason = info.reason;
  }
  detail::fail(ErrorCode::unavailable, "the ", to_string(backend),
               " backend is unavailable: ", reason);
}

}  // namespace symmem::cli
