#pragma once

#include <string>
#include <vector>

#include <symmem/types.hpp>

// Each part of a report is a run of this command, so that the report outlives a driver that hangs
// or crashes.
namespace symmem::cli {

struct PartOutcome {
  /// All that it printed, also if it did not finish.
  std::string output;
  /// Empty if it succeeded. It has passed without_names().
  std::string failure;
};

/// Ends the part, and all that it started, once `limit` has passed.
PartOutcome run_part(std::vector<std::string> arguments, Duration limit);

/// Takes this host's and this user's names out of the text, with paths and network addresses.
std::string without_names(std::string text);

}  // namespace symmem::cli
