#include "cli/run/process_tree.hpp"

#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <map>
#include <sstream>
#include <string>
#include <system_error>

#include "support/system.hpp"

namespace symmem::cli {
namespace {

std::multimap<pid_t, pid_t> living_children_by_parent() {
  std::multimap<pid_t, pid_t> children;
  std::error_code no_proc;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", no_proc)) {
    pid_t pid = 0;
    if (!(std::istringstream(entry.path().filename().string()) >> pid)) continue;
    const std::optional<detail::Process> process = detail::find_process(pid);
    if (process && !process->is_zombie) children.emplace(process->parent, pid);
  }
  return children;
}

}  // namespace

ProcessTree::ProcessTree() {
  inherited_ = members();
  // Orphans then become our children instead of init's, and stay in the tree.
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);
}

std::vector<pid_t> ProcessTree::members() const {
  const auto children = living_children_by_parent();
  std::vector<pid_t> found = {::getpid()};
  for (std::size_t next = 0; next < found.size(); ++next) {
    const auto [first, last] = children.equal_range(found[next]);
    for (auto child = first; child != last; ++child) {
      if (std::ranges::count(inherited_, child->second) == 0) found.push_back(child->second);
    }
  }
  found.erase(found.begin());
  return found;
}

}  // namespace symmem::cli
