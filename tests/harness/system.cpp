#include "harness/system.hpp"

#include <gtest/gtest.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <vector>

namespace symmem::testing {
namespace {

int count_entries(const char* directory) {
  return static_cast<int>(std::distance(std::filesystem::directory_iterator(directory), {}));
}

std::vector<std::string> shared_mappings() {
  std::ifstream maps("/proc/self/maps");
  std::vector<std::string> lines;
  for (std::string line; std::getline(maps, line);) {
    if (line.find(" rw-s ") != std::string::npos) lines.push_back(line);
  }
  return lines;
}

}  // namespace

bool is_emulated() {
  return SYMMEM_IS_EMULATED != 0;
}

int count_descriptors() {
  return count_entries("/proc/self/fd");
}

int count_threads() {
  return count_entries("/proc/self/task");
}

int count_shared_mappings() {
  return static_cast<int>(shared_mappings().size());
}

std::set<std::string> held_files() {
  std::set<std::string> files;
  for (const std::string& line : shared_mappings()) {
    files.insert(line.substr(std::min(line.find('/'), line.size())));
  }
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    files.insert(std::filesystem::read_symlink(entry));
  }
  return files;
}

void limit_descriptors(std::size_t count) {
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = count;
  ASSERT_EQ(::setrlimit(RLIMIT_NOFILE, &limit), 0);
}

bool become_nobody() {
  constexpr uid_t kNobody = 65534;
  if (::geteuid() != 0 || ::setgid(kNobody) != 0 || ::setuid(kNobody) != 0) return false;
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);  // A change of user clears it.
  return true;
}

void fork_idle_worker() {
  const pid_t worker = ::fork();
  ASSERT_GE(worker, 0);
  if (worker != 0) return;
  // Whoever reads the test's output would wait for these.
  ::close(STDOUT_FILENO);
  ::close(STDERR_FILENO);
  ::sleep(3);
  ::_exit(EXIT_SUCCESS);
}

bool has_robust_mutexes() {
  void* head = nullptr;
  std::size_t length = 0;
  return ::syscall(SYS_get_robust_list, 0, &head, &length) == 0 && head != nullptr;
}

}  // namespace symmem::testing
