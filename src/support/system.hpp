#pragma once

#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "support/unique_fd.hpp"

// What the operating system tells a process.
namespace symmem::detail {

/// 128 random bits, in hexadecimal.
std::string random_id();

/// Throws if `ulimit -f` forbids a file of that size, for which the kernel would send SIGXFSZ.
void check_file_size(std::size_t bytes, std::string_view what);

/// An anonymous file of that size, whose pages are not reserved yet. `name` shows in /proc.
UniqueFd create_shared_memory(const char* name, std::size_t bytes);

struct Process {
  pid_t id = 0;
  pid_t parent = 0;
  std::uint64_t start_time = 0;
  /// Its first thread has ended, which others may outlive.
  bool is_zombie = false;
  int threads = 0;
  /// As waitpid() will give it, once that is settled. 0 also for one that we may not inspect.
  std::optional<int> exit_status = std::nullopt;
};

/// Nothing if /proc does not show it.
std::optional<Process> find_process(pid_t id);

[[nodiscard]] bool has_process_ended(pid_t id);

}  // namespace symmem::detail
