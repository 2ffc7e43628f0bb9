#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>

// What the operating system tells a process.
namespace symmem::detail {

/// 128 random bits, in hexadecimal.
std::string random_id();

struct Process {
  pid_t id = 0;
  pid_t parent = 0;
  std::uint64_t start_time = 0;
  bool is_zombie = false;
};

/// Nothing if /proc does not show it.
std::optional<Process> find_process(pid_t id);

}  // namespace symmem::detail
