#include "support/resources.hpp"

#include <sched.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <limits>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include "support/errors.hpp"
#include "support/rounding.hpp"

namespace symmem::detail {
namespace {

using std::filesystem::path;

constexpr std::size_t kUnlimited = std::numeric_limits<std::size_t>::max();

/// The numbers after `key` on the first line that starts with it, up to any other word.
std::vector<std::size_t> read_numbers(const path& name, std::string_view key = "") {
  std::vector<std::size_t> numbers;
  std::ifstream file(name);
  for (std::string line; std::getline(file, line);) {
    if (!line.starts_with(key)) continue;
    std::istringstream words(line.substr(key.size()));
    for (long long number = 0; words >> number && number >= 0;) numbers.push_back(number);
    break;
  }
  return numbers;
}

std::optional<std::size_t> read_number(const path& name, std::string_view key = "") {
  const std::vector<std::size_t> numbers = read_numbers(name, key);
  return numbers.empty() ? std::nullopt : std::optional(numbers[0]);
}

bool lists(const std::string& commas, std::string_view item) {
  return concat(',', commas, ',').find(concat(',', item, ',')) != std::string::npos;
}

/// The folders of this process's control group and of those above it, in the hierarchy of version 1
/// that has the controller, and in that of version 2.
std::vector<path> control_groups(const path& root, std::string_view controller) {
  path first_version;
  path second_version;
  std::ifstream memberships(root / "proc/self/cgroup");
  for (std::string id, controllers, group; std::getline(memberships, id, ':') &&
                                           std::getline(memberships, controllers, ':') &&
                                           std::getline(memberships, group);) {
    if (lists(controllers, controller)) first_version = group;
    if (id == "0") second_version = group;
  }

  std::vector<path> folders;
  std::ifstream mounts(root / "proc/self/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    const std::size_t separator = line.find(" - cgroup");
    if (separator == std::string::npos) continue;
    std::string other, mounted, mount_point, type, options;
    std::istringstream(line) >> other >> other >> other >> mounted >> mount_point;
    std::istringstream(line.substr(separator)) >> other >> type >> other >> options;
    if (type == "cgroup" && !lists(options, controller)) continue;
    // A container may mount only its own part of the hierarchy.
    const path own =
        (type == "cgroup" ? first_version : second_version).lexically_relative(mounted);
    if (own.empty() || *own.begin() == "..") continue;
    folders.push_back(root / path(mount_point).relative_path());
    for (const path& level : own) {
      if (level != ".") folders.push_back(folders.back() / level);
    }
  }
  return folders;
}

/// Cached files can be evicted, so only anonymous and shared memory count as taken.
std::size_t memory_left_in(const path& group) {
  const path statistics = group / "memory.stat";
  const auto left = [&](std::size_t limit, std::string_view anonymous, std::string_view shared) {
    return limit - std::min(limit, read_number(statistics, anonymous).value_or(0) +
                                       read_number(statistics, shared).value_or(0));
  };
  if (const auto limit = read_number(group / "memory.max")) return left(*limit, "anon ", "shmem ");
  const auto limit = read_number(group / "memory.limit_in_bytes");
  // Version 1 spells "none" as nearly the largest number, and its statistics are slow to read.
  if (!limit || *limit > kUnlimited / 4) return kUnlimited;
  return left(*limit, "total_rss ", "total_shmem ");
}

std::size_t cores_in_quota(const path& group) {
  std::vector<std::size_t> quota_and_period = read_numbers(group / "cpu.max");
  if (const auto quota = read_number(group / "cpu.cfs_quota_us")) {
    quota_and_period = {*quota, read_number(group / "cpu.cfs_period_us").value_or(0)};
  }
  if (quota_and_period.size() != 2 || quota_and_period[1] == 0) return kUnlimited;
  return quota_and_period[0] / quota_and_period[1];
}

/// 0 is the calling thread. None if it has ended.
std::set<int> cpus_of(pid_t thread) {
  std::array<cpu_set_t, 8> mask{};  // One would be refused on the largest machines.
  std::set<int> cpus;
  if (::sched_getaffinity(thread, sizeof(mask), mask.data()) != 0) return cpus;
  for (int cpu = 0; cpu < static_cast<int>(mask.size()) * CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET_S(cpu, sizeof(mask), mask.data())) cpus.insert(cpu);
  }
  return cpus;
}

/// The numbers of a folder's entries that are named `prefix` and a number.
std::vector<int> numbered_entries(const path& folder, std::string_view prefix) {
  std::vector<int> numbers;
  std::error_code absent;
  for (const auto& entry : std::filesystem::directory_iterator(folder, absent)) {
    const std::string name = entry.path().filename();
    int number = 0;
    if (name.starts_with(prefix) && std::istringstream(name.substr(prefix.size())) >> number) {
      numbers.push_back(number);
    }
  }
  return numbers;
}

}  // namespace

std::size_t available_memory(const path& root) {
  std::size_t left = kUnlimited;
  if (const auto free = read_number(root / "proc/meminfo", "MemAvailable:")) {
    left = (*free + read_number(root / "proc/meminfo", "SwapFree:").value_or(0)) * kKiB;
  }
  for (const path& group : control_groups(root, "memory")) {
    left = std::min(left, memory_left_in(group));
  }
  return left;
}

int cpu_quota(const path& root) {
  std::size_t cores = std::numeric_limits<int>::max();
  for (const path& group : control_groups(root, "cpu")) {
    cores = std::min(cores, cores_in_quota(group));
  }
  return std::max(static_cast<int>(cores), 1);
}

int usable_cores(const path& root) {
  // OpenMP may have bound each thread, the calling one too, to a single CPU.
  std::set<int> cpus = cpus_of(0);
  for (const int thread : numbered_entries(root / "proc/self/task", ""))
    cpus.merge(cpus_of(thread));
  return std::clamp(static_cast<int>(cpus.size()), 1, cpu_quota(root));
}

std::set<int> allowed_nodes(const path& root) {
  const std::set<int> cpus = cpus_of(0);
  const path folder = root / "sys/devices/system/node";
  std::set<int> nodes;
  for (const int node : numbered_entries(folder, "node")) {
    // Such as 0-3,8.
    std::ifstream ranges(folder / concat("node", node) / "cpulist");
    for (int first = 0; ranges >> first; ranges.ignore()) {
      int last = first;
      if (ranges.peek() == '-') ranges.ignore() >> last;
      if (cpus.lower_bound(first) != cpus.upper_bound(last)) nodes.insert(node);
    }
  }
  return nodes;
}

}  // namespace symmem::detail
