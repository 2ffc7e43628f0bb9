// What an expired wait, a failed call or an overlap must not leave behind.

#include <array>
#include <thread>
#include <vector>

#include "api/fixture.hpp"

namespace symmem::testing {
namespace {

SYMMEM_API_SUITE(Aftermath, !setup.is_time_sliced());
SYMMEM_API_SUITE(QueuedAftermath, setup.on_gpu() && !setup.in_processes());
SYMMEM_API_SUITE(HostAftermath, !setup.on_gpu() && !setup.in_processes());

TEST_P(Aftermath, ALateSignalDoesNotReachTheNextBufferInItsBlock) {
  run(2, [](const Member& member, RankContext& context) {
    const ExpectedError expired{ErrorCode::timeout, 1};
    {
      const Window<Word> window = make_window(context, 100);
      if (member.is(0)) {
        EXPECT_TRUE(fails(
            context, [&] { window.wait(1, 0, briefly(context)); }, expired));
      }
      member.meet();
      if (member.is(1)) window.signal(0, 0, context.options());
      context.synchronize();
      member.meet();
    }
    const Window<Word> window = make_window(context, 100);
    if (member.is(0)) {
      EXPECT_TRUE(fails(
          context, [&] { window.wait(1, 0, briefly(context)); }, expired));
    }
    expect_sum(context, window.local());
  });
}

TEST_P(Aftermath, AMessageOutlivesACallThatAllReject) {
  run(2, [](const Member& member, RankContext& context) {
    const Buffer<Word> buffer = allocate(context, 4);
    write(context, buffer, member.number() + 5);
    if (member.is(0)) send(context.group(), buffer, 1, context.options());
    EXPECT_TRUE(
        rejects([&] { broadcast(context.group(), buffer, 2, context.options()); }, {"root"}));
    if (member.is(1)) receive(context.group(), buffer, 0, context.options());
    context.synchronize();
    EXPECT_EQ(read(context, buffer), Words(4, 5));
  });
}

TEST_P(Aftermath, ARejectedSendIsNotReplacedByTheNext) {
  run(2, [](const Member& member, RankContext& context) {
    const Buffer<Word> buffer = allocate(context, 4);
    write(context, buffer, member.number());
    if (member.is(0)) {
      EXPECT_TRUE(rejects([&] { send(context.group(), buffer, 2, context.options()); }));
      send(context.group(), buffer, 1, context.options());
    } else {
      EXPECT_TRUE(fails(context, [&] { receive(context.group(), buffer, 0, context.options()); },
                        {ErrorCode::mismatch, 0, {"rejected"}}));
      EXPECT_EQ(read(context, buffer), Words(4, 1));
    }
  });
}

TEST_P(Aftermath, GathersInPlaceAreExactWhateverEachRanksStride) {
  run(2, [](const Member& member, RankContext& context) {
    const Buffer<Word> buffer = make_window(context, 16, member.number() + 1).local();
    gather(context.group(), buffer.slice(member.number() * 2, 2), buffer.slice(0, 4), 1,
           context.options());
    context.synchronize();
    EXPECT_EQ(read(context, buffer.slice(0, 4)), member.is(1) ? (Words{1, 1, 2, 2}) : Words(4, 1));
    member.meet();

    const MatrixRef output(buffer, 2, 4, member.is(0) ? 4 : 8);
    all_gather(context.group(), output.tile(member.number(), 0, 1, 4), output, Axis::rows,
               context.options());
    context.synchronize();
    EXPECT_EQ(read(context, buffer.slice(0, 4)), Words(4, 1));
    EXPECT_EQ(read(context, buffer.slice(member.is(0) ? 4 : 8, 4)), Words(4, 2));
  });
}

TEST_P(QueuedAftermath, WorkBehindAnExpiredWaitFailsThePeersToo) {
  run(2, [](const Member& member, RankContext& context) {
    const Window<Word> window = make_window(context, 100, 3);
    member.meet();
    const auto enqueue = [&] {
      if (member.is(0)) window.wait(1, 0, briefly(context));
      all_reduce(context.group(), window.local(), window.local(), ReduceOp::sum, context.options());
    };
    EXPECT_TRUE(fails(context, enqueue, {ErrorCode::timeout, 1, {"wait", "queued"}}));
    EXPECT_EQ(read(context, window.local()), Words(100, 3));
  });
}

TEST_P(QueuedAftermath, GraphsThatReceiveOnOneLaneAtOnceAreRefused) {
  run(2, [](const Member& member, RankContext& first) {
    RankContext second(first.group());
    const Buffer<Word> buffer = allocate(first, 4);
    std::vector<selftest::Graph> graphs;
    for (RankContext* context : {&first, &second}) {
      const Options options{.stream = context->stream(), .max_blocks = 1};
      graphs.push_back(
          context->capture([&] { receive(first.group(), buffer, member.next(), options); }));
    }
    member.meet();
    if (member.is(0)) {
      first.replay(graphs[0]);
      second.replay(graphs[1]);
      EXPECT_TRUE(rejects([&] { second.synchronize(); }, {"one lane at once"}));
      EXPECT_TRUE(rejects([&] { first.synchronize(); }, {"one lane at once"}));
    }
    member.meet();
  });
}

TEST_P(HostAftermath, WaitsThatExpireTogetherEachNameTheirOwnPeer) {
  run(3, [](const Member& member, RankContext& context) {
    const Window<Word> window = make_window(context, 1);
    const auto expire = [&](int peer) {
      for (int round = 0; round < 50; ++round) {
        EXPECT_TRUE(
            raises([&] { window.wait(peer, 0, {.timeout = std::chrono::microseconds(100)}); },
                   {ErrorCode::timeout, peer}));
      }
    };
    if (!member.is(0)) return;
    const std::jthread other(expire, 1);
    expire(2);
  });
}

TEST_P(HostAftermath, ClosingFromAnotherThreadWaitsForACallInProgress) {
  run(2, [](const Member& member, RankContext& context) {
    const Buffer<Word> buffer = make_window(context, 4 * kMiB).local();
    std::jthread closer;
    if (member.is(0)) {
      closer = std::jthread([&] {
        std::this_thread::sleep_for(std::chrono::milliseconds(20));
        context.group().close();
      });
    }
    const auto keep_reducing = [&] {
      while (true) all_reduce(context.group(), buffer, buffer);
    };
    EXPECT_TRUE(
        raises(keep_reducing, {member.is(0) ? ErrorCode::invalid_argument : ErrorCode::peer_lost}));
  });
}

}  // namespace
}  // namespace symmem::testing
