#include <chrono>
#include <iomanip>
#include <iostream>

#include <symmem/backend.hpp>

#include "cli/commands.hpp"
#include "cli/json_output.hpp"
#include "cli/reports.hpp"
#include "cli/settings.hpp"
#include "cli/status.hpp"
#include "group/hosts/forming.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"

namespace symmem::cli {
namespace {

Inventory take_inventory() {
  const Settings settings = read_settings();
  Inventory inventory = {backends(), choose_backend(settings.backend), settings.simd};
  for (int index = 0; index < device_count(); ++index) {
    inventory.gpus.push_back(detail::describe_gpu(index));
  }
  return inventory;
}

void print_table(const Inventory& inventory) {
  std::cout << "symmem " << version() << "\n\n" << std::left;
  const auto row = [](auto name, auto available, const auto& found, const std::string& reason) {
    std::cout << std::setw(10) << name << std::setw(11) << available
              << std::setw(reason.empty() ? 0 : 10) << found << reason << '\n';
  };
  row("backend", "available", "version", "reason");
  for (const BackendInfo& info : inventory.backends) {
    row(to_string(info.backend), info.available ? "yes" : "no",
        info.version.empty() ? "-" : info.version, info.reason);
  }

  for (const BackendInfo& info : inventory.backends) {
    if (!info.limits.empty())
      std::cout << '\n' << to_string(info.backend) << ": " << info.limits << '\n';
  }
  std::cout << "\ndefault backend: " << to_string(inventory.default_backend)
            << "\nCPU SIMD level:  " << inventory.simd << '\n';
  if (inventory.gpus.empty()) std::cout << "GPUs:            none\n";
  for (const detail::GpuInfo& gpu : inventory.gpus) {
    std::cout << std::setw(17) << detail::concat("GPU ", gpu.index, ':') << gpu.name
              << ", compute capability " << gpu.compute_capability << ", " << gpu.multiprocessors
              << " SMs\n";
  }
  for (int number = 0; const HostInfo& host : inventory.hosts) {
    std::cout << std::setw(17) << detail::concat("host ", number++, ':') << host.name << ", "
              << detail::format_ranks(host.ranks) << '\n';
  }
}

}  // namespace

int execute(const InfoRequest& request) {
  Inventory inventory = take_inventory();
  if (const auto launch = detail::detect_launcher(); launch && detail::may_span_hosts(*launch)) {
    const detail::Topology topology =
        detail::survey_launch(*launch, read_settings().timeout.value_or(std::chrono::seconds(30)));
    if (launch->rank != 0) return kSuccess;
    for (int host = 0; host < topology.host_count(); ++host) {
      inventory.hosts.push_back({topology.name_of(host), topology.ranks_of(host)});
    }
  }
  if (request.format == Format::json) {
    print_json(inventory);
  } else {
    print_table(inventory);
  }
  return kSuccess;
}

}  // namespace symmem::cli
