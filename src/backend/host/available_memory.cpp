#include "backend/host/available_memory.hpp"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <limits>
#include <optional>
#include <string>
#include <string_view>

#include "support/rounding.hpp"

namespace symmem::detail {
namespace {

constexpr std::size_t kUnlimited = std::numeric_limits<std::size_t>::max();

/// What follows `key` on the first line that starts with it.
std::optional<std::string> read_field(const std::filesystem::path& path, std::string_view key) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(key)) return line.substr(key.size());
  }
  return std::nullopt;
}

std::optional<std::size_t> read_number(const std::filesystem::path& path,
                                       std::string_view key = "") {
  const std::optional<std::string> text = read_field(path, key);
  if (!text || text->find_first_of("0123456789") == std::string::npos) return std::nullopt;
  return std::stoull(*text);
}

std::size_t left_on_machine() {
  const std::optional<std::size_t> free = read_number("/proc/meminfo", "MemAvailable:");
  if (!free) return kUnlimited;
  return (*free + read_number("/proc/meminfo", "SwapFree:").value_or(0)) * kKiB;
}

/// Cached files can be evicted, so only anonymous and shared memory count as taken.
std::size_t left_in(const std::filesystem::path& control_group) {
  const std::optional<std::size_t> limit = read_number(control_group / "memory.max");
  if (!limit) return kUnlimited;
  const std::filesystem::path statistics = control_group / "memory.stat";
  const std::size_t taken =
      read_number(statistics, "anon ").value_or(0) + read_number(statistics, "shmem ").value_or(0);
  return *limit - std::min(*limit, taken);
}

}  // namespace

std::size_t available_memory() {
  std::filesystem::path control_group = "/sys/fs/cgroup";
  std::size_t left = std::min(left_on_machine(), left_in(control_group));
  const std::filesystem::path own = read_field("/proc/self/cgroup", "0::/").value_or("");
  for (const std::filesystem::path& level : own) {
    left = std::min(left, left_in(control_group /= level));
  }
  return left;
}

}  // namespace symmem::detail
