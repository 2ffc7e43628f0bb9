#include "backend/choice.hpp"

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "backend/cuda/cuda_backend.hpp"
#include "backend/host/host_backend.hpp"
#include "driver/driver.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"

namespace symmem {
namespace detail {
namespace {

/// In order of preference within each kind of device.
constexpr std::array kEntries{&kHostBackend, &kCudaBackend};

const BackendEntry* find_entry(Backend backend) {
  for (const BackendEntry* entry : kEntries) {
    if (entry->backend == backend) return entry;
  }
  return nullptr;
}

BackendChoice require(Backend backend, Device device, const std::string& source) {
  const BackendEntry* entry = find_entry(backend);
  if (entry == nullptr) reject(source, " is not a backend; use host, cuda or auto");
  if (entry->on_gpu != device.is_cuda()) {
    reject("the ", to_string(backend), " backend works on ",
           entry->on_gpu ? "a GPU; pass Device::cuda(index)" : "host memory; pass no CUDA device");
  }
  if (const BackendInfo info = entry->probe(); !info.available) {
    fail(ErrorCode::unavailable, "the ", to_string(backend), " backend, named by ", source,
         ", is unavailable: ", info.reason);
  }
  return {entry, "named by " + source};
}

/// A variable chooses within the device's kind, so one that names the other kind is passed over.
std::optional<BackendChoice> choose_by_variable(const char* name, Device device) {
  const std::optional<std::string> text = environment(name);
  if (!text) return std::nullopt;
  const Backend backend = parse_backend(*text, name);
  if (backend == Backend::automatic || (backend != Backend::host) != device.is_cuda()) {
    return std::nullopt;
  }
  return require(backend, device, concat(name, '=', *text));
}

}  // namespace

BackendChoice choose_backend(Backend wanted, Device device) {
  if (wanted != Backend::automatic) return require(wanted, device, "the options");
  const char* variable = environment("SYMMEM_BACKEND") ? "SYMMEM_BACKEND" : "TORCH_SYMMMEM";
  if (auto choice = choose_by_variable(variable, device)) return *choice;
  std::string reasons;
  for (const BackendEntry* entry : kEntries) {
    if (entry->on_gpu != device.is_cuda()) continue;
    const BackendInfo info = entry->probe();
    if (info.available) {
      return {entry, device.is_cuda() ? "the first available for a GPU" : "the one for host memory"};
    }
    reasons += concat("; ", to_string(entry->backend), ": ", info.reason);
  }
  fail(ErrorCode::unavailable, "no backend can use a GPU here", reasons);
}

}  // namespace detail

std::vector<BackendInfo> backends() {
  std::vector<BackendInfo> infos;
  infos.reserve(detail::kEntries.size());
  for (const detail::BackendEntry* entry : detail::kEntries) infos.push_back(entry->probe());
  return infos;
}

int device_count() noexcept {
  return detail::cu::driver_status().devices;
}

std::string_view version() noexcept {
  return SYMMEM_VERSION;
}

}  // namespace symmem
