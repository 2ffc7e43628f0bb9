#pragma once

#include <sys/types.h>

#include <map>
#include <string>
#include <vector>

#include "support/system.hpp"

// What /proc shows of how this process came to be.
namespace symmem::detail {

/// That process, then its ancestors.
std::vector<Process> find_lineage(pid_t first);

/// The variables that a process was started with. Empty if they are not ours to read.
std::map<std::string, std::string> initial_environment(pid_t process);

/// Identifies a job whose PMI launcher gives it no id, as MPICH's Hydra does: by the process id and
/// start time of the launcher, which is an ancestor of every rank but not always its parent.
std::string identify_pmi_job();

}  // namespace symmem::detail
