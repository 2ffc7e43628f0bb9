#pragma once

#include <sys/types.h>

#include <map>
#include <string>
#include <vector>

#include "support/system.hpp"

// What /proc shows of how this process came to be.
namespace symmem::detail {

/// Nearest first.
std::vector<Process> find_ancestors();

/// The variables that a process was started with. Empty if they are not ours to read.
std::map<std::string, std::string> initial_environment(pid_t process);

}  // namespace symmem::detail
