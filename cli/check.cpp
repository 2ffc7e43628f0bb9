#include <algorithm>
#include <cstddef>
#include <iomanip>
#include <iostream>

#include "cli/commands.hpp"
#include "cli/host_group.hpp"
#include "cli/json_output.hpp"
#include "cli/ranks.hpp"
#include "cli/reports.hpp"
#include "cli/status.hpp"
#include "selftest/conformance.hpp"

namespace symmem::cli {
namespace {

/// One fault tends to spoil hundreds of cases alike.
constexpr std::size_t kWrongCasesShown = 5;
/// Finer than pays, so that most cases use all of --cpu-threads.
constexpr std::size_t kGrainBytes = 4096;

void say_wrong_cases(int rank, const selftest::SectionResult& section) {
  for (std::size_t i = 0; i < std::min(section.wrong.size(), kWrongCasesShown); ++i) {
    say("wrong on rank ", rank, ": ", section.name, ": ", section.wrong[i]);
  }
}

void print_row(const SectionVerdict& section) {
  std::cout << "  " << std::left << std::setw(7) << (section.wrong == 0 ? "ok" : "WRONG")
            << std::right << std::setw(6) << section.cases
            << (section.cases == 1 ? " case   " : " cases  ") << section.name << std::endl;
}

void print_summary(const CheckReport& report) {
  if (report.wrong == 0) {
    std::cout << "All " << report.cases << " cases are right." << std::endl;
  } else {
    std::cout << "FAILED: " << report.wrong << " wrong results in " << report.cases << " cases."
              << std::endl;
  }
}

int check_on_rank(const Rank& rank, const Placement& planned, const CheckRequest& request) {
  const HostGroup host_group(rank);
  GroupOptions options = rank.options();
  options.sum_algorithm = Algorithm::automatic;  // The references add in rank order.
  options.cpu_threads.grain_bytes = kGrainBytes;
  const Group group = rank.join(options);
  const Placement placement = planned.as_found_by(group);
  const bool prints_table = rank.number() == 0 && request.format == Format::table;
  const bool prints_json = rank.number() == 0 && request.format == Format::json;
  if (prints_table) std::cout << "Checking " << placement.describe() << std::endl;

  CheckReport report;
  bool right_here = true;
  const bool is_quick = request.is_quick || placement.is_time_sliced();
  const auto depth = is_quick ? selftest::Depth::quick : selftest::Depth::full;
  selftest::run_conformance(group, depth, [&](const selftest::SectionResult& section) {
    say_wrong_cases(rank.number(), section);
    right_here &= section.wrong.empty();
    const SectionVerdict verdict = {section.name, section.cases,
                                    host_group.total(section.wrong.size())};
    report.sections.push_back(verdict);
    report.cases += verdict.cases;
    report.wrong += verdict.wrong;
    if (prints_table) print_row(verdict);
  });

  if (prints_table) print_summary(report);
  if (prints_json) print_json(placement, report);
  // Launchers end a job at its first failing status, which must not cut off the report.
  host_group.barrier();
  // The total came through the library under test, so a rank also trusts what it saw itself.
  return right_here && report.wrong == 0 ? kSuccess : kFailure;
}

}  // namespace

int execute(const CheckRequest& request) {
  const Placement placement = place_ranks(request.ranks, RankKind::processes);
  return run_on_ranks(placement,
                      [&](const Rank& rank) { return check_on_rank(rank, placement, request); });
}

}  // namespace symmem::cli
