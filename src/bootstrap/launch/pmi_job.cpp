#include "bootstrap/launch/pmi_job.hpp"

#include <sys/socket.h>

#include <algorithm>
#include <limits>
#include <optional>
#include <vector>

#include "bootstrap/launch/ancestry.hpp"
#include "support/errors.hpp"
#include "support/system.hpp"
#include "support/text.hpp"

namespace symmem::detail {
namespace {

/// The process that made the socket in PMI_FD, or 0.
pid_t owner_of_pmi_socket() {
  const std::optional<std::string> text = environment("PMI_FD");
  if (!text) return 0;
  const auto socket = parse_integer(*text, "PMI_FD", 0, std::numeric_limits<int>::max());
  ucred owner{};
  socklen_t length = sizeof(owner);
  ::getsockopt(static_cast<int>(socket), SOL_SOCKET, SO_PEERCRED, &owner, &length);
  return owner.pid;
}

bool started_as_rank(const Process& process) {
  return initial_environment(process.id).contains("PMI_RANK");
}

}  // namespace

std::string identify_pmi_job() {
  const std::vector<Process> ancestors = find_ancestors();
  auto launcher = std::ranges::find(ancestors, owner_of_pmi_socket(), &Process::id);
  // A wrapper may have closed the socket, as Python's subprocess does.
  if (launcher == ancestors.end()) launcher = std::ranges::find_if_not(ancestors, started_as_rank);
  if (launcher == ancestors.end()) {
    reject("PMI_RANK is set, but its launcher is not among this process's ancestors in /proc; ",
           "set PMI_JOBID to a value that only this job's ranks share");
  }
  return concat(launcher->id, '@', launcher->start_time);
}

}  // namespace symmem::detail
