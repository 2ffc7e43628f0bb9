// Random operations for a long time, with more ranks than cores.

#include <malloc.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <fstream>
#include <random>
#include <string>

#include "api/fixture.hpp"
#include "api/random_calls.hpp"
#include "endurance/length.hpp"
#include "harness/system.hpp"

namespace symmem::testing {
namespace {

SYMMEM_API_SUITE(Soak, setup.in_processes() && !setup.on_gpu());

constexpr int kCallsPerRound = 300;
/// By then every cache has its final size.
constexpr int kWarmRounds = 3;

struct Usage {
  int descriptors = count_descriptors();
  int mappings = count_shared_mappings();
  std::size_t heap_bytes = ::mallinfo2().uordblks + ::mallinfo2().hblkhd;
};

/// Of this process's private memory, in KiB.
long resident_size() {
  ::malloc_trim(0);
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word && word != "RssAnon:";) continue;
  long size = 0;
  status >> size;
  return size;
}

void keep_to_two_cores() {
  cpu_set_t cores;
  ASSERT_EQ(::sched_getaffinity(0, sizeof(cores), &cores), 0);
  for (int core = CPU_SETSIZE - 1; CPU_COUNT(&cores) > 2; --core) CPU_CLR(core, &cores);
  ASSERT_EQ(::sched_setaffinity(0, sizeof(cores), &cores), 0);
}

/// Buffers, signals, a failed rendezvous and a subgroup, all of which are gone afterwards.
void churn(const Member& member, const RankContext& context, std::mt19937& random) {
  const Group& group = context.group();
  const Pool pool;
  for (Word turn = 0; turn < 4; ++turn) {
    const Window<Word> window = group.rendezvous(pool.allocate<Word>(1 + random() % 100'000));
    window.peer(member.next()).back() = turn + member.number();
    window.signal(member.next(), 1);
    window.wait(member.previous(), 1);
    EXPECT_EQ(window.peer(member.number()).back(), turn + member.previous());
    expect_sum(context, window.local());
  }
  EXPECT_TRUE(raises([&] { group.rendezvous(Pool().allocate<Word>(member.number())); },
                     {ErrorCode::mismatch}));

  std::vector<int> ranks = {0, 1, 2, 3, 4, 5, 6, 7};
  std::ranges::shuffle(ranks, random);
  ranks.resize(1 + random() % ranks.size());
  if (std::ranges::count(ranks, member.number()) != 0) expect_working(group.subgroup(ranks));
}

TEST_P(Soak, EightRanksOnTwoCoresStayExactAndFlat) {
  const std::chrono::seconds length(is_full_run ? 600 : 3);
  const auto body = [&](const Member& member) {
    keep_to_two_cores();
    // On a busy machine, a rank at low priority may not run for a long while.
    RankContext context(member.join({.timeout = std::chrono::minutes(2)}));
    RandomCalls calls(context, 1, 50'000);
    std::mt19937 random(2);
    const auto run_round = [&] {
      for (int call = 0; call < kCallsPerRound; ++call) calls.make_one();
      calls.check();
      churn(member, context, random);
      return Usage();
    };
    for (int round = 1; round < kWarmRounds; ++round) run_round();
    const Usage warm = run_round();
    const long warm_resident = resident_size();

    const auto end = std::chrono::steady_clock::now() + length;
    Usage usage = warm;
    long rounds = 0;
    for (std::array stop = {0}; stop[0] == 0; ++rounds) {
      usage = run_round();
      EXPECT_EQ(usage.descriptors, warm.descriptors);
      // A peer's last segment is unmapped a moment after it has been released.
      EXPECT_LE(usage.mappings, warm.mappings + member.size());
      // Freed blocks that malloc keeps for a thread count as in use.
      EXPECT_LE(usage.heap_bytes, warm.heap_bytes + 256 * kKiB);
      stop[0] = HasFailure() || std::chrono::steady_clock::now() >= end ? 1 : 0;
      all_reduce(context.group(), stop, stop, ReduceOp::max);
    }
    const long resident = resident_size();
    EXPECT_LE(resident, warm_resident + 2048);
    if (!member.is(0)) return;
    std::printf(
        "%ld calls and %ld rounds of set-up. Rank 0 went from %d to %d descriptors, %d to %d "
        "shared "
        "mappings, %zu to %zu KiB of heap, and %ld to %ld KiB of private memory.\n",
        rounds * kCallsPerRound, rounds, warm.descriptors, usage.descriptors, warm.mappings,
        usage.mappings, warm.heap_bytes / kKiB, usage.heap_bytes / kKiB, warm_resident, resident);
  };
  start(8, body, {.watchdog = length + kUnhurried.watchdog});
}

}  // namespace
}  // namespace symmem::testing
