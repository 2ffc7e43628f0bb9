#include "backend/choice.hpp"

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <vector>

#include "backend/cuda/cuda_backend.hpp"
#include "backend/host/host_backend.hpp"
#include "backend/nccl/nccl_backend.hpp"
#include "backend/nvshmem/nvshmem_backend.hpp"
#include "backend/together.hpp"
#include "bootstrap/agreement.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"

namespace symmem {
namespace detail {
namespace {

/// In order of preference within each kind of device.
constexpr std::array kEntries{&kHostBackend, &kCudaBackend, &kNcclBackend, &kNvshmemBackend};

const BackendEntry* find_entry(Backend backend) {
  const auto* found = std::ranges::find(kEntries, backend, &BackendEntry::backend);
  return found != kEntries.end() ? *found : nullptr;
}

BackendChoice require(Backend backend, Device device, const std::string& source) {
  const BackendEntry* entry = find_entry(backend);
  if (entry == nullptr) reject(source, " is not a backend; use host, cuda, nccl, nvshmem or auto");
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
std::optional<BackendChoice> find_named(Backend wanted, Device device) {
  if (wanted != Backend::automatic) return require(wanted, device, "the options");
  const char* name = environment("SYMMEM_BACKEND") ? "SYMMEM_BACKEND" : "TORCH_SYMMMEM";
  const std::optional<std::string> text = environment(name);
  if (!text) return std::nullopt;
  const Backend backend = parse_backend(*text, name);
  if (backend == Backend::automatic || (backend != Backend::host) != device.is_cuda()) {
    return std::nullopt;
  }
  return require(backend, device, concat(name, '=', *text));
}

std::vector<BackendChoice> all_for(Device device) {
  std::vector<BackendChoice> choices;
  for (const BackendEntry* entry : kEntries) {
    if (entry->on_gpu != device.is_cuda()) continue;
    choices.push_back({entry, entry->on_gpu ? "the first for a GPU that works on every rank"
                                            : "the one for host memory"});
  }
  return choices;
}

constexpr std::string_view kNoneWorks = "no backend can use a GPU here";

}  // namespace

BackendChoice choose_backend(Backend wanted, Device device) {
  if (auto named = find_named(wanted, device)) return *named;
  std::string reasons;
  for (const BackendChoice& choice : all_for(device)) {
    const BackendInfo info = choice.entry->probe();
    if (info.available) return choice;
    reasons += concat("; ", to_string(info.backend), ": ", info.reason);
  }
  fail(ErrorCode::unavailable, kNoneWorks, reasons);
}

std::vector<BackendChoice> agree_on_candidates(Step& step, Backend wanted, Device device) {
  const std::optional<BackendChoice> named = find_named(wanted, device);
  std::vector<BackendChoice> candidates = named ? std::vector{*named} : all_for(device);
  if (std::ranges::count(gather_values(step, named.has_value()), true) > 0) {
    candidates.resize(1);
    require_agreement(step, "the backend", std::string(to_string(candidates[0].entry->backend)),
                      "use the same options and variables on every rank");
  }
  return candidates;
}

void set_up_first_that_works(Team& team, std::string_view name, const StepOptions& options,
                             const std::vector<BackendChoice>& candidates,
                             const std::function<void(Step&, const BackendChoice&)>& set_up) {
  std::optional<Error> first;
  std::string failures;
  for (const BackendChoice& candidate : candidates) {
    try {
      team.run_step(name, options, [&](Step& step) {
        together(step, [&] {
          const BackendInfo info = candidate.entry->probe();
          if (!info.available) fail(ErrorCode::unavailable, info.reason);
        });
        set_up(step, {candidate.entry, candidate.reason + failures});
      });
      return;
    } catch (const Error& error) {
      const bool is_backends_fault =
          error.code() == ErrorCode::unavailable || error.code() == ErrorCode::system;
      if (!is_backends_fault || candidates.size() == 1) throw;
      if (!first) first = error;
      failures += concat("; ", to_string(candidate.entry->backend), ": ", error.what());
    }
  }
  throw Error(first->code(), concat(kNoneWorks, failures), first->rank());
}

}  // namespace detail

BackendInfo backend_info(Backend backend) {
  if (const detail::BackendEntry* entry = detail::find_entry(backend)) return entry->probe();
  if (backend != Backend::automatic) return {backend, false, "", "there is no such backend"};
  for (const detail::BackendChoice& choice : detail::all_for(Device::cuda())) {
    if (BackendInfo info = choice.entry->probe(); info.available) return info;
  }
  return detail::kHostBackend.probe();
}

std::vector<BackendInfo> backends() {
  std::vector<BackendInfo> infos;
  infos.reserve(detail::kEntries.size());
  for (const detail::BackendEntry* entry : detail::kEntries) infos.push_back(entry->probe());
  return infos;
}

std::string_view version() noexcept {
  return SYMMEM_VERSION;
}

}  // namespace symmem
