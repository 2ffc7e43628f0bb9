#pragma once

#include <sys/types.h>

#include <vector>

namespace symmem::cli {

/// The processes that this one starts from now on, with all that they start in turn.
///
/// They are found by ancestry, not by process group, so that ranks can stay in the terminal's
/// foreground group: a debugger can read the keyboard, and Ctrl-Z stops the whole job.
class ProcessTree {
 public:
  ProcessTree();

  /// Those that have not ended.
  [[nodiscard]] std::vector<pid_t> members() const;

 private:
  /// Children from before our exec, such as the `tee` of `> >(tee log)`.
  std::vector<pid_t> inherited_;
};

}  // namespace symmem::cli
