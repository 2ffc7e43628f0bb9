#include <array>
#include <optional>

#include "api/fixture.hpp"

namespace symmem::testing {
namespace {

SYMMEM_API_SUITE(Registrations, !setup.is_time_sliced());
SYMMEM_API_SUITE(NcclWindows, setup.backend == Backend::nccl && !setup.in_processes());
SYMMEM_API_SUITE(GraphRegistrations, setup.on_gpu() && !setup.in_processes());

/// Each such buffer takes a segment of its own.
Buffer<Word> allocate_mib(const Pool& pool, const RankContext& context, std::size_t count = 2) {
  return pool.allocate<Word>(count * kMiB / sizeof(Word), context.stream());
}

/// Collective: checks what the group says of the buffer, and how a collective treats it.
void expect_registered(const RankContext& context, const Buffer<Word>& buffer,
                       std::optional<Registration> registration) {
  EXPECT_EQ(context.group().registration_of(buffer.data()), registration);
  EXPECT_EQ(context.group().registration_of(buffer.end() - 1), registration);
  const Buffer<Word> part = buffer.slice(buffer.size() - 1000, 1000);
  if (registration == Registration::symmetric) return expect_sum(context, part);
  EXPECT_TRUE(rejects([&] { expect_sum(context, part); }, {"symmetric"}));
  expect_sum(context, part, Algorithm::automatic);
}

TEST_P(Registrations, CoverThePoolsOwnSegmentsUntilUndone) {
  run(2, [](const Member& member, RankContext& context) {
    const Group& group = context.group();
    const Pool pool = member.make_pool();
    const Buffer<Word> earlier = allocate_mib(pool, context);
    const Buffer<Word> foreign = allocate_mib(member.make_pool(), context);
    EXPECT_TRUE(rejects([&] { group.sync_pool(pool); }, {"not registered"}));
    group.register_pool(pool, Registration::symmetric);
    EXPECT_TRUE(rejects([&] { group.register_pool(pool, Registration::local); }, {"already"}));
    expect_registered(context, earlier, Registration::symmetric);
    expect_registered(context, foreign, std::nullopt);

    group.deregister_pool(pool);
    expect_registered(context, earlier, std::nullopt);
    EXPECT_TRUE(rejects([&] { group.deregister_pool(pool); }, {"not registered"}));
    group.register_pool(pool, Registration::local);
    expect_registered(context, earlier, Registration::local);
    member.meet();
  });
}

TEST_P(Registrations, TakeDeferredSegmentsAtTheNextCollectiveStep) {
  run(2, [](const Member& member, RankContext& context) {
    const Group& group = context.group();
    const Pool pool = member.make_pool();
    group.register_pool(pool, Registration::symmetric);
    const std::array<std::function<void()>, 3> steps = {[&] { group.sync_pool(pool); },
                                                        [&] { context.meet_on_host(); },
                                                        [&] { group.reserve(pool, kMiB); }};
    std::vector<Buffer<Word>> buffers;
    for (const auto& step : steps) {
      // One rank at a time, which only a local allocation survives.
      for (int turn = 0; turn < 2; ++turn) {
        if (member.is(turn)) buffers.push_back(allocate_mib(pool, context));
        member.meet();
      }
      expect_registered(context, buffers.back(), std::nullopt);
      step();
      expect_registered(context, buffers.back(), Registration::symmetric);
    }
    member.meet();

    const Word* const address = buffers.back().data();
    buffers.clear();
    pool.trim();
    EXPECT_EQ(group.registration_of(address), std::nullopt);
  });
}

TEST_P(Registrations, TakeImmediateSegmentsAsTheyAreMadeUnderTheDeadline) {
  run(2, [](const Member& member, RankContext& context) {
    const Pool pool = member.make_pool();
    context.group().register_pool(pool, Registration::symmetric, NewSegments::immediate,
                                  {.timeout = 10 * kBriefly});
    const Buffer<Word> buffer = allocate_mib(pool, context);
    expect_registered(context, buffer, Registration::symmetric);
    member.meet();
    const auto allocate_unlike = [&] { return allocate_mib(pool, context, member.is(0) ? 4 : 6); };
    if (context.group().backend() == Backend::nccl) {
      EXPECT_TRUE(
          raises(allocate_unlike, {.code = ErrorCode::mismatch, .mentions = {"4 MiB", "6 MiB"}}));
    } else {
      expect_registered(context, allocate_unlike(), Registration::symmetric);
    }
    if (member.is(0)) {
      EXPECT_TRUE(raises([&] { allocate_mib(pool, context, 8); }, {ErrorCode::timeout, 1}));
    }
    member.meet();
  });
}

TEST_P(Registrations, KeepNoSegmentThatWasRefused) {
  run(2, [](const Member& member, RankContext& context) {
    const Pool pool = member.make_pool();
    context.group().register_pool(pool, Registration::symmetric, NewSegments::immediate,
                                  {.timeout = 10 * kBriefly});
    for (int attempt = 0; member.is(0) && attempt < 2; ++attempt) {
      EXPECT_TRUE(raises([&] { allocate_mib(pool, context); }, {ErrorCode::timeout, 1}));
      EXPECT_EQ(pool.statistics().reserved_bytes, 0);
    }
    member.meet();
  });
}

TEST_P(Registrations, TakeLocalSegmentsAtOnceAndWithoutThePeers) {
  run(2, [](const Member& member, RankContext& context) {
    const Pool pool = member.make_pool();
    context.group().register_pool(pool, Registration::local, NewSegments::immediate);
    if (member.is(0)) {
      const Buffer<Word> buffer = allocate_mib(pool, context);
      EXPECT_EQ(context.group().registration_of(buffer.data()), Registration::local);
    }
    member.meet();
    context.group().deregister_pool(pool);
    expect_working(context);
  });
}

TEST_P(Registrations, OfOnePoolDifferByGroup) {
  run(2, [](const Member& member, RankContext& first) {
    const RankContext second(member.join({.name = "second"}));
    const Pool pool = member.make_pool();
    first.group().register_pool(pool, Registration::symmetric);
    second.group().register_pool(pool, Registration::local);
    const Buffer<Word> buffer = allocate_mib(pool, first);
    first.group().sync_pool(pool);
    expect_registered(second, buffer, std::nullopt);
    second.group().sync_pool(pool);
    expect_registered(first, buffer, Registration::symmetric);
    expect_registered(second, buffer, Registration::local);

    // Ranks may allocate differently for a local registration.
    first.group().deregister_pool(pool);
    const Buffer<Word> own = allocate_mib(pool, first, member.is(0) ? 2 : 4);
    second.group().sync_pool(pool);
    expect_registered(first, buffer, std::nullopt);
    expect_registered(second, own, Registration::local);
    member.meet();
  });
}

TEST_P(NcclWindows, OfDifferentSegmentsFailAllRanksAndShowTheDifference) {
  struct Difference {
    /// The segments' sizes in MiB, by rank.
    std::array<std::vector<std::size_t>, 2> sizes;
    std::vector<std::string> mentions;
  };
  const std::vector<Difference> differences = {
      {{{{2}, {2, 2}}}, {"1 segment", "2 segments"}},
      {{{{2}, {4}}}, {"2 MiB", "4 MiB"}},
      {{{{2, 4}, {4, 2}}}, {"2 MiB new, 4 MiB new", "4 MiB new, 2 MiB new"}}};
  run(2, [&](const Member& member, RankContext& context) {
    const Group& group = context.group();
    for (const Difference& each : differences) {
      const Pool pool = member.make_pool();
      group.register_pool(pool, Registration::symmetric);
      std::vector<Buffer<Word>> buffers;
      for (const std::size_t size : each.sizes[member.number()]) {
        buffers.push_back(allocate_mib(pool, context, size));
      }
      const ExpectedError difference = {.code = ErrorCode::mismatch, .mentions = each.mentions};
      EXPECT_TRUE(raises([&] { group.sync_pool(pool); }, difference));
      expect_registered(context, buffers.front(), std::nullopt);
      group.deregister_pool(pool);
      EXPECT_TRUE(raises([&] { group.register_pool(pool, Registration::symmetric); }, difference));
    }
    expect_working(context);
  });
}

TEST_P(Registrations, InDifferentModesFailAllRanks) {
  run(2, [](const Member& member, RankContext& context) {
    const Group& group = context.group();
    const auto mode = member.is(0) ? Registration::symmetric : Registration::local;
    EXPECT_TRUE(raises([&] { group.register_pool(member.make_pool(), mode); },
                       {.code = ErrorCode::mismatch, .mentions = {"symmetric", "local"}}));
    expect_working(context);
  });
}

TEST_P(Registrations, TakeBuffersAtDifferentPlaces) {
  run(2, [](const Member& member, RankContext& context) {
    // Neighbours in a segment, and the starts of two segments.
    for (const std::size_t count : {std::size_t{1000}, kMiB / 2}) {
      const Pool pool = member.make_pool();
      const std::array buffers = {pool.allocate<Word>(count, context.stream()),
                                  pool.allocate<Word>(count, context.stream())};
      write(context, buffers[member.next()], 5);
      context.group().register_pool(pool, Registration::symmetric);
      expect_sum(context, buffers[member.number()]);
      member.meet();
      EXPECT_EQ(read(context, buffers[member.next()]), Words(count, 5));
      context.group().deregister_pool(pool);
    }
  });
}

TEST_P(GraphRegistrations, ReserveLetsACaptureAllocateSymmetricMemory) {
  run(2, [](const Member& member, RankContext& context) {
    const Group& group = context.group();
    const Pool pool = member.make_pool();
    const Buffer<Word> data = allocate(context, 400'000);
    group.register_pool(pool, Registration::symmetric);
    group.reserve(pool, 4 * kMiB);
    const std::size_t segments = pool.statistics().segments;
    std::vector<Buffer<Word>> held;
    const selftest::Graph graph = context.capture([&] {
      held = {pool.allocate<Word>(10, context.stream()),
              pool.allocate<Word>(data.size(), context.stream())};
      copy(group, data, held[1], context.options());
      // two_shot refuses memory that is not symmetric.
      all_reduce(group, held[1], held[1], ReduceOp::sum,
                 {.stream = context.stream(), .algorithm = Algorithm::two_shot});
      copy(group, held[1], data, context.options());
    });
    EXPECT_EQ(pool.statistics().segments, segments);
    member.meet();
    for (const Word value : {1, 20}) {
      write(context, data, value + member.number());
      context.replay(graph);
      context.synchronize();
      EXPECT_EQ(read(context, data), Words(data.size(), 2 * value + 1));
    }
    member.meet();
  });
}

}  // namespace
}  // namespace symmem::testing
