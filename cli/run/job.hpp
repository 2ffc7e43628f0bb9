#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace symmem::cli {

/// Which failures the launcher itself reports.
enum class Report : std::uint8_t {
  every_failure,
  /// For ranks that explain their own exit status.
  deaths_only,
};

/// Runs `program` as `ranks` processes and waits for them. When one fails, or this process is asked
/// to end, it ends the rest and all that they started. Returns the first failure's status as a
/// shell would give it, or 0; after Ctrl-C it ends this process by that signal instead.
int run_job(const std::vector<std::string>& program, int ranks, Report report);

}  // namespace symmem::cli
