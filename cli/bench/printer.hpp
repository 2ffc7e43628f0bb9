#pragma once

#include <chrono>
#include <cstddef>

#include "cli/ranks.hpp"
#include "cli/reports.hpp"
#include "cli/requests.hpp"

namespace symmem::cli {

/// Prints a benchmark as it goes: results on stdout, and progress on stderr.
class BenchPrinter {
 public:
  /// Prints the heading.
  BenchPrinter(const BenchRequest& request, const Placement& placement);

  void print(const Measurement& measurement);

 private:
  [[nodiscard]] bool has_copy_column() const;
  void print_heading() const;
  void print_row(const Measurement& measurement) const;
  void say_progress();

  const BenchRequest& request_;
  const Placement& placement_;
  std::size_t sizes_done_ = 0;
  std::chrono::steady_clock::time_point last_progress_ = std::chrono::steady_clock::now();
};

}  // namespace symmem::cli
