#pragma once

#include <cstddef>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include <symmem/backend.hpp>
#include <symmem/types.hpp>

#include "backend/links.hpp"
#include "cli/bench/host_timing.hpp"
#include "runtime/runtime.hpp"

// What the commands find, before it becomes a table or JSON.
namespace symmem::cli {

struct HostInfo {
  std::string name = {};
  std::vector<int> ranks = {};
};

/// What this process may use, and what a trial allocation of host memory got.
struct HostResources {
  int cores = 0;
  std::size_t available_bytes = 0;
  /// The NUMA nodes of its CPUs.
  std::set<int> cpu_nodes = {};
  std::optional<int> memory_node = std::nullopt;
  bool has_huge_pages = false;
};

struct Inventory {
  std::vector<BackendInfo> backends = {};
  Backend default_backend = Backend::host;
  std::string_view simd = {};
  HostResources resources = {};
  std::vector<detail::GpuInfo> gpus = {};
  /// As the driver describes them, by device.
  detail::GpuLinks links = {};
  /// Of a job that may span several; else none.
  std::vector<HostInfo> hosts = {};
};

struct SectionVerdict {
  std::string name = {};
  std::size_t cases = 0;
  /// Wrong cases, summed over ranks.
  std::size_t wrong = 0;
};

struct CheckReport {
  std::vector<SectionVerdict> sections = {};
  std::size_t cases = 0;
  std::size_t wrong = 0;
};

/// One size of a benchmark.
struct Measurement {
  std::size_t bytes = 0;
  std::string_view algorithm = {};
  bench::Timing timing = {};
  double bus_factor = 0;
  /// A device copy of the same bytes, on all ranks at once.
  std::optional<double> copy_us = std::nullopt;
  /// How late rank 0 came, if it was to.
  std::optional<double> late_us = std::nullopt;
  /// Wrong elements, summed over ranks.
  std::size_t wrong = 0;

  [[nodiscard]] double time_us() const { return timing.seconds_per_call * 1e6; }
  [[nodiscard]] double algbw_gbps() const { return static_cast<double>(bytes) / time_us() / 1e3; }
  [[nodiscard]] double busbw_gbps() const { return algbw_gbps() * bus_factor; }
};

}  // namespace symmem::cli
