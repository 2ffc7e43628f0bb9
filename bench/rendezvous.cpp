// Times allocate + rendezvous + free, of a new segment and of a recycled extent.

#include <array>
#include <cstddef>
#include <cstdio>
#include <functional>
#include <vector>

#include <symmem/symmem.hpp>

#include "bench/program.hpp"
#include "cli/bench/host_timing.hpp"
#include "cli/bench/pinning.hpp"
#include "cli/host_group.hpp"
#include "cli/ranks.hpp"
#include "selftest/rank_context.hpp"
#include "support/text.hpp"

namespace symmem::bench {
namespace {

constexpr int kRounds = 3;

struct Case {
  const char* name;
  std::function<void()> call;
  std::vector<double> microseconds = {};
};

int measure_on_rank(const cli::Rank& rank, const cli::Placement& placement, std::size_t bytes) {
  if (placement.gpus == 0) pin_rank(rank.number(), placement.ranks);
  const cli::HostGroup host_group(rank);
  const Group group = rank.join(rank.options());
  const selftest::RankContext context(group);

  const auto cycle = [&](const Pool& pool) {
    group.rendezvous(pool.allocate<std::byte>(bytes, context.stream()), context.options());
  };
  const auto meet = [&] {
    barrier(group, context.options());
    context.synchronize();
  };
  const Pool warm = group.pool();
  const PoolOptions like_warm = {.device = group.device(), .backend = group.backend()};
  cycle(warm);
  const PoolStatistics before = warm.statistics();

  std::array<Case, 3> cases = {{
      {"allocate + rendezvous + free, new segment", [&] { cycle(Pool(like_warm)); }},
      {"allocate + rendezvous + free, recycled", [&] { cycle(warm); }},
      {"barrier", meet},
  }};
  // In turns, because a shared machine's speed drifts.
  for (int round = 0; round < kRounds; ++round) {
    for (Case& each : cases) {
      each.microseconds.push_back(time_on_host(host_group, {}, each.call).seconds_per_call * 1e6);
    }
  }
  const PoolStatistics after = warm.statistics();
  if (after.cache_hits - before.cache_hits != after.allocations - before.allocations) {
    detail::fail(ErrorCode::system, "an allocation that was timed as cached missed the cache");
  }

  if (rank.number() == 0) {
    std::printf("%s: a buffer of %s\n\n", placement.describe().c_str(),
                detail::format_size(bytes).c_str());
    for (const Case& each : cases) {
      std::printf("%-42s%12.3f us\n", each.name, median(each.microseconds));
    }
    std::fflush(stdout);
  }
  host_group.barrier();
  return cli::kSuccess;
}

int measure(const Flags& flags) {
  const std::size_t bytes = detail::parse_size(flags.get("--size", "1M"), "--size");
  const cli::Placement placement = cli::place_ranks(
      {.count = static_cast<int>(detail::parse_integer(flags.get("-n", "2"), "-n", 1, kMaxRanks)),
       .backend = detail::parse_backend(flags.get("--backend", "auto"), "--backend"),
       .arguments = flags.arguments},
      cli::RankKind::threads);
  return cli::run_on_ranks(
      placement, [&](const cli::Rank& rank) { return measure_on_rank(rank, placement, bytes); });
}

}  // namespace
}  // namespace symmem::bench

int main(int argc, char** argv) {
  return symmem::bench::run_program({argv + 1, argv + argc}, {"-n", "--backend", "--size"},
                                    "bench_rendezvous [-n RANKS] [--backend NAME] [--size BYTES]",
                                    symmem::bench::measure);
}
