#include "cli/report/measuring.hpp"

#include <algorithm>
#include <iostream>
#include <nlohmann/json.hpp>
#include <optional>
#include <vector>

#include "backend/fabric_trial.hpp"
#include "backend/links.hpp"
#include "cli/bench/benchmark.hpp"
#include "cli/bench/flags.hpp"
#include "cli/bench/nccl.hpp"
#include "cli/json_output.hpp"
#include "cli/ranks.hpp"
#include "cli/settings.hpp"
#include "cli/status.hpp"
#include "group/group_access.hpp"

namespace symmem::cli {
namespace {

/// One start of the ranks serves them all, since CUDA takes seconds to start on many GPUs.
std::vector<BenchRequest> main_operations(bool is_quick) {
  const bool is_on_host = choose_backend(read_settings().backend) == Backend::host;
  std::vector<BenchRequest> requests;
  for (const char* name :
       {"all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "reduce",
        "send_receive", "all_reduce_rms_norm", "moe_dispatch", "moe_combine"}) {
    BenchFlags flags;
    flags.operation = name;
    flags.sizes = is_quick ? "16K" : is_on_host ? "1K,16K,256K,4M" : "1K,16K,256K,4M,64M";
    BenchRequest& request = requests.emplace_back(interpret(flags));
    request.format = Format::json;
    // Over PCIe or through NCCL, hundreds of the largest would take minutes.
    request.few_calls_from = is_quick ? 0 : std::size_t{64} << 20;
    std::erase_if(request.sizes, [&](auto bytes) { return bytes > request.operation->last_size; });
    request.sizes.erase(std::unique(request.sizes.begin(), request.sizes.end()),
                        request.sizes.end());
    if (is_quick) break;
  }
  return requests;
}

void print_line(const nlohmann::json& line) {
  std::cout << line.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + '\n'
            << std::flush;
}

int test_links(const Rank& rank) {
  const Device device = rank.options().device;
  const Group on_host =
      rank.join({.backend = Backend::host, .timeout = rank.options().timeout, .name = "links"});
  const detail::GpuLinks links = detail::GroupAccess::try_links(on_host, device);
  if (rank.number() == 0) {
    nlohmann::json cells;
    for (const detail::GpuLink& link : links.all()) {
      cells.push_back(link.loses_writes ? "LOSES WRITES" : name_of(link));
    }
    print_line({{"links", cells},
                {"ranks", links.size()},
                {"fault", links.first_fault()},
                {"has_fabric_handles", !detail::offer_on_fabric(device).handle.empty()}});
  }
  if (!links.first_fault().empty()) return kSuccess;
  const Group group = rank.join(rank.options());
  const Window<int> window = group.rendezvous(group.allocate<int>(1));
  if (rank.number() == 0) print_line({{"no_multicast", window.multicast_reason()}});
  return kSuccess;
}

int sweep_on_rank(const Rank& rank, const Placement& planned,
                  const std::vector<BenchRequest>& requests) {
  pin_for_timing(rank, planned);
  const HostGroup host_group(rank);
  const Group group = rank.join(rank.options());
  const Placement placement = planned.as_found_by(group);
  Benchmark benchmark(requests.front(), placement, group, host_group);
  const std::optional<double> peak = benchmark.measure_link(requests.front());
  if (rank.number() == 0) {
    print_line({{"placement", placement.describe()},
                {"caveat", placement.shares_a_gpu() ? placement.shared_gpu_caveat() : ""},
                {"peak_gbps", peak.value_or(0)}});
  }
  for (const BenchRequest& request : requests) {
    for (const std::size_t bytes : request.sizes) {
      const Measurement measurement = benchmark.measure(request, bytes);
      if (rank.number() == 0) print_json(placement, request, measurement);
    }
  }
  host_group.barrier();
  if (benchmark.wrong_here() == 0) return kSuccess;
  say("rank ", rank.number(), " got ", benchmark.wrong_here(), " wrong elements");
  return kFailure;
}

}  // namespace

int measure_part(const ReportRequest& request) {
  RanksRequest ranks = request.ranks;
  if (request.part == "links") {
    ranks.backend = Backend::cuda;
    return run_on_ranks(place_ranks(ranks, RankKind::processes), test_links);
  }
  std::vector<BenchRequest> requests = main_operations(request.is_quick);
  if (request.part == "nccl") {
    std::erase_if(requests, [](const BenchRequest& each) { return !nccl_has(*each.operation); });
    return bench_nccl(ranks, requests, NcclWindows::if_offered);
  }
  if (request.part != "sweep") detail::reject("--part is for the report's own use; leave it out");
  const Placement placement = place_ranks(ranks, RankKind::threads);
  return run_on_ranks(placement,
                      [&](const Rank& rank) { return sweep_on_rank(rank, placement, requests); });
}

}  // namespace symmem::cli
