#include "cli/json_output.hpp"

#include <algorithm>
#include <iostream>
#include <nlohmann/json.hpp>

#include "cli/bench/operations.hpp"

namespace symmem::cli {
namespace {

using Json = nlohmann::ordered_json;

void print(const Json& object) {
  // A reason may quote a path, which need not be UTF-8.
  std::cout << object.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n' << std::flush;
}

}  // namespace

void print_json(const Inventory& inventory) {
  Json backends = Json::array();
  for (const BackendInfo& info : inventory.backends) {
    backends.push_back({{"name", to_string(info.backend)},
                        {"available", info.available},
                        {"version", info.version},
                        {"reason", info.reason},
                        {"limits", info.limits}});
  }
  Json gpus = Json::array();
  for (const detail::GpuInfo& gpu : inventory.gpus) {
    Json links = Json::array();
    for (int peer = 0; peer < inventory.links.size(); ++peer) {
      links.push_back(name_of(inventory.links.at(gpu.index, peer)));
    }
    gpus.push_back({{"index", gpu.index},
                    {"name", gpu.name},
                    {"compute_capability", gpu.compute_capability},
                    {"multiprocessors", gpu.multiprocessors},
                    {"links", links}});
  }
  Json hosts = Json::array();
  for (const HostInfo& host : inventory.hosts) {
    hosts.push_back({{"name", host.name}, {"ranks", host.ranks}});
  }
  const HostResources& resources = inventory.resources;
  print({{"version", version()},
         {"backends", backends},
         {"default_backend", to_string(inventory.default_backend)},
         {"simd", inventory.simd},
         {"usable_cores", resources.cores},
         {"available_memory_bytes", resources.available_bytes},
         {"cpu_nodes", resources.cpu_nodes},
         {"memory_node", resources.memory_node ? Json(*resources.memory_node) : Json()},
         {"huge_pages", resources.has_huge_pages},
         {"gpus", gpus},
         {"hosts", hosts}});
}

void print_json(const Placement& placement, const CheckReport& report) {
  Json sections = Json::array();
  for (const SectionVerdict& section : report.sections) {
    sections.push_back(
        {{"name", section.name}, {"cases", section.cases}, {"wrong", section.wrong}});
  }
  print({{"backend", to_string(placement.backend)},
         {"ranks", placement.ranks},
         {"ranks_as", name_of(placement.kind)},
         {"hosts", placement.hosts},
         {"engine", placement.engine},
         {"cpu_threads", std::ranges::min(placement.cpu_threads)},
         {"ok", report.wrong == 0},
         {"cases", report.cases},
         {"wrong", report.wrong},
         {"sections", sections}});
}

void print_json(const Placement& placement, const BenchRequest& request,
                const Measurement& measurement) {
  Json line = {{"op", request.operation->name},
               {"backend", to_string(placement.backend)},
               {"ranks", placement.ranks},
               {"dtype", to_string(request.type)},
               {"bytes", measurement.bytes},
               {"algorithm", measurement.algorithm},
               {"time_us", measurement.time_us()},
               {"algbw_gbps", measurement.algbw_gbps()},
               {"busbw_gbps", measurement.busbw_gbps()},
               {"wrong", measurement.wrong},
               {"reduce_op", to_string(request.reduce_op)},
               {"buffers", name_of(request.buffers)},
               {"in_place", request.in_place},
               {"ranks_as", name_of(placement.kind)},
               {"hosts", std::ranges::max(placement.hosts) + 1},
               {"engine", placement.engine},
               {"cpu_threads", std::ranges::min(placement.cpu_threads)},
               {"shared_gpu", placement.shares_a_gpu()},
               {"calls_per_batch", measurement.timing.calls_per_batch},
               {"batches", measurement.timing.batches}};
  if (measurement.copy_us) line["copy_us"] = *measurement.copy_us;
  if (measurement.late_us) line["late_us"] = *measurement.late_us;
  if (request.operation->takes_tokens()) {
    line["hidden"] = request.hidden;
    line["tokens"] = measurement.bytes / size_of(request.type) / request.hidden;
  }
  print(line);
}

}  // namespace symmem::cli
