#include "support/pages.hpp"

#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>
#include <fstream>
#include <limits>
#include <set>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "support/resources.hpp"
#include "support/rounding.hpp"

// The C library has no wrappers for these system calls, and libnuma would be a dependency.
namespace symmem::detail {

void prefer_own_node(void* mapping, std::size_t bytes) {
  int policy = 0;
  if (::syscall(SYS_get_mempolicy, &policy, nullptr, 0UL, nullptr, 0UL) != 0) return;
  const std::set<int> nodes = allowed_nodes();
  if (policy != MPOL_DEFAULT || nodes.size() != 1) return;
  constexpr std::size_t kBits = std::numeric_limits<unsigned long>::digits;
  const auto node = static_cast<std::size_t>(*nodes.begin());
  std::vector<unsigned long> mask(node / kBits + 1);
  mask.back() = 1UL << node % kBits;
  // The kernel reads one bit fewer than it is told. Where a container forbids the call, the first
  // touch still places the pages.
  ::syscall(SYS_mbind, mapping, bytes, long{MPOL_PREFERRED}, mask.data(), mask.size() * kBits + 1,
            0UL);
}

std::optional<int> node_of(const void* address) {
  constexpr unsigned long kFlags = MPOL_F_NODE | MPOL_F_ADDR;
  int node = 0;
  if (::syscall(SYS_get_mempolicy, &node, nullptr, 0UL, address, kFlags) != 0) return std::nullopt;
  return node;
}

std::size_t bytes_in_huge_pages(const void* address) {
  constexpr std::string_view kField = "ShmemPmdMapped:";
  const auto wanted = reinterpret_cast<std::uintptr_t>(address);
  std::ifstream mappings("/proc/self/smaps");
  bool is_inside = false;
  for (std::string line; std::getline(mappings, line);) {
    if (is_inside && line.starts_with(kField))
      return std::stoull(line.substr(kField.size())) * kKiB;
    std::uintptr_t begin = 0;
    std::uintptr_t end = 0;
    char dash = 0;
    if (std::istringstream(line) >> std::hex >> begin >> dash >> end && dash == '-') {
      is_inside = begin <= wanted && wanted < end;
    }
  }
  return 0;
}

}  // namespace symmem::detail
