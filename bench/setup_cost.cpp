// What it costs in time, memory, descriptors and mappings to form a group on the host and to make
// many buffers symmetric.

#include <chrono>
#include <cstddef>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <symmem/symmem.hpp>

#include "bench/program.hpp"
#include "cli/host_group.hpp"
#include "cli/ranks.hpp"
#include "support/text.hpp"

namespace symmem::bench {
namespace {

/// This process's share of the memory that it has touched, so that ranks' shares add up.
double proportional_kib() {
  std::ifstream rollup("/proc/self/smaps_rollup");
  for (std::string word; rollup >> word && word != "Pss:";) continue;
  double size = 0;
  if (!(rollup >> size)) detail::fail(ErrorCode::unavailable, "/proc has no smaps_rollup");
  return size;
}

struct Holdings {
  Holdings() {
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);) ++mappings;
  }

  double kib = proportional_kib();
  std::ptrdiff_t descriptors =
      std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
  std::ptrdiff_t mappings = 0;
};

int measure_on_rank(const cli::Rank& rank, int buffers, std::size_t bytes) {
  const cli::HostGroup host_group(rank);
  const auto report = [&](const std::string& name, const std::function<void()>& work) {
    const Holdings before;
    host_group.barrier();
    const auto start = std::chrono::steady_clock::now();
    work();
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    const double seconds = host_group.slowest(time.count());
    const Holdings after;
    const double kib = host_group.slowest(after.kib - before.kib);
    if (rank.number() != 0) return;
    std::printf("%-24s%12.1f%12.2f%14td%12td\n", name.c_str(), seconds * 1e3, kib / 1024,
                after.descriptors - before.descriptors, after.mappings - before.mappings);
  };
  if (rank.number() == 0) {
    std::printf("%-24s%12s%12s%14s%12s\n", "On each rank", "ms", "MiB", "descriptors", "mappings");
  }

  std::optional<Group> group;
  report("forming the group", [&] { group = rank.join(rank.options()); });
  std::vector<Window<std::byte>> windows;
  report(detail::concat(buffers, " x ", detail::format_size(bytes)), [&] {
    for (int count = 0; count < buffers; ++count) {
      windows.push_back(group->rendezvous(group->allocate<std::byte>(bytes)));
    }
  });
  std::fflush(stdout);
  host_group.barrier();
  return cli::kSuccess;
}

int measure(const Flags& flags) {
  const auto number = [&](const char* name, const char* fallback, int most) {
    return static_cast<int>(detail::parse_integer(flags.get(name, fallback), name, 1, most));
  };
  const int buffers = number("--buffers", "100", 1'000'000);
  const std::size_t bytes = detail::parse_size(flags.get("--size", "64K"), "--size");
  const cli::Placement placement = cli::place_ranks({.count = number("-n", "6", kMaxRanks),
                                                     .backend = Backend::host,
                                                     .arguments = flags.arguments},
                                                    cli::RankKind::processes);
  return cli::run_on_ranks(
      placement, [&](const cli::Rank& rank) { return measure_on_rank(rank, buffers, bytes); });
}

}  // namespace
}  // namespace symmem::bench

int main(int argc, char** argv) {
  return symmem::bench::run_program({argv + 1, argv + argc}, {"-n", "--buffers", "--size"},
                                    "bench_setup_cost [-n RANKS] [--buffers COUNT] [--size BYTES]",
                                    symmem::bench::measure);
}
