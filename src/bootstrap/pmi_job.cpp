#include "bootstrap/pmi_job.hpp"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <limits>
#include <optional>
#include <sstream>
#include <vector>

#include "support/errors.hpp"
#include "support/text.hpp"

namespace symmem::detail {
namespace {

struct Process {
  pid_t id = 0;
  pid_t parent = 0;
  std::uint64_t start_time = 0;
};

std::optional<Process> find_process(pid_t id) {
  std::ifstream file(concat("/proc/", id, "/stat"));
  std::string text;
  if (!std::getline(file, text, '\0')) return std::nullopt;

  // As numbered in proc(5). Field 2, the command in parentheses, may hold any character.
  constexpr int kParentField = 4;
  constexpr int kStartTimeField = 22;
  std::istringstream fields(text.substr(text.rfind(')') + 1));
  Process process{.id = id};
  std::string skipped;
  fields >> skipped >> process.parent;
  for (int field = kParentField + 1; field < kStartTimeField; ++field) fields >> skipped;
  if (!(fields >> process.start_time)) return std::nullopt;
  return process;
}

/// Nearest first.
std::vector<Process> find_ancestors() {
  std::vector<Process> ancestors;
  for (auto next = find_process(::getppid()); next; next = find_process(next->parent)) {
    ancestors.push_back(*next);
  }
  return ancestors;
}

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
  std::ifstream file(concat("/proc/", process.id, "/environ"));
  for (std::string variable; std::getline(file, variable, '\0');) {
    if (variable.starts_with("PMI_RANK=")) return true;
  }
  return false;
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
