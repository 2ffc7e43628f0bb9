#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <optional>

#include "api/fixture.hpp"
#include "harness/system.hpp"

namespace symmem::testing {
namespace {

SYMMEM_API_SUITE(Lifetime, true);
SYMMEM_API_SUITE(Teardown, !setup.is_time_sliced());
SYMMEM_API_SUITE(Exits, setup.in_processes());
SYMMEM_API_SUITE(Confined, setup.in_processes());
/// For the GPU backends, see tests/vendor.
SYMMEM_API_SUITE(HostResources, setup.in_processes() && !setup.on_gpu());

TEST_P(Lifetime, AWindowOutlivesThePeersBufferAndGroup) {
  start(2, [](const Member& member) {
    std::optional<RankContext> context(member.join());
    std::optional window = make_window(*context, 1000, 40 + member.number());
    if (member.is(0)) {
      window.reset();
      context->group().pool().trim();
      context.reset();
      return;
    }
    member.meet();
    sleep_ms(50);  // For the peer's process to end too.
    EXPECT_EQ(read(*context, window->peer(0)), Words(1000, 40));
    context->group().close();
    EXPECT_EQ(read(*context, window->peer(0)), Words(1000, 40));
  });
}

TEST_P(Teardown, WorksInEveryOrder) {
  start(2, [](const Member& member) {
    const RankContext keeper(member.join());  // Its stream outlives the buffers.
    std::array order = {0, 1, 2, 3};
    do {
      SCOPED_TRACE(::testing::PrintToString(order));
      std::optional group = member.join();
      std::optional pool = member.make_pool();
      std::optional buffer = pool->allocate<Word>(100, keeper.stream());
      write(keeper, *buffer, 21);
      std::optional window = group->rendezvous(*buffer, keeper.options());
      // On a GPU this is still queued on rank 0 when its destructors run.
      if (member.is(1)) sleep_ms(2);
      all_reduce(*group, *buffer, *buffer, ReduceOp::sum, keeper.options());
      for (const int which : order) {
        if (which == 0) buffer.reset();
        if (which == 1) window.reset();
        if (which == 2) pool.reset();
        if (which == 3) group.reset();
      }
      keeper.synchronize();
      member.meet();
    } while (std::ranges::next_permutation(order).found);
    expect_working(member.join());
  });
}

TEST_P(Teardown, AClosedGroupRefusesWorkAndMayBeClosedAgain) {
  run(2, [](const Member& member, RankContext& context) {
    const Group& group = context.group();
    const Window<Word> window = make_window(context, 100, 21);
    const Buffer<Word> buffer = window.local();
    if (member.is(1)) sleep_ms(20);
    all_reduce(group, buffer, buffer, ReduceOp::sum, context.options());
    group.close();
    group.close();
    const auto expect_refused = [](const std::function<void()>& call) {
      EXPECT_TRUE(rejects(call, {"closed"}));
    };
    expect_refused([&] { all_reduce(group, buffer, buffer, ReduceOp::sum, context.options()); });
    expect_refused([&] { barrier(group, context.options()); });
    expect_refused([&] { group.rendezvous(buffer, context.options()); });
    expect_refused([&] { window.signal(0, 0, context.options()); });
    expect_refused([&] { window.barrier(0, context.options()); });
    expect_refused([&] { static_cast<void>(group.subgroup(std::array{0, 1})); });
    EXPECT_EQ(read(context, buffer), Words(100, 42));
    expect_working(member.join());
  });
}

TEST_P(Exits, NeedNoCloseAndAForkedChildDisturbsNothing) {
  start(2, [](const Member& member) {
    static std::optional<Group> group = member.join();  // Destroyed at exit, in the child too.
    static std::optional window = group->rendezvous(group->allocate<Word>(100));
    run_processes(1, [](int) {
      EXPECT_TRUE(rejects([] { barrier(*group); }, {"forked"}));
      group->close();
      window.reset();
      group.reset();
    });
    const RankContext context(*group);
    expect_sum(context, window->local());
    member.meet();
    std::exit(EXIT_SUCCESS);  // With `bench` still holding the group.
  });
}

TEST_P(HostResources, ReturnAfter2000CyclesOfWhichSomeFail) {
  start(2, [](const Member& member) {
    limit_descriptors(256);
    const auto usage = [] {
      return std::array{count_descriptors(), count_shared_mappings(), count_threads()};
    };
    const auto at_start = usage();
    {
      const Group group = member.join();
      const auto cycle = [&](int turn) {
        const bool differs = turn % 7 == 3;
        const auto buffer = group.allocate<Word>(1 + 3 * turn + (differs ? member.number() : 0));
        if (differs) {
          EXPECT_TRUE(raises([&] { group.rendezvous(buffer); }, {ErrorCode::mismatch}));
        } else {
          group.rendezvous(buffer).barrier();
        }
      };
      const auto run_cycles = [&](int first, int end) {
        for (int turn = first; turn < end; ++turn) {
          cycle(turn);
          if (turn % 5 == 4) group.pool().trim();
        }
        EXPECT_EQ(group.pool().statistics().reserved_bytes, 0);
        return usage();
      };
      const auto [descriptors, mappings, threads] = run_cycles(0, 10);
      const auto at_end = run_cycles(10, 2000);
      EXPECT_EQ(at_end[0], descriptors);
      // The peer's last segment is unmapped a moment after it has been released.
      EXPECT_LE(at_end[1], mappings + 1);
      EXPECT_EQ(at_end[2], threads);
    }
    EXPECT_EQ(usage(), at_start);
  });
}

// The kernel frees what has no name when its last holder dies.
TEST_P(Exits, OfAllRanksByAKillLeaveNothingThatHasAName) {
  const std::string job = "killed-" + std::to_string(::getpid());
  const auto body = [&](const Member& member) {
    ::setenv("SYMMEM_JOB", job.c_str(), 1);
    const std::set<std::string> before = held_files();
    const RankContext context(member.join());
    const Window<Word> window = make_window(context, 100);
    expect_sum(context, window.local());
    const std::set<std::string> after = held_files();
    EXPECT_GT(after.size(), before.size());
    for (const std::string& file : after) {
      const bool is_nameless = !file.starts_with('/') || file.ends_with(" (deleted)");
      // NVSHMEM makes these for ranks that share a GPU; the manual says that they can be left.
      const bool is_nvshmems =
          GetParam().backend == Backend::nvshmem && device_count() < member.size() &&
          (file.starts_with("/dev/shm/mps_shm_") || file.starts_with("/dev/shm/cuda.shm."));
      EXPECT_TRUE(before.contains(file) || is_nameless || file.starts_with("/dev/nvidia") ||
                  is_nvshmems)
          << file;
    }
    member.meet();
    member.die();
  };
  for (int attempt = 0; attempt < 2; ++attempt) {
    start(2, body, {.dies_by_signal = {{0, SIGKILL}, {1, SIGKILL}}});
  }
}

/// As a container's default profile does.
bool forbid_access_to_other_processes() {
  std::vector<sock_filter> filter = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0)};
  for (const unsigned call :
       {SYS_ptrace, SYS_pidfd_open, SYS_pidfd_getfd, SYS_process_vm_readv, SYS_process_vm_writev}) {
    filter.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1));
    filter.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM));
  }
  filter.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW));
  const sock_fprog program = {static_cast<unsigned short>(filter.size()), filter.data()};
  return ::prctl(PR_SET_DUMPABLE, 0) == 0 && ::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
         ::prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0;
}

TEST_P(Confined, RanksNeedNoPrivilegeAndNoTemporaryDirectory) {
  start(3, [](const Member& member) {
    // Who may open a GPU is for its administrator to say.
    if (!member.device().is_cuda()) become_nobody();
    if (!forbid_access_to_other_processes()) GTEST_SKIP() << "this kernel has no seccomp filters";
    const std::array<std::string, 3> directories = {"/" + std::string(199, 'x'), "/proc", ""};
    ::setenv("TMPDIR", directories[member.number()].c_str(), 1);
    expect_working(member.join());
  });
}

}  // namespace
}  // namespace symmem::testing
