#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <random>
#include <thread>

#include "api/fixture.hpp"
#include "support/sanitizers.hpp"

namespace symmem::testing {
namespace {

/// Without a group, NVSHMEM has no memory.
SYMMEM_API_SUITE(Pools, !setup.in_processes() && setup.backend != Backend::nvshmem);
SYMMEM_API_SUITE(PooledBuffers, !setup.is_time_sliced());
SYMMEM_API_SUITE(HostPools, !setup.on_gpu());
SYMMEM_API_SUITE(GpuPools, setup.on_gpu() && !setup.in_processes());

TEST_P(Pools, CountCacheLimitAndTrim) {
  start(1, [](const Member& member) {
    const Pool pool = member.make_pool();
    const auto allocate_mib = [&](std::size_t count) { return pool.allocate<char>(count * kMiB); };
    const Buffer<char> kept = allocate_mib(4);
    EXPECT_EQ(kept.device(), member.device());
    const char* const address = allocate_mib(8).data();
    EXPECT_EQ(allocate_mib(8).data(), address);
    const auto figures = [&] {
      const PoolStatistics it = pool.statistics();
      return std::vector{it.used_bytes / kMiB,     it.peak_used_bytes / kMiB,
                         it.reserved_bytes / kMiB, it.segments,
                         it.allocations,           it.cache_hits};
    };
    EXPECT_EQ(figures(), (std::vector<std::size_t>{4, 12, 12, 2, 3, 1}));
    pool.trim();
    EXPECT_EQ(figures(), (std::vector<std::size_t>{4, 12, 4, 1, 3, 1}));

    pool.set_limit(16 * kMiB);
    EXPECT_TRUE(raises([&] { allocate_mib(14); }, {ErrorCode::out_of_memory, {}, {"16 MiB"}}));
    allocate_mib(10);
    allocate_mib(12);  // The cached segment makes room.
    EXPECT_EQ(pool.statistics().reserved_bytes, 16 * kMiB);
  });
}

TEST_P(Pools, StayBoundedWhenSizesVary) {
  start(1, [](const Member& member) {
    const Pool pool = member.make_pool();
    std::minstd_rand random(1);
    std::array<Buffer<char>, 2> held;
    // Sizes that keep rising fit no cached segment.
    for (std::size_t turn = 0; turn < 120; ++turn) {
      held[turn % 2] = pool.allocate<char>(turn % 3 == 0 ? random() % kMiB : turn * kMiB / 4);
      const PoolStatistics figures = pool.statistics();
      ASSERT_LE(figures.reserved_bytes, 2 * figures.peak_used_bytes + 8 * kMiB) << turn;
    }
  });
}

TEST_P(Pools, PickTheSameBlocksWhateverTheOrderOfFreeing) {
  start(1, [](const Member& member) {
    const Pool pool = member.make_pool();
    const auto addresses_after_freeing = [&](const std::array<int, 4>& order) {
      std::vector<Buffer<char>> buffers;
      std::vector<void*> addresses;
      for (const std::size_t bytes : {1000UL, 1000UL, 2 * kMiB, 2 * kMiB}) {
        addresses.push_back(buffers.emplace_back(pool.allocate<char>(bytes)).data());
      }
      for (const int index : order) buffers[index] = {};
      return addresses;
    };
    std::array order = {0, 1, 2, 3};
    const std::vector<void*> first = addresses_after_freeing(order);
    while (std::ranges::next_permutation(order).found) {
      EXPECT_EQ(addresses_after_freeing(order), first);
    }
  });
}

TEST_P(Pools, ServeSeveralThreadsAtOnce) {
  start(1, [](const Member& member) {
    const RankContext context(member.join());
    const auto churn = [&](int seed) {
      std::minstd_rand random(seed);
      std::array<Buffer<Word>, 4> held;
      for (int turn = 0; turn < 200; ++turn) {
        Buffer<Word>& buffer = held[random() % held.size()];
        ASSERT_EQ(read(context, buffer), Words(buffer.size(), seed));
        buffer = allocate(context, random() % 20'000);
        write(context, buffer, seed);
      }
    };
    std::vector<std::jthread> threads;
    for (const int seed : {1, 2, 3}) threads.emplace_back(run_reporting_exceptions, churn, seed);
    threads.clear();
    EXPECT_EQ(context.group().pool().statistics().used_bytes, 0);
  });
}

TEST_P(GpuPools, ReuseABlockInStreamOrder) {
  run(2, [](const Member& member, RankContext& first) {
    const RankContext second(first.group());
    const Window<Word> gate = make_window(first, 1000, 1);
    std::optional<Buffer<Word>> buffer = allocate(first, 1000);
    member.meet();
    if (member.is(1)) {
      sleep_ms(50);
      gate.signal(0, 0, first.options());
      first.synchronize();
      return;
    }
    const Word* const block = buffer->data();
    gate.wait(1, 0, first.options());
    copy(first.group(), gate.local(), *buffer, first.options());
    buffer.reset();

    const Buffer<Word> reused = allocate(second, 1000);
    ASSERT_EQ(reused.data(), block);
    write(second, reused, 2);
    first.synchronize();
    EXPECT_EQ(read(second, reused), Words(1000, 2));
  });
}

TEST_P(PooledBuffers, AreAllocatedWithoutWaitingForAPeer) {
  run(2, [](const Member& member, RankContext& context) {
    if (member.is(1)) barrier(context.group(), context.options());
    if (member.is(0)) sleep_ms(20);
    const Buffer<Word> buffer = allocate(context, kMiB);
    if (member.is(0)) barrier(context.group(), context.options());
    context.synchronize();

    if (member.is(1)) {
      EXPECT_TRUE(raises([&] { allocate(context, kMiB * kMiB * 16); }, {ErrorCode::out_of_memory}));
    }
    context.group().rendezvous(buffer, context.options());
    expect_sum(context, buffer);
    expect_sum(context, make_window(context, 1000).local());
  });
}

TEST_P(PooledBuffers, MeetAgainWhenAllocatedAgainButKeepTheirMapping) {
  run(2, [](const Member& member, RankContext& context) {
    const Group& group = context.group();
    const Word* const peers = make_window(context, 1000).peer(member.next()).data();
    const Buffer<Word> buffer = allocate(context, 1000);
    member.meet();
    // Its segment is mapped, so collectives use it in place even so.
    expect_sum(context, buffer);

    if (member.is(0)) sleep_ms(50);
    write(context, buffer, 7 + member.number());
    const Window<Word> window = group.rendezvous(buffer, context.options());
    EXPECT_EQ(window.peer(member.next()).data(), peers);
    EXPECT_EQ(read(context, window.peer(member.next())), Words(1000, 7 + member.next()));
    member.meet();
  });
}

/// Whether `work` ran to its end, on a thread that any system call kills. Nothing if the kernel
/// cannot arrange that.
std::optional<bool> runs_without_system_calls(const std::function<void()>& work) {
  std::array<sock_filter, 4> filter = {
      {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
       BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit, 0, 1),
       BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
       BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_THREAD)}};
  const sock_fprog program = {filter.size(), filter.data()};
  std::optional<bool> has_finished;
  std::thread([&] {
    work();  // A thread's first use of the heap maps memory.
    if (::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0) return;
    if (::prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) != 0) return;
    has_finished = false;
    work();
    has_finished = true;
    ::syscall(SYS_exit, 0);  // The usual end of a thread makes other calls.
  }).join();
  return has_finished;
}

TEST_P(HostPools, RepeatARendezvousWithNoSystemCallAndNoPeer) {
#if defined(SYMMEM_ASAN) || defined(SYMMEM_TSAN)
  GTEST_SKIP() << "a sanitizer makes system calls of its own";
#endif
  run(2, [](const Member& member, RankContext& context) {
    const std::optional<bool> control = runs_without_system_calls([] { ::getppid(); });
    if (!control) GTEST_SKIP() << "there is no seccomp filter here";
    ASSERT_FALSE(*control);
    const Buffer<Word> buffer = make_window(context, 1000).local();
    const auto cycle = [&] {
      for (int turn = 0; turn < 1000; ++turn) {
        allocate(context, 1000);
        context.group().rendezvous(buffer);
      }
    };
    // One rank at a time, which no exchange would survive.
    for (int turn = 0; turn < 2; ++turn) {
      member.meet();
      if (member.is(turn)) {
        EXPECT_EQ(runs_without_system_calls(cycle), true);
      }
    }
    member.meet();
    expect_sum(context, make_window(context, 1000).local());
  });
}

}  // namespace
}  // namespace symmem::testing
