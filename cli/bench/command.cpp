#include <cstddef>
#include <optional>

#include "cli/bench/benchmark.hpp"
#include "cli/bench/printer.hpp"
#include "cli/commands.hpp"
#include "cli/host_group.hpp"
#include "cli/ranks.hpp"
#include "cli/status.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"

namespace symmem::cli {
namespace {

int bench_on_rank(const Rank& rank, const Placement& placement, const BenchRequest& request) {
  pin_for_timing(rank, placement);
  const HostGroup host_group(rank);
  const Group group = rank.join(rank.options());
  const Placement found = placement.as_found_by(group);
  Benchmark benchmark(request, found, group, host_group);
  std::optional<BenchPrinter> printer;
  if (rank.number() == 0) printer.emplace(request, found);

  std::size_t wrong = 0;
  for (const std::size_t bytes : request.sizes) {
    const Measurement measurement = benchmark.measure(request, bytes);
    wrong += measurement.wrong;
    if (printer) printer->print(measurement);
  }
  // Launchers end a job at its first failing status, which must not cut off the last line.
  host_group.barrier();
  return wrong == 0 && benchmark.wrong_here() == 0 ? kSuccess : kFailure;
}

}  // namespace

int execute(const BenchRequest& request) {
  const Placement placement = place_ranks(request.ranks, RankKind::threads);
  if (request.late && *request.late >= placement.timeout) {
    detail::reject("--late ", detail::format_duration(*request.late),
                   " is not within the timeout of ", detail::format_duration(placement.timeout),
                   "; give a unit, as in 300us, or a longer --timeout");
  }
  return run_on_ranks(placement,
                      [&](const Rank& rank) { return bench_on_rank(rank, placement, request); });
}

}  // namespace symmem::cli
