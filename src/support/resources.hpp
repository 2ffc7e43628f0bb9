#pragma once

#include <cstddef>
#include <filesystem>
#include <set>

// What this process may use of the machine, given its affinity and its control groups of either
// version. These read /proc and /sys below `root`, so they are for set-up only.
namespace symmem::detail {

/// How much more memory this process can take before the kernel would kill something: the least of
/// what the machine and its control groups have left. The largest size_t if none says.
std::size_t available_memory(const std::filesystem::path& root = "/");

/// The whole CPUs of the tightest quota, but at least 1. The largest int if there is none.
int cpu_quota(const std::filesystem::path& root = "/");

/// How many threads can run at once and unthrottled: the CPUs that any of this process's threads
/// may run on, or the whole CPUs of its quota if those are fewer. At least 1.
int usable_cores(const std::filesystem::path& root = "/");

/// The NUMA nodes of the CPUs that the calling thread may run on. None if the system does not say.
std::set<int> allowed_nodes(const std::filesystem::path& root = "/");

}  // namespace symmem::detail
