#include "support/pages.hpp"

#include <gtest/gtest.h>
#include <linux/mempolicy.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <thread>

#include "support/rounding.hpp"
#include "support/system.hpp"

namespace symmem::detail {
namespace {

/// -1 if the system does not say.
int policy_of(const void* address) {
  int policy = -1;
  ::syscall(SYS_get_mempolicy, &policy, nullptr, 0UL, address, long{MPOL_F_ADDR});
  return policy;
}

TEST(Pages, KeepToTheOwnersNodeUnlessItHasAPolicy) {
  std::jthread([] {
    unsigned cpu = 0;
    unsigned node = 0;
    ASSERT_EQ(::getcpu(&cpu, &node), 0);
    cpu_set_t own;
    CPU_ZERO(&own);
    CPU_SET(cpu, &own);
    ASSERT_EQ(::sched_setaffinity(0, sizeof(own), &own), 0);
    if (policy_of(&own) != MPOL_DEFAULT) GTEST_SKIP() << "no NUMA policies, or one is set";

    const UniqueFd file = create_shared_memory("test", 2 * kMiB);
    const auto map = [&] {
      return static_cast<std::byte*>(
          ::mmap(nullptr, 2 * kMiB, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0));
    };
    std::byte* const owners = map();
    std::byte* const peers = map();
    prefer_own_node(owners, kMiB);
    EXPECT_EQ(policy_of(peers), MPOL_PREFERRED);
    EXPECT_EQ(node_of(peers), static_cast<int>(node));

    const unsigned long nodes = 1UL << node;
    ASSERT_EQ(::syscall(SYS_set_mempolicy, long{MPOL_INTERLEAVE}, &nodes, 64UL), 0);
    prefer_own_node(owners + kMiB, kMiB);
    EXPECT_EQ(policy_of(peers + kMiB), MPOL_DEFAULT);
    ::munmap(owners, 2 * kMiB);
    ::munmap(peers, 2 * kMiB);
  }).join();
}

}  // namespace
}  // namespace symmem::detail
