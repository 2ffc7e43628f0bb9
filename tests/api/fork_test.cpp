// What a child of fork makes of its parent's memory.

#include <algorithm>
#include <chrono>
#include <optional>
#include <thread>
#include <tuple>

#include <symmem/allocator.h>

#include "api/fixture.hpp"
#include "support/sanitizers.hpp"

namespace symmem::testing {
namespace {

SYMMEM_API_SUITE(Forks, !setup.on_gpu() && setup.in_processes());

TEST_P(Forks, StartWithEmptyPoolsAndNeverReuseWhatTheyInherit) {
  start(1, [](const Member& parent) {
    const Group group = parent.join();
    const Pool pool = group.pool();
    Buffer<Word> inherited = group.rendezvous(pool.allocate<Word>(100)).local();
    std::ignore = pool.allocate<Word>(100);
    std::ranges::fill(inherited, 7);
    void* const from_c = symmem_alloc(100, -1, nullptr);

    start(2, [&](const Member& child) {
      EXPECT_EQ(pool.statistics().reserved_bytes, 0);
      const RankContext context(child.join());
      EXPECT_TRUE(rejects([&] { context.group().rendezvous(inherited); }, {"forked"}));
      EXPECT_EQ(inherited[0], 7);
      inherited = {};
      symmem_free(from_c, 100, -1, nullptr);
      EXPECT_STREQ(symmem_allocator_error(), "");
      EXPECT_NE(symmem_alloc(100, -1, nullptr), from_c);
      for (int turn = 0; turn < 2; ++turn) {
        expect_sum(context, context.group().rendezvous(pool.allocate<Word>(100)).local());
      }
      EXPECT_EQ(pool.statistics().used_bytes, 0);
      EXPECT_EQ(pool.statistics().cache_hits, 1);
    });
    EXPECT_EQ(std::ranges::count(inherited, 7), 100);
    EXPECT_EQ(pool.statistics().allocations, 2);
  });
}

TEST_P(Forks, MayCatchAnyLockHeld) {
#if defined(SYMMEM_ASAN) || defined(SYMMEM_TSAN)
  GTEST_SKIP() << "a sanitizer's own locks do not survive such a fork";
#endif
  start(1, [](const Member& member) {
    const Group group = member.join();
    std::optional<Pool> pool = member.make_pool();
    std::optional window = group.rendezvous(pool->allocate<Word>(100));
    const std::jthread churn([&](const std::stop_token& token) {
      for (int turn = 0; !token.stop_requested(); ++turn) {
        group.rendezvous(pool->allocate<Word>(100));
        symmem_free(symmem_alloc(100, -1, nullptr), 100, -1, nullptr);
        if (turn % 1000 != 0) continue;
        std::ignore = pool->allocate<Word>(kMiB);
        pool->trim();
      }
    });
    const auto child = [&](int) {
      window.reset();
      pool->allocate<Word>(100)[0] = 1;
      pool.reset();
      EXPECT_NE(symmem_alloc(100, -1, nullptr), nullptr);
    };
    for (int turn = 0; turn < 40; ++turn) {
      run_processes(1, child, {.watchdog = std::chrono::seconds(20)});
    }
  });
}

}  // namespace
}  // namespace symmem::testing
