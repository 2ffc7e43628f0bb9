#include "support/system.hpp"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <fstream>
#include <iomanip>
#include <random>
#include <sstream>
#include <vector>

#include "support/errors.hpp"
#include "support/text.hpp"

namespace symmem::detail {

std::string random_id() {
  std::random_device source;
  std::string id;
  for (int word = 0; word < 4; ++word) {
    id += concat(std::hex, std::setfill('0'), std::setw(8), source());
  }
  return id;
}

void check_file_size(std::size_t bytes, std::string_view what) {
  rlimit limit{};
  if (::getrlimit(RLIMIT_FSIZE, &limit) != 0 || bytes <= limit.rlim_cur) return;
  fail(ErrorCode::system, "cannot create ", what, " of ", format_size(bytes),
       ": this process's files are limited to ", format_size(limit.rlim_cur),
       "; raise the limit with `ulimit -f`");
}

UniqueFd create_shared_memory(const char* name, std::size_t bytes) {
  check_file_size(bytes, "shared memory");
  UniqueFd file = UniqueFd::opened_by([&] { return ::memfd_create(name, MFD_CLOEXEC); });
  if (!file) fail_with_errno("create shared memory");
  if (::ftruncate(file.get(), static_cast<off_t>(bytes)) != 0) {
    fail_with_errno("size shared memory");
  }
  return file;
}

std::optional<Process> find_process(pid_t id) {
  std::ifstream file(concat("/proc/", id, "/stat"));
  std::string text;
  if (!std::getline(file, text, '\0')) return std::nullopt;

  // As numbered in proc(5). Field 2, the command in parentheses, may hold any character.
  constexpr std::size_t kState = 3;
  constexpr std::size_t kParent = 4;
  constexpr std::size_t kFlags = 9;
  constexpr std::size_t kThreads = 20;
  constexpr std::size_t kStartTime = 22;
  constexpr std::size_t kAddressSpace = 23;
  constexpr std::size_t kExitStatus = 52;
  std::vector<std::string> fields(kState);
  std::istringstream words(text.substr(text.rfind(')') + 1));
  for (std::string word; words >> word;) fields.push_back(word);
  if (fields.size() <= kAddressSpace) return std::nullopt;

  Process process{.id = id,
                  .parent = std::stoi(fields[kParent]),
                  .start_time = std::stoull(fields[kStartTime]),
                  .is_zombie = fields[kState] == "Z",
                  .threads = std::stoi(fields[kThreads])};
  // The kernel sets this flag, then the status, and then takes the memory away.
  constexpr unsigned kExiting = 4;
  if (fields.size() > kExitStatus && (std::stoul(fields[kFlags]) & kExiting) != 0 &&
      fields[kAddressSpace] == "0") {
    process.exit_status = std::stoi(fields[kExitStatus]);
  }
  return process;
}

bool has_process_ended(pid_t id) {
  if (::kill(id, 0) != 0) return errno == ESRCH;
  const std::optional<Process> process = find_process(id);
  return process && process->is_zombie && process->threads <= 1;
}

}  // namespace symmem::detail
