#include "bootstrap/launch/ancestry.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <fstream>

#include "bootstrap/socket/abstract_socket.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"

namespace symmem::detail {

std::vector<Process> find_lineage(pid_t first) {
  std::vector<Process> lineage;
  for (auto next = find_process(first); next; next = find_process(next->parent)) {
    lineage.push_back(*next);
  }
  return lineage;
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

std::string identify_pmi_job() {
  const std::vector<Process> ancestors = find_lineage(::getppid());
  // The launcher made the socket in PMI_FD.
  const pid_t maker = peer_of(number_in("PMI_FD", 0).value_or(-1)).value_or(ucred{}).pid;
  auto launcher = std::ranges::find(ancestors, maker, &Process::id);
  // A wrapper may have closed the socket, as Python's subprocess does.
  if (launcher == ancestors.end()) {
    launcher = std::ranges::find_if_not(ancestors, [](const Process& process) {
      return initial_environment(process.id).contains("PMI_RANK");
    });
  }
  if (launcher == ancestors.end()) {
    reject("PMI_RANK is set, but its launcher is not among this process's ancestors in /proc; ",
           "set PMI_JOBID to a value that only this job's ranks share");
  }
  return concat(launcher->id, '@', launcher->start_time);
}

}  // namespace symmem::detail
