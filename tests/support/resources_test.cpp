#include "support/resources.hpp"

#include <gmock/gmock.h>
#include <sched.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <string>
#include <thread>

#include "support/errors.hpp"
#include "support/rounding.hpp"

namespace symmem::detail {
namespace {

using ::testing::ElementsAre;

/// A /proc and a /sys of the test's making, on a machine with 1 GiB free.
class Resources : public ::testing::Test {
 protected:
  Resources() {
    std::string name = ::testing::TempDir() + "symmem-XXXXXX";
    root_ = ::mkdtemp(name.data());
    write("proc/meminfo", "MemTotal: 9999999 kB\nMemAvailable: 1048575 kB\nSwapFree: 1 kB");
  }
  ~Resources() override { std::filesystem::remove_all(root_); }

  void write(const std::string& name, const std::string& text) const {
    std::filesystem::create_directories((root_ / name).parent_path());
    std::ofstream(root_ / name) << text << '\n';
  }

  void use_version_2() const {
    write("proc/self/cgroup", "0::/pod/job");
    write("proc/self/mountinfo", "30 2 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw");
  }

  /// As Docker mounts it: only the container's part.
  void use_version_1() const {
    write("proc/self/cgroup", "5:cpuset:/\n4:memory:/docker/a/job\n3:cpu,cpuacct:/docker/a\n0::/");
    write("proc/self/mountinfo",
          "31 30 0:27 / /sys/fs/cgroup/cpuset ro - cgroup cgroup rw,cpuset\n"
          "32 30 0:28 /docker/a /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n"
          "33 30 0:28 /docker/b /other ro - cgroup cgroup rw,memory\n"
          "34 30 0:29 /docker/a /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct");
  }

  static int allowed_cpu_count() {
    cpu_set_t cpus;
    return ::sched_getaffinity(0, sizeof(cpus), &cpus) == 0 ? CPU_COUNT(&cpus) : 0;
  }

  template <class Body>
  static void on_one_cpu(Body body) {
    std::jthread([&] {
      const int cpu = ::sched_getcpu();
      cpu_set_t own;
      CPU_ZERO(&own);
      CPU_SET(cpu, &own);
      ASSERT_EQ(::sched_setaffinity(0, sizeof(own), &own), 0);
      body(cpu);
    }).join();
  }

  std::filesystem::path root_;
};

TEST_F(Resources, MemoryIsWhatTheTightestGroupOfVersion2HasLeft) {
  use_version_2();
  write("sys/fs/cgroup/pod/job/memory.max", "max");
  EXPECT_EQ(available_memory(root_), 1024 * kMiB);
  write("sys/fs/cgroup/pod/memory.max", "10000");
  write("sys/fs/cgroup/pod/memory.stat", "anon_thp 7\nanon 1000\nfile 8000\nshmem 200");
  EXPECT_EQ(available_memory(root_), 8800U);
  write("sys/fs/cgroup/pod/memory.max", "1100");
  EXPECT_EQ(available_memory(root_), 0U);
}

TEST_F(Resources, MemoryIsWhatTheTightestGroupOfVersion1HasLeft) {
  use_version_1();
  write("other/memory.limit_in_bytes", "1");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712");
  EXPECT_EQ(available_memory(root_), 1024 * kMiB);
  write("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "10000");
  write("sys/fs/cgroup/memory/job/memory.stat",
        "rss 5\ntotal_cache 8000\ntotal_rss_huge 7\ntotal_rss 1000\ntotal_shmem 200");
  EXPECT_EQ(available_memory(root_), 8800U);
}

TEST_F(Resources, CoresAreTheWholeOnesOfAQuota) {
  const int cpus = allowed_cpu_count();
  if (cpus < 2) GTEST_SKIP() << "needs two CPUs";
  use_version_2();
  write("sys/fs/cgroup/pod/job/cpu.max", "max 100000");
  EXPECT_EQ(usable_cores(root_), cpus);
  for (const auto& [quota, cores] : {std::pair{10, 1}, {199, 1}, {200, 2}, {900000, cpus}}) {
    use_version_2();
    write("sys/fs/cgroup/pod/cpu.max", concat(quota, " 100"));
    EXPECT_EQ(usable_cores(root_), cores) << quota;
    use_version_1();
    write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100");
    write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", concat(quota));
    EXPECT_EQ(usable_cores(root_), cores) << quota;
    write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1");
    EXPECT_EQ(usable_cores(root_), cpus);
  }
}

TEST_F(Resources, CoresAreThoseOfAllThreads) {
  const int cpus = allowed_cpu_count();
  on_one_cpu([&](int) {
    EXPECT_EQ(usable_cores(root_), 1);
    std::filesystem::create_directories(root_ / concat("proc/self/task/", ::getpid()));
    EXPECT_EQ(usable_cores(root_), cpus);
  });
}

TEST_F(Resources, NodesAreThoseOfTheCallingThread) {
  on_one_cpu([&](int cpu) {
    EXPECT_THAT(allowed_nodes(root_), ElementsAre());
    write("sys/devices/system/node/online", "0-3");
    write("sys/devices/system/node/node0/cpulist", concat(cpu + 1, '-', cpu + 9));
    write("sys/devices/system/node/node1/cpulist", "");
    write("sys/devices/system/node/node2/cpulist", concat("9000-9001,9003,0-", cpu + 1));
    write("sys/devices/system/node/node70/cpulist", concat("9002,", cpu));
    EXPECT_THAT(allowed_nodes(root_), ElementsAre(2, 70));
  });
}

}  // namespace
}  // namespace symmem::detail
