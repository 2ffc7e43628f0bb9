#include <chrono>
#include <iomanip>
#include <iostream>
#include <map>
#include <string>
#include <string_view>

#include <symmem/backend.hpp>
#include <symmem/pool.hpp>

#include "cli/commands.hpp"
#include "cli/json_output.hpp"
#include "cli/reports.hpp"
#include "cli/settings.hpp"
#include "cli/status.hpp"
#include "group/hosts/forming.hpp"
#include "support/errors.hpp"
#include "support/pages.hpp"
#include "support/resources.hpp"
#include "support/rounding.hpp"
#include "support/text.hpp"

namespace symmem::cli {
namespace {

HostResources survey_resources() {
  HostResources found = {detail::usable_cores(), detail::available_memory(),
                         detail::allowed_nodes()};
  try {
    const Buffer<std::byte> trial = Pool().allocate<std::byte>(4 * detail::kMiB);
    found.memory_node = detail::node_of(trial.data());
    found.has_huge_pages = detail::bytes_in_huge_pages(trial.data()) != 0;
  } catch (const Error& error) {
    // The rest may be what explains it.
    std::cerr << "symmem: " << error.what() << '\n';
  }
  return found;
}

void print_resources(const HostResources& found) {
  std::cout << "usable cores:    " << found.cores
            << "\nfree memory:     " << detail::format_size(found.available_bytes)
            << "\nNUMA node:       "
            << (found.memory_node ? std::to_string(*found.memory_node) : "unknown");
  if (found.cpu_nodes.size() > 1) {
    std::cout << ", but the process may run on " << found.cpu_nodes.size()
              << " nodes; bind each rank to one, as with numactl --cpunodebind";
  }
  std::cout << "\nhuge pages:      "
            << (found.has_huge_pages ? "yes"
                                     : "no; see /sys/kernel/mm/transparent_hugepage/shmem_enabled")
            << '\n';
}

Inventory take_inventory() {
  const Settings settings = read_settings();
  Inventory inventory = {backends(), choose_backend(settings.backend), settings.simd,
                         survey_resources()};
  inventory.links = detail::GpuLinks(device_count());
  for (int index = 0; index < device_count(); ++index) {
    inventory.gpus.push_back(detail::describe_gpu(index));
    for (int peer = 0; peer < device_count(); ++peer) {
      inventory.links.at(index, peer) = detail::describe_link(index, peer);
    }
  }
  return inventory;
}

/// "NVLink to 1; PCIe to 2, 3".
void print_links(const detail::GpuLinks& links, int gpu) {
  std::map<std::string_view, std::string> peers_by_kind;
  for (int peer = 0; peer < links.size(); ++peer) {
    if (peer == gpu) continue;
    std::string& peers = peers_by_kind[name_of(links.at(gpu, peer))];
    peers += detail::concat(peers.empty() ? "" : ", ", peer);
  }
  std::string line;
  for (const auto& [kind, peers] : peers_by_kind) {
    line += detail::concat(line.empty() ? "" : "; ", kind, " to ", peers);
  }
  if (!line.empty()) std::cout << std::setw(17) << "" << line << '\n';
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
  print_resources(inventory.resources);
  if (inventory.gpus.empty()) std::cout << "GPUs:            none\n";
  for (const detail::GpuInfo& gpu : inventory.gpus) {
    std::cout << std::setw(17) << detail::concat("GPU ", gpu.index, ':') << gpu.name
              << ", compute capability " << gpu.compute_capability << ", " << gpu.multiprocessors
              << " SMs\n";
    print_links(inventory.links, gpu.index);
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
