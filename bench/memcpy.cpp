// The CPU's limit for a collective: in the timing loop of `symmem bench`, every rank copies its
// input to its own output, and no byte passes between cores.

#include <cstddef>
#include <cstdio>
#include <cstring>
#include <span>

#include <symmem/symmem.hpp>

#include "bench/program.hpp"
#include "cli/bench/flags.hpp"
#include "cli/bench/host_timing.hpp"
#include "cli/bench/pinning.hpp"
#include "cli/host_group.hpp"
#include "cli/ranks.hpp"
#include "support/text.hpp"

namespace symmem::bench {
namespace {

int measure_on_rank(const cli::Rank& rank, int ranks, std::span<const std::size_t> sizes) {
  pin_rank(rank.number(), ranks);
  const cli::HostGroup host_group(rank);
  const Pool pool({.backend = Backend::host});
  // Through a pointer, so that the compiler cannot drop copies that nothing reads.
  auto* volatile copy_bytes = &std::memcpy;
  for (const std::size_t bytes : sizes) {
    const Buffer input = pool.allocate<std::byte>(bytes);
    const Buffer output = pool.allocate<std::byte>(bytes);
    std::byte* const from = input.data();
    std::byte* const to = output.data();
    const Timing timing =
        time_on_host(host_group, {from, bytes}, [&] { copy_bytes(to, from, bytes); });
    const std::size_t wrong = host_group.total(std::memcmp(to, from, bytes) == 0 ? 0 : 1);
    if (rank.number() != 0) continue;
    std::printf("{\"ranks\":%d,\"bytes\":%zu,\"time_us\":%.6g,\"wrong\":%zu}\n", ranks, bytes,
                timing.seconds_per_call * 1e6, wrong);
    std::fflush(stdout);
  }
  host_group.barrier();
  return cli::kSuccess;
}

int measure(const Flags& flags) {
  cli::BenchFlags wanted;
  wanted.operation = "all_reduce";
  wanted.sizes = flags.get("--sizes", "8,1K,16K,256K,4M,64M");
  const cli::BenchRequest request = cli::interpret(wanted);
  const cli::Placement placement = cli::place_ranks(
      {.count = static_cast<int>(detail::parse_integer(flags.get("-n", "2"), "-n", 1, kMaxRanks)),
       .backend = Backend::host,
       .arguments = flags.arguments},
      cli::RankKind::processes);
  return cli::run_on_ranks(placement, [&](const cli::Rank& rank) {
    return measure_on_rank(rank, placement.ranks, request.sizes);
  });
}

}  // namespace
}  // namespace symmem::bench

int main(int argc, char** argv) {
  return symmem::bench::run_program({argv + 1, argv + argc}, {"-n", "--sizes"},
                                    "bench_memcpy [-n RANKS] [--sizes BYTES,...]",
                                    symmem::bench::measure);
}
