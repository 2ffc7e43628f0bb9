#pragma once

#include <sstream>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "cli/report/part.hpp"

namespace symmem::cli {

/// What the other parts of a report go by.
struct Machine {
  int cores = 0;
  int gpus = 0;
  bool sweeps_on_gpu = false;
  bool nccl_can_share_a_gpu = false;
  /// Each backend, and why it is unavailable; empty if it is available.
  std::vector<std::pair<std::string, std::string>> backends = {};
};

/// Turns what the parts printed into Markdown, a section for each call, and keeps the verdict.
class Findings {
 public:
  Machine add_machine(const PartOutcome& outcome);
  /// Whether some GPUs cannot write to each other.
  bool add_links(const PartOutcome& outcome);
  void add_check(const std::string& backend, const PartOutcome& outcome);
  /// `nccl` has no output if it did not run.
  void add_sweep(const PartOutcome& sweep, const PartOutcome& nccl);
  /// A part that does not apply to this machine.
  void skip(std::string_view part, const std::string& reason);
  void add_heading(std::string_view title);
  void add_limit(std::string limit) { limits_.push_back(std::move(limit)); }

  [[nodiscard]] bool is_right() const { return faults_.empty(); }
  [[nodiscard]] std::string verdict() const;
  [[nodiscard]] std::string markdown() const;

 private:
  /// Whether the part has succeeded. If not, the text and the verdict say so.
  bool judge(std::string_view part, const PartOutcome& outcome, bool has_result);
  /// Having no usable driver is a limit; having one that does not work is a fault.
  void explain_missing_gpus(const std::string& reason);

  std::ostringstream text_;
  std::vector<std::string> faults_;
  /// What is right, but that an owner should know.
  std::vector<std::string> limits_;
};

}  // namespace symmem::cli
