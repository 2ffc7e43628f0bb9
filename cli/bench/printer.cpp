#include "cli/bench/printer.hpp"

#include <unistd.h>

#include <iomanip>
#include <iostream>
#include <string>

#include "cli/bench/operations.hpp"
#include "cli/json_output.hpp"
#include "cli/status.hpp"
#include "support/text.hpp"

namespace symmem::cli {
namespace {

constexpr auto kProgressInterval = std::chrono::seconds(3);
constexpr int kColumnWidth = 12;

template <class... Cells>
void print_cells(const Cells&... cells) {
  ((std::cout << std::setw(kColumnWidth) << cells), ...);
}

}  // namespace

BenchPrinter::BenchPrinter(const BenchRequest& request, const Placement& placement)
    : request_(request), placement_(placement) {
  if (request.format == Format::table) {
    print_heading();
  } else if (placement.shares_a_gpu()) {
    say(placement.shared_gpu_caveat());
  }
}

void BenchPrinter::print(const Measurement& measurement) {
  if (request_.format == Format::json) {
    print_json(placement_, request_, measurement);
  } else {
    print_row(measurement);
  }
  if (measurement.wrong > 0) {
    say(request_.operation->name, " of ", detail::format_size(measurement.bytes), " left ",
        measurement.wrong, " wrong elements; 'symmem check' narrows the fault down");
  }
  say_progress();
}

bool BenchPrinter::has_copy_column() const {
  return placement_.gpus > 0 && !request_.late && request_.operation->moves_data();
}

void BenchPrinter::print_heading() const {
  std::cout << request_.operation->name << ", " << placement_.describe();
  if (request_.operation->moves_data()) {
    std::cout << ": " << to_string(request_.type);
    if (request_.operation->reduces) std::cout << ' ' << to_string(request_.reduce_op);
    std::cout << ", " << name_of(request_.buffers) << " buffers, "
              << (request_.in_place ? "in place" : "out of place");
  }
  if (request_.operation->takes_tokens()) std::cout << ", tokens of " << request_.hidden;
  if (request_.late) {
    std::cout << "\nRank 0 comes " << detail::format_duration(*request_.late)
              << " late to each call; times run from its arrival.";
  }
  if (placement_.shares_a_gpu()) std::cout << '\n' << placement_.shared_gpu_caveat();
  std::cout << "\n\n";
  print_cells("size", "algorithm", "time us", "algbw GB/s", "busbw GB/s");
  if (has_copy_column()) print_cells("copy us");
  print_cells("wrong");
  std::cout << std::endl;
}

void BenchPrinter::print_row(const Measurement& measurement) const {
  std::cout << std::fixed << std::setprecision(2);
  print_cells(detail::format_size(measurement.bytes), measurement.algorithm, measurement.time_us(),
              measurement.algbw_gbps(), measurement.busbw_gbps());
  if (measurement.copy_us) {
    print_cells(*measurement.copy_us);
  } else if (has_copy_column()) {
    print_cells("-");
  }
  print_cells(measurement.wrong);
  std::cout << std::endl;
}

void BenchPrinter::say_progress() {
  ++sizes_done_;
  const auto now = std::chrono::steady_clock::now();
  // On a terminal the rows themselves show the progress.
  const bool is_watched = ::isatty(STDOUT_FILENO) != 0;
  const bool is_last = sizes_done_ == request_.sizes.size();
  if (is_watched || is_last || now - last_progress_ < kProgressInterval) return;
  last_progress_ = now;
  say("measured ", sizes_done_, " of ", request_.sizes.size(), " sizes");
}

}  // namespace symmem::cli
