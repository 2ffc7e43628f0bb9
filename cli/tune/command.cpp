#include <algorithm>
#include <array>
#include <chrono>
#include <cstdlib>
#include <iomanip>
#include <iostream>
#include <string_view>
#include <vector>

#include "cli/bench/host_timing.hpp"
#include "cli/commands.hpp"
#include "cli/host_group.hpp"
#include "cli/ranks.hpp"
#include "cli/status.hpp"
#include "cli/tune/algorithm_timer.hpp"
#include "cli/tune/crossovers.hpp"
#include "cli/tune/table_file.hpp"
#include "exec/executor.hpp"
#include "exec/tuning_table.hpp"
#include "group/group_access.hpp"
#include "support/text.hpp"

namespace symmem::cli {
namespace {

using detail::Threshold;
using detail::Thresholds;

/// The thresholds that divide the sizes among some candidates.
struct Sweep {
  std::string_view title;
  Candidates candidates;
  std::vector<Threshold> limits;
  /// If set, an earlier sweep has settled the sizes up to this.
  Threshold settled = nullptr;
};

/// They mirror the choices of the operations' plan.hpp.
std::vector<Sweep> sweeps() {
  using enum Algorithm;
  using enum Buffers;
  using Call = Candidates::Call;
  return {{"all_reduce, symmetric buffers",
           {Call::all_reduce, symmetric, symmetric, {packet, one_shot, two_shot}},
           {&Thresholds::packet_if_symmetric, &Thresholds::one_shot_if_symmetric}},
          {"all_reduce, ordinary buffers",
           {Call::all_reduce, ordinary, ordinary, {packet, staged}},
           {&Thresholds::packet_otherwise}},
          {"all_reduce, symmetric input and ordinary output",
           {Call::all_reduce, symmetric, ordinary, {one_shot, staged}},
           {&Thresholds::one_shot_otherwise},
           &Thresholds::packet_if_symmetric},
          {"all_reduce_rms_norm, symmetric input",
           {Call::norm, symmetric, ordinary, {packet, one_shot, two_shot}},
           {&Thresholds::norm_packet, &Thresholds::norm_one_shot}}};
}

Limits limits_in(const Thresholds& thresholds, const Sweep& sweep) {
  Limits limits;
  for (const Threshold limit : sweep.limits) limits.push_back(thresholds.*limit);
  return limits;
}

/// Collective. Sets the sweep's thresholds, and returns the times that they rest on.
std::vector<Sample> settle(const Sweep& sweep, AlgorithmTimer& timer, const HostGroup& host_group,
                           bool on_gpu, Thresholds& thresholds) {
  const auto start = std::chrono::steady_clock::now();
  const auto has_time = [&](double seconds) {
    const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - start;
    return host_group.slowest(spent.count()) < seconds;
  };
  const double seconds_to_climb = on_gpu ? 1.2 : 2.5;

  std::vector<Sample> samples;
  for (std::size_t bytes = on_gpu ? 4096 : 64;
       bytes <= AlgorithmTimer::kLargestSize && has_time(seconds_to_climb); bytes *= 2) {
    if (sweep.settled != nullptr && bytes <= thresholds.*sweep.settled) continue;
    timer.run(sweep.candidates, samples.emplace_back(Sample{bytes}));
  }

  // A machine's speeds change from one second to the next, so a win must hold up a little later.
  const Limits built_in = limits_in(thresholds, sweep);
  const Limits proposed = choose_limits(samples, built_in);
  for (Sample& sample : samples) {
    if (algorithm_at(sample.bytes, proposed) == algorithm_at(sample.bytes, built_in)) continue;
    if (has_time(1.5 * seconds_to_climb)) timer.run(sweep.candidates, sample);
  }
  const Limits chosen = choose_limits(samples, built_in);
  for (std::size_t index = 0; index < chosen.size(); ++index) {
    thresholds.*sweep.limits[index] = chosen[index];
  }
  return samples;
}

void print_samples(const Sweep& sweep, const std::vector<Sample>& samples, const Limits& limits) {
  constexpr int kWidth = 12;
  const std::vector<Algorithm>& algorithms = sweep.candidates.algorithms;
  std::cout << '\n' << sweep.title << ": time in us\n" << std::setw(kWidth) << "size";
  for (const Algorithm algorithm : algorithms)
    std::cout << std::setw(kWidth) << to_string(algorithm);
  std::cout << std::setw(kWidth) << "chosen" << '\n' << std::fixed << std::setprecision(2);
  for (const Sample& sample : samples) {
    std::cout << std::setw(kWidth) << detail::format_size(sample.bytes);
    for (const std::vector<double>& seconds : sample.seconds) {
      if (seconds.empty()) {
        std::cout << std::setw(kWidth) << '-';
      } else {
        std::cout << std::setw(kWidth) << bench::median(seconds) * 1e6;
      }
    }
    std::cout << std::setw(kWidth) << to_string(algorithms[algorithm_at(sample.bytes, limits)])
              << '\n';
  }
  std::cout << std::flush;
}

void print_thresholds(const Thresholds& built_in, const Thresholds& tuned) {
  const auto print = [](std::string_view name, std::string_view before, std::string_view after) {
    std::cout << std::setw(24) << name << std::setw(12) << before << std::setw(12) << after << '\n';
  };
  std::cout << '\n';
  print("threshold", "built in", "tuned");
  for (const auto& [name, threshold] : detail::kTuningColumns) {
    print(name, detail::format_threshold(built_in.*threshold),
          detail::format_threshold(tuned.*threshold));
  }
}

int tune_on_rank(const Rank& rank, const Placement& planned, const std::string& path) {
  pin_for_timing(rank, planned);
  const HostGroup host_group(rank);
  const Group group = rank.join(rank.options());
  if (selftest::spans_hosts(group)) {
    detail::reject("calls across hosts use no thresholds; tune the ranks of one host");
  }
  const Placement placement = planned.as_found_by(group);
  const bool reports = rank.number() == 0;
  if (reports) {
    std::cout << "Tuning " << placement.describe() << '\n';
    if (placement.shares_a_gpu()) std::cout << placement.shared_gpu_caveat() << '\n';
  }

  const detail::Site site = detail::GroupAccess::site(group);
  const Thresholds& built_in = detail::GroupAccess::geometry(group).thresholds;
  Thresholds tuned = built_in;
  AlgorithmTimer timer(placement, group, host_group);
  for (const Sweep& sweep : sweeps()) {
    const std::vector<Sample> samples = settle(sweep, timer, host_group, placement.gpus > 0, tuned);
    if (reports) print_samples(sweep, samples, limits_in(tuned, sweep));
  }
  if (reports) {
    print_thresholds(built_in, tuned);
    save_row(path, site, group.size(), tuned);
    std::cout << "\nSaved the row for " << name_of(site) << " with " << group.size()
              << " ranks. To use it, set " << detail::kTuningVariable << '=' << path << std::endl;
  }
  return kSuccess;
}

}  // namespace

int execute(const TuneRequest& request) {
  // Tuning starts from the built-in values, and the file need not exist yet. Copies of this command
  // are told its name by a flag instead.
  ::unsetenv(detail::kTuningVariable);
  RanksRequest ranks = request.ranks;
  ranks.arguments.insert(ranks.arguments.begin() + 1, "--output=" + request.path);

  const Placement placement = place_ranks(ranks, RankKind::threads);
  if (placement.ranks < 2) detail::reject("a single rank has nothing to tune; use 2 or more");
  check_can_save(request.path);
  return run_on_ranks(
      placement, [&](const Rank& rank) { return tune_on_rank(rank, placement, request.path); });
}

}  // namespace symmem::cli
