#include "bootstrap/launch/ancestry.hpp"

#include <unistd.h>

#include <cstddef>
#include <fstream>

#include "support/errors.hpp"

namespace symmem::detail {

std::vector<Process> find_ancestors() {
  std::vector<Process> ancestors;
  for (auto next = find_process(::getppid()); next; next = find_process(next->parent)) {
    ancestors.push_back(*next);
  }
  return ancestors;
}

std::map<std::string, std::string> initial_environment(pid_t process) {
  std::map<std::string, std::string> variables;
  std::ifstream file(concat("/proc/", process, "/environ"));
  for (std::string entry; std::getline(file, entry, '\0');) {
    const std::size_t equals = entry.find('=');
    if (equals == std::string::npos) continue;
    variables.emplace(entry.substr(0, equals), entry.substr(equals + 1));
  }
  return variables;
}

}  // namespace symmem::detail
