// A random rank is killed at a random moment. A run's number is its seed.

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <numeric>
#include <optional>
#include <random>
#include <thread>

#include "api/fixture.hpp"
#include "api/random_calls.hpp"
#include "endurance/length.hpp"
#include "harness/system.hpp"

namespace symmem::testing {
namespace {

using std::chrono::microseconds;

SYMMEM_API_SUITE(KillsAtRandom, setup.in_processes() && !setup.on_gpu());

constexpr int kMostKillRanks = 6;

enum class Phase : std::uint8_t { forming, setting_up, collectives };

struct KillPlan {
  explicit KillPlan(int number) : seed(number) {
    std::mt19937 random(seed);
    ranks = 2 + static_cast<int>(random() % (kMostKillRanks - 1));
    victim = static_cast<int>(random() % ranks);
    phase = std::array{Phase::forming, Phase::setting_up, Phase::setting_up, Phase::collectives,
                       Phase::collectives}[random() % 5];
    // Forming takes a few milliseconds.
    delay = microseconds(random() % (phase == Phase::forming ? 10'000 : 20'000));
    if (ranks > 2 && phase != Phase::forming && random() % 3 == 0) {
      second_victim = (victim + 1 + static_cast<int>(random() % (ranks - 1))) % ranks;
      second_delay = microseconds(random() % 20'000);
    }
  }

  int seed;
  int ranks;
  int victim;
  Phase phase;
  /// From the start of the phase.
  microseconds delay;
  /// Dies while the survivors shrink, or just after.
  std::optional<int> second_victim;
  microseconds second_delay{};
};

/// What the survivors of one run saw, by rank.
struct Reports {
  /// How long after the death it was raised.
  std::array<Duration, kMostKillRanks> delays;
};

void die_after(const Member& member, microseconds delay) {
  std::thread([&member, delay] {
    std::this_thread::sleep_for(delay);
    member.die();
  }).detach();
}

[[noreturn]] void set_up_forever(const Group& group) {
  std::vector<int> everyone(group.size());
  std::iota(everyone.begin(), everyone.end(), 0);
  for (int turn = 0;; ++turn) {
    const Pool pool;
    if (turn % 2 == 0) group.register_pool(pool, Registration::symmetric);
    const Buffer<Word> buffer = pool.allocate<Word>(1000);
    std::ranges::fill(buffer, turn + group.rank());
    const Window<Word> window = group.rendezvous(buffer);
    for (const int peer : everyone) EXPECT_EQ(window.peer(peer).back(), turn + peer);
    window.barrier();
    if (turn % 2 == 0) group.deregister_pool(pool);
    if (turn % 2 == 1) barrier(group.subgroup(everyone));
  }
}

/// Shrinks until the group works and has only the ranks that are to survive.
void recover(const Member& member, const KillPlan& plan, Group group) {
  if (plan.second_victim == member.number()) die_after(member, plan.second_delay);
  std::vector<int> survivors(plan.ranks);
  std::iota(survivors.begin(), survivors.end(), 0);
  std::erase_if(survivors,
                [&](int rank) { return rank == plan.victim || rank == plan.second_victim; });

  group = group.shrink();
  if (group.size() > std::ssize(survivors)) {
    const auto meet_forever = [&] {
      while (true) barrier(group);
    };
    EXPECT_TRUE(raises(meet_forever, {ErrorCode::peer_lost}));
    group = group.shrink();
  }
  EXPECT_TRUE(std::ranges::equal(group.global_ranks(), survivors));
  expect_working(group);
}

void take_part(const Member& member, const KillPlan& plan, Reports& reports) {
  const auto begin = [&](Phase phase) {
    if (phase != plan.phase) return;
    member.meet();
    if (member.is(plan.victim)) die_after(member, plan.delay);
  };
  std::optional<RankContext> context;
  std::optional<RandomCalls> calls;
  try {
    begin(Phase::forming);
    context.emplace(member.join({.timeout = std::chrono::seconds(15)}));
    begin(Phase::setting_up);
    if (plan.phase != Phase::collectives) set_up_forever(context->group());
    calls.emplace(*context, plan.seed, 40'000);
    begin(Phase::collectives);
    while (true) calls->make_one();
  } catch (const Error& error) {
    reports.delays[member.number()] = member.time_since_death();
    EXPECT_TRUE(member.follows_death_promptly()) << error.what();
    EXPECT_TRUE(matches(error, {ErrorCode::peer_lost, plan.victim}));
  }
  if (calls) calls->check_log();
  member.meet();
  if (plan.phase != Phase::forming) recover(member, plan, context->group());
}

TEST_P(KillsAtRandom, LeaveNoSurvivorHungWrongOrLeaking) {
  const int runs = is_full_run ? 1000 : 30;
  std::vector<Duration> delays;
  int second_deaths = 0;
  for (int number = 0; number < runs && !HasFailure(); ++number) {
    SCOPED_TRACE("run " + std::to_string(number));
    const KillPlan plan(number);
    const Shared<Reports> reports;
    ProcessOptions options = with_death_of(plan.victim);
    if (plan.second_victim) options.dies_by_signal[*plan.second_victim] = SIGKILL;
    const auto body = [&](const Member& member) {
      const auto usage = [] { return std::array{count_descriptors(), count_shared_mappings()}; };
      const auto before = usage();
      const int threads = count_threads();
      take_part(member, plan, *reports);
      EXPECT_EQ(usage(), before);
      // A thread that has been joined may stay listed for a moment.
      wait_until([&] { return count_threads() == threads; });
    };
    start(plan.ranks, body, options);

    delays.push_back(std::ranges::max(reports->delays));
    second_deaths += plan.second_victim ? 1 : 0;
  }
  ASSERT_FALSE(delays.empty());
  std::ranges::sort(delays);
  const auto in_ms = [](Duration delay) { return static_cast<double>(delay.count()) / 1e6; };
  std::printf(
      "In %zu runs the last survivor raised after %.1f ms (median), %.1f ms (worst); %d had a "
      "second death.\n",
      delays.size(), in_ms(delays[delays.size() / 2]), in_ms(delays.back()), second_deaths);
}

}  // namespace
}  // namespace symmem::testing
