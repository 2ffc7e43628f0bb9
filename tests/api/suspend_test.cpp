// Groups that give their memory back, and obtain it again.

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <optional>
#include <string>
#include <vector>

#include "api/fixture.hpp"
#include "group/group_access.hpp"
#include "group/group_state.hpp"
#include "harness/system.hpp"
#include "runtime/cuda/gpu.hpp"

namespace symmem::testing {
namespace {

SYMMEM_API_SUITE(Suspension, !setup.has_vendor());
SYMMEM_API_SUITE(SuspendedGraphs, setup.backend == Backend::cuda);
SYMMEM_API_SUITE(ManySuspensions, setup.backend == Backend::cuda);
SYMMEM_API_SUITE(SuspendedProcesses, !setup.has_vendor() && setup.in_processes());
SYMMEM_API_SUITE(SuspendedVendors, setup.has_vendor() && setup.in_processes());

const ExpectedError kIsSuspended = {ErrorCode::unavailable, {}, {"suspended", "resume()"}};
/// Of words that have a segment to themselves.
constexpr std::size_t kLargeCount = kMiB;

/// What the system says of the first page: on the host, whether any process has it.
bool has_memory(const RankContext& context, const void* address) {
  if (context.group().device().is_cuda()) return context.runtime().can_reach(address);
  const auto page = static_cast<std::uintptr_t>(::sysconf(_SC_PAGESIZE));
  unsigned char is_resident = 0;
  const auto start = reinterpret_cast<std::uintptr_t>(address) / page * page;
  EXPECT_EQ(::mincore(reinterpret_cast<void*>(start), 1, &is_resident), 0);
  return (is_resident & 1) != 0;
}

/// Collective: each rank reads what the next has just written, through the old address.
void expect_shared(const Member& member, const RankContext& context, const Window<Word>& window,
                   Word value) {
  write(context, window.peer(member.number()), value + member.number());
  member.meet();
  EXPECT_EQ(read(context, window.peer(member.next())),
            Words(window.local().size(), value + member.next()));
  member.meet();
}

TEST_P(Suspension, MemoryGoesAndAddressesContentsAndSignalsComeBack) {
  run(2, [](const Member& member, RankContext& context) {
    const Group& group = context.group();
    const Options options = context.options();
    const Window<Word> window = make_window(context, kLargeCount, 5 + member.number());
    const Buffer<Word> unpaired = allocate(context, 100);
    const void* scratch = (*detail::GroupAccess::state(group).lanes)[0].own;
    write(context, unpaired, 7);
    member.meet();
    window.signal(member.next(), 3, options);
    if (member.is(0)) send(group, unpaired, 1, options);

    group.suspend(Contents::keep);
    group.suspend();
    EXPECT_TRUE(group.is_suspended());
    EXPECT_FALSE(has_memory(context, scratch));
    EXPECT_EQ(has_memory(context, window.local().data()), !group.device().is_cuda());
    group.resume();
    group.resume();
    EXPECT_EQ(read(context, window.peer(member.next())), Words(kLargeCount, 5 + member.next()));
    EXPECT_EQ(read(context, unpaired), Words(100, 7));
    window.wait(member.previous(), 3, options);
    if (member.is(1)) {
      write(context, unpaired, 0);
      receive(group, unpaired, 0, options);
      EXPECT_EQ(read(context, unpaired), Words(100, 7));
    }

    group.suspend();
    for (const void* address : {window.peer(0).data(), window.peer(1).data(), unpaired.data()}) {
      EXPECT_FALSE(has_memory(context, address));
    }
    member.meet();
    group.resume();
    EXPECT_FALSE(group.is_suspended());
    expect_shared(member, context, window, 20);
    expect_sum(context, window.local());
    expect_sum(context, unpaired, Algorithm::automatic);
    expect_working(context);
  });
}

TEST_P(Suspension, CallsInBetweenAreRefusedAndCountForNothing) {
  run(2, [](const Member& member, RankContext& context) {
    const Group& group = context.group();
    const Options options = context.options();
    const Window<Word> window = make_window(context, 100);
    const Buffer<Word> old = window.local();
    member.meet();
    const Request ended = symmem::start(
        group, [&](const Options& aside) { all_reduce(group, old, old, ReduceOp::sum, aside); },
        options);
    group.suspend();
    ended.wait();
    group.check();
    const Buffer<Word> fresh = allocate(context, 100);
    write(context, fresh, 1);
    const std::function<void()> calls[] = {
        [&] { barrier(group, options); },
        [&] { all_reduce(group, old, old, ReduceOp::sum, options); },
        [&] { all_reduce(group, old, old, ReduceOp::sum, {.lane = 9}); },
        [&] { send(group, fresh, 1, options); },
        [&] {
          (void)start_receive(group, {fresh, 1}, options);
        },
        [&] {
          (void)symmem::start(
              group, [](const Options&) {}, options);
        },
        [&] { group.rendezvous(old, options); },
        [&] { group.rendezvous(fresh, options); },
        [&] { group.register_pool(member.make_pool(), Registration::symmetric); },
        [&] { copy(group, old, fresh, options); },
        [&] { window.barrier(0, options); },
        [&] { window.signal(1, 0, options); },
        [&] { window.put(1, fresh, options); },
        [&] { window.get(1, fresh, options); },
        [&] { ExpertExchange(group, {.experts = 2, .top_k = 1, .hidden = 8, .max_tokens = 1}); }};
    for (std::size_t index = 0; member.is(0) && index < std::size(calls); ++index) {
      EXPECT_TRUE(raises(calls[index], kIsSuspended)) << "call " << index;
    }
    group.resume();
    EXPECT_EQ(read(context, fresh), Words(100, 1));
    expect_sum(context, old);

    const std::optional<Request> pending =
        member.is(1) ? std::optional(start_receive(group, {fresh, 0}, options)) : std::nullopt;
    EXPECT_TRUE(raises([&] { group.suspend(); }, {ErrorCode::unavailable, 1, {"in flight"}}));
    EXPECT_FALSE(group.is_suspended());
    pending ? pending->wait() : send(group, old, 1, options);
    group.suspend(Contents::keep);
    group.resume();
    EXPECT_EQ(read(context, fresh), Words(100, member.is(1) ? 3 : 1));
  });
}

TEST_P(Suspension, ASegmentGoesWithTheLastOfItsGroups) {
  run(2, [](const Member& member, RankContext& context) {
    const Group& first = context.group();
    const Group second = member.join({.name = "second"});
    const Pool pool = member.make_pool();
    const Buffer<Word> buffer = pool.allocate<Word>(kLargeCount, context.stream());
    const Window<Word> in_first = first.rendezvous(buffer);
    const Window<Word> in_second = second.rendezvous(buffer);
    // No group has been given the neighbour, so their segment must stay.
    const Window<Word> small = first.rendezvous(pool.allocate<Word>(10, context.stream()));
    const Buffer<Word> neighbour = pool.allocate<Word>(10, context.stream());
    write(context, neighbour, 4);

    first.suspend(Contents::discard);
    expect_shared(member, context, in_second, 10);
    second.suspend(Contents::discard);
    EXPECT_FALSE(has_memory(context, buffer.data()));
    EXPECT_EQ(read(context, neighbour), Words(10, 4));
    first.resume();
    expect_shared(member, context, in_first, 20);
    second.resume();
    EXPECT_EQ(read(context, in_second.peer(member.next())), Words(kLargeCount, 20 + member.next()));

    // One group's wish to keep is enough, and a third's rendezvous brings the segment back.
    first.suspend(Contents::keep);
    second.suspend(Contents::discard);
    const Group third = member.join({.name = "third"});
    const Window<Word> in_third = third.rendezvous(buffer);
    EXPECT_EQ(read(context, in_third.peer(member.next())), Words(kLargeCount, 20 + member.next()));
    second.resume();
    first.resume();
    for (const auto* window : {&in_first, &in_second, &in_third, &small}) {
      expect_shared(member, context, *window, 30);
    }
  });
}

TEST_P(Suspension, ABufferThatNoGroupWasGivenKeepsItsValues) {
  run(2, [](const Member& member, RankContext& context) {
    const Group& first = context.group();
    const Group second = member.join({.name = "second"});
    for (const bool is_older : {false, true}) {
      const Pool pool = member.make_pool();
      const auto make = [&] { return pool.allocate<Word>(100, context.stream()); };
      Buffer<Word> freed = first.rendezvous(make()).local();
      const Buffer<Word> other = second.rendezvous(make()).local();
      Buffer<Word> stranger = is_older ? make() : Buffer<Word>();
      first.suspend();
      freed = {};
      if (!is_older) stranger = make();
      write(context, stranger, 7);
      second.suspend();
      EXPECT_EQ(read(context, stranger), Words(100, 7));
      first.resume();
      second.resume();
    }
  });
}

TEST_P(Suspension, PoolsMayChangeInBetween) {
  run(2, [](const Member& member, RankContext& context) {
    const Group& group = context.group();
    const Pool pool = member.make_pool();
    group.register_pool(pool, Registration::symmetric);
    group.reserve(pool, 4 * kMiB);
    const Buffer<Word> registered = pool.allocate<Word>(100, context.stream());
    std::optional<Window<Word>> window = make_window(context, kLargeCount);
    group.suspend();
    EXPECT_FALSE(has_memory(context, registered.data()));
    if (member.is(1)) {
      window.reset();
      group.pool().trim();
      EXPECT_EQ(group.pool().statistics().segments, 0U);
    }
    group.resume();
    if (window) {
      window->put(1, registered, context.options());
      EXPECT_EQ(read(context, window->peer(1).first(100)), read(context, registered));
    }
    member.meet();
    expect_sum(context, registered);
  });
}

TEST_P(Suspension, AnExpertExchangeGoesOnEvenBetweenItsHalves) {
  run(2, [](const Member& member, RankContext& context) {
    const Group& group = context.group();
    const Options options = context.options();
    constexpr std::size_t kHidden = 64;
    const std::array<std::size_t, 2> experts_by_rank = {1, 2};
    const ExpertOptions shape = {.experts = 3,
                                 .top_k = 1,
                                 .hidden = kHidden,
                                 .max_tokens = 1,
                                 .type = DataType::int32,
                                 .experts_by_rank = experts_by_rank};
    ExpertExchange exchange(group, shape, options);
    const Pool pool = member.make_pool();
    const auto make = [&](std::size_t count) { return pool.allocate<Word>(count, options.stream); };
    const Buffer<Word> token = make(kHidden);
    const Buffer<Word> rows = make(2 * kHidden);
    const Buffer<Word> expert = make(1);
    const Buffer<Word> routes = make(2);
    const ExpertPayload payload{{token, 1, kHidden}, {rows, 2, kHidden}};
    write(context, expert, member.next());
    member.meet();
    const auto dispatch = [&](Phase phase, Word value) {
      write(context, token, value + member.number());
      exchange.dispatch_fixed({&payload, 1}, expert, {}, {.routes = routes}, phase, options);
    };
    const auto arrived = [&] {
      return read(context, rows.slice(member.next() * kHidden, kHidden));
    };
    for (const Word value : {10, 20}) {
      dispatch(Phase::both, value);
      group.suspend();
      EXPECT_FALSE(has_memory(context, exchange.buffers().routes.data()));
      member.meet();
      group.resume();
      EXPECT_EQ(arrived(), Words(kHidden, value + member.next()));
    }
    // The rows lie with a rank that has yet to begin the call. A second dispatch would wait for it.
    exchange = ExpertExchange(group, shape, options);
    if (member.is(0)) dispatch(Phase::send, 30);
    group.suspend();
    group.resume();
    if (member.is(1)) dispatch(Phase::send, 30);
    dispatch(Phase::receive, 30);
    EXPECT_EQ(arrived(), Words(kHidden, 30 + member.next()));
  });
}

TEST_P(Suspension, BuffersOutliveAGroupThatEndsInBetween) {
  start(2, [](const Member& member) {
    for (const bool closes : {true, false}) {
      const RankContext context(member.join());
      std::optional<Group> group = member.join({.name = "ending"});
      const Buffer<Word> buffer = group->allocate<Word>(kLargeCount, context.stream());
      write(context, buffer, 8);
      group->rendezvous(buffer);
      group->suspend(Contents::keep);
      if (closes) {
        group->close();
        EXPECT_TRUE(rejects([&] { group->resume(); }, {"closed"}));
      }
      group.reset();
      EXPECT_EQ(read(context, buffer), Words(kLargeCount, 8));
      member.meet();
    }
  });
}

/// The GPU's free memory counts other programs too, so none may start meanwhile.
void replay_between_suspensions(const Member& member, int cycles) {
  const auto& gpu = detail::cu::Gpu::get(member.device().index());
  const auto settled_free_bytes = [&] {
    member.meet();
    const auto bytes = static_cast<double>(gpu.free_memory());
    member.meet();
    return bytes;
  };
  // It has loaded the kernels, which are no group's.
  RankContext warm(member.join({.name = "warm"}));
  warm.replay(warm.capture([&] { barrier(warm.group(), warm.options()); }));
  warm.synchronize();
  const double at_first = settled_free_bytes();

  const Group group = member.join();
  const Buffer<Word> large = group.allocate<Word>(kLargeCount, warm.stream());
  const Window<Word> window = group.rendezvous(large);
  const Buffer<Word> small = large.slice(0, 1000);
  const Buffer<Word> unpaired = group.allocate<Word>(100'000, warm.stream());
  const double awake = settled_free_bytes();
  const selftest::Graph graph = warm.capture([&] {
    for (const Buffer<Word>& each : {small, large, unpaired}) {
      all_reduce(group, each, each, ReduceOp::sum, warm.options());
    }
    window.barrier(0, warm.options());
  });
  double asleep = 0;
  int descriptors = 0;
  for (int cycle = 0; cycle < cycles; ++cycle) {
    const bool is_checked = cycle % 3 == 0;
    if (is_checked) write(warm, large, cycle + member.number());
    if (is_checked) write(warm, unpaired, -cycle);
    group.suspend(is_checked ? Contents::keep : Contents::discard);
    if (cycle == 1 || cycle == cycles - 1) {
      const double free_bytes = settled_free_bytes();
      // Counting opens one, which another thread would count.
      const int open = member.is(0) ? count_descriptors() : 0;
      member.meet();
      EXPECT_GE(free_bytes - awake, 0.95 * (at_first - awake));
      EXPECT_GE(free_bytes, std::exchange(asleep, free_bytes));
      EXPECT_TRUE(cycle == 1 || open == descriptors) << open << " after " << descriptors;
      descriptors = open;
    }
    group.resume();
    if (!is_checked) continue;
    warm.replay(graph);
    group.synchronize(warm.stream());
    Words sums(kLargeCount, 2 * cycle + 1);
    std::fill_n(sums.begin(), small.size(), 4 * cycle + 2);
    ASSERT_EQ(read(warm, large), sums);
    ASSERT_EQ(read(warm, unpaired), Words(unpaired.size(), -2 * cycle));
  }
  EXPECT_GT(at_first, awake);
  member.meet();
}

TEST_P(SuspendedGraphs, ReplayExactly) {
  start(2, [](const Member& member) { replay_between_suspensions(member, 4); });
}

TEST_P(ManySuspensions, LeakNothing) {
  start(
      2, [](const Member& member) { replay_between_suspensions(member, 100); }, kUnhurried);
}

TEST_P(SuspendedProcesses, SurvivorsOfADeathShrinkAndKeepTheirContents) {
  const auto body = [](const Member& member) {
    const RankContext context(member.join());
    const Group& group = context.group();
    const Buffer<Word> buffer = make_window(context, kLargeCount, 6).local();
    group.suspend(Contents::keep);
    member.meet();
    if (member.is(1)) member.die();
    EXPECT_TRUE(raises([&] { group.resume(); }, {ErrorCode::peer_lost, 1}));
    EXPECT_TRUE(member.follows_death_promptly());
    const RankContext survivors(group.shrink());
    EXPECT_EQ(read(context, buffer), Words(kLargeCount, 6));
    survivors.group().rendezvous(buffer);
    expect_sum(survivors, buffer);
    survivors.group().suspend();
    EXPECT_FALSE(has_memory(context, buffer.data()));
    member.meet();
  };
  start(3, body, with_death_of(1));
}

TEST_P(SuspendedVendors, SayWhyTheyCannot) {
  run(2, [](const Member&, RankContext& context) {
    EXPECT_TRUE(raises([&] { context.group().suspend(); },
                       {ErrorCode::unavailable, {}, {"cannot give its memory back", "cuda"}}));
    expect_working(context);
  });
}

}  // namespace
}  // namespace symmem::testing
