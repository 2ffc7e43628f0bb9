#pragma once

#include <cstddef>
#include <optional>

// Where the kernel puts a mapping's pages, and how large it makes them.
namespace symmem::detail {

/// If the calling thread is bound to the CPUs of one NUMA node, has the mapping's future pages come
/// from there while it has room, and stay there: the kernel would otherwise move them towards the
/// peers that read them. A policy that the user has set, as with numactl, is left in force.
void prefer_own_node(void* mapping, std::size_t bytes);

/// The NUMA node of the page at `address`; nothing if the system does not say.
std::optional<int> node_of(const void* address);

/// How much of the shared mapping around `address` this process maps as huge pages.
std::size_t bytes_in_huge_pages(const void* address);

}  // namespace symmem::detail
