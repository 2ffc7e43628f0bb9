#include <array>
#include <atomic>
#include <chrono>
#include <optional>
#include <set>
#include <stdexcept>
#include <thread>
#include <tuple>
#include <vector>

#include "api/letters.hpp"
#include "harness/system.hpp"

namespace symmem::testing {
namespace {

SYMMEM_API_SUITE(HostRequests, !setup.on_gpu());
SYMMEM_API_SUITE(ProcessRequests, !setup.on_gpu() && setup.in_processes());

TEST_P(HostRequests, ReceiveFromAnyRankAndSayWhichUntilAllHaveLeft) {
  run(4, [](const Member& member, RankContext& context) {
    const Group& group = context.group();
    Letters letters(member, context);
    const std::array<std::size_t, 2> counts = {5, letters.long_count()};
    if (!member.is(0)) {
      for (const int tag : {0, 1}) {
        start_send(group, {letters.text(counts[tag], member.number()), 0, tag}).wait();
      }
      return group.close();
    }
    for (const int tag : {1, 0}) {
      std::set<int> senders;
      for (int turn = 0; turn < 3; ++turn) {
        const Buffer<Word> output = letters.blank(counts[tag]);
        const Request request = start_receive(group, {.output = output, .tag = tag});
        request.wait();
        const int sender = request.source().value_or(0);
        EXPECT_TRUE(letters.has_text(output, sender));
        senders.insert(sender);
      }
      EXPECT_EQ(senders, (std::set{1, 2, 3}));
    }
    EXPECT_TRUE(
        raises([&] { start_receive(group, {letters.blank(1)}).wait(); }, {ErrorCode::peer_lost}));
  });
}

TEST_P(HostRequests, FindTheLastOfMoreMessagesThanTheReceiverWouldKeep) {
  run(2, [](const Member& member, RankContext& context) {
    constexpr int kMessages = 3000;
    constexpr std::size_t kCount = 200;
    Letters letters(member, context);
    const Buffer<Word> words =
        member.is(0) ? letters.text(kMessages * kCount, 1) : letters.blank(kMessages * kCount);
    std::vector<Request> sends;
    for (int index = 0; index < kMessages; ++index) {
      const int tag = member.is(0) ? index : kMessages - 1 - index;
      const Buffer<Word> part = words.slice(tag * kCount, kCount);
      if (member.is(0)) {
        sends.push_back(start_send(context.group(), {part, 1, tag}));
      } else {
        start_receive(context.group(), {part, 0, tag}).wait();
      }
    }
    for (const Request& request : sends) request.wait();
    EXPECT_TRUE(letters.has_text(words, 1));
  });
}

TEST_P(HostRequests, HaveADeadlineThatRunsFromTheWait) {
  run(2, [](const Member& member, RankContext& context) {
    const Group& group = context.group();
    std::array word = {member.number()};
    const Options hurried = {.timeout = std::chrono::milliseconds(50)};
    if (member.is(1)) {
      member.meet();
      send(group, word, 0);
      return member.meet();
    }
    const Request early = start_receive(group, {word, 1}, hurried);
    sleep_ms(200);
    EXPECT_FALSE(early.test());
    member.meet();
    member.meet();
    early.wait();
    EXPECT_EQ(word[0], 1);
    EXPECT_TRUE(raises(
        [&] {
          start_receive(group, {word, 1, 7}, hurried).wait();
        },
        {ErrorCode::timeout, 1, {"did not send with tag 7"}}));
  });
}

TEST_P(HostRequests, CanBeCancelledUntilTheyMoveAndThenMatchNothing) {
  run(2, [](const Member& member, RankContext& context) {
    const Group& group = context.group();
    Letters letters(member, context);
    const std::size_t count = letters.long_count();
    const Buffer<Word> unused = letters.text(count, 9);
    const Buffer<Word> input = letters.text(count, member.number());
    const Buffer<Word> output = letters.blank(count);
    const int peer = member.next();
    // In turn, so that they cannot meet.
    for (const bool is_send : {true, false}) {
      const Request request =
          is_send ? start_send(group, {unused, peer}) : start_receive(group, {unused, peer});
      EXPECT_TRUE(request.cancel());
      EXPECT_FALSE(request.cancel());
      EXPECT_TRUE(
          raises([&] { request.wait(); }, {ErrorCode::aborted, group.rank(), {"cancelled"}}));
      member.meet();
    }
    send_receive(group, input, peer, output, peer);
    EXPECT_TRUE(letters.has_text(output, peer));
    EXPECT_TRUE(letters.has_text(unused, 9));

    // Its send has gone.
    const Request batch = start_batch(group, std::array{Send{input.slice(0, 1), peer, 1}},
                                      std::array{Receive{output.slice(0, 1), peer, 2}});
    EXPECT_FALSE(batch.cancel());
    member.meet();
    start_send(group, {input.slice(0, 1), peer, 2}).wait();
    batch.wait();
  });
}

TEST_P(HostRequests, ThatAreCancelledAsTheyMeetArriveWholeOrNotAtAll) {
  run(2, [](const Member& member, RankContext& context) {
    const Group& group = context.group();
    Letters letters(member, context);
    const std::size_t count = letters.long_count();
    const std::array texts = {letters.text(count, 0), letters.text(count, 1)};
    const Buffer<Word> output = letters.blank(count);
    for (int turn = 0; turn < 50; ++turn) {
      std::array was_cancelled = {0};
      if (member.is(0)) {
        const Request request = start_send(group, {texts[0], 1, 1});
        for (int look = 0; look < turn % 10; ++look) std::this_thread::yield();
        was_cancelled[0] = request.cancel() ? 1 : 0;
        (was_cancelled[0] != 0 ? start_send(group, {texts[1], 1, 1}) : request).wait();
        send(group, was_cancelled, 1);
      } else {
        start_receive(group, {output, 0, 1}).wait();
        receive(group, was_cancelled, 0);
        ASSERT_TRUE(letters.has_text(output, was_cancelled[0])) << turn;
      }
    }
  });
}

TEST_P(HostRequests, FailTheGroupIfACollectiveIsCancelled) {
  run(2, [](const Member& member, RankContext& context) {
    const Group& group = context.group();
    const Buffer<Word> buffer = allocate(context, 10);
    const ExpectedError cancelled = {ErrorCode::aborted, 0, {"cancelled"}};
    if (member.is(0)) {
      const Request request = start_sum(group, buffer, {});
      sleep_ms(20);
      EXPECT_TRUE(request.cancel());
      EXPECT_TRUE(raises([&] { request.wait(); }, cancelled));
    } else {
      EXPECT_TRUE(raises([&] { receive(group, buffer, 0); }, cancelled));
    }
  });
}

TEST_P(HostRequests, ThrowWhatTheirBodyDoesAndAreNotPairedWithALaterCall) {
  run(2, [](const Member& member, RankContext& context) {
    const Group& group = context.group();
    const auto start_bad = [&] {
      return symmem::start(group, [](const Options&) { throw std::logic_error("a bug"); });
    };
    EXPECT_THROW(start_bad().wait(), std::logic_error);
    // Each rank counts its rejection after the sum, however far that has come.
    const Buffer<Word> buffer = allocate(context, 10);
    write(context, buffer, 1);
    const Request sum = start_sum(group, buffer, {});
    if (member.is(0)) sum.wait();
    EXPECT_TRUE(rejects([&] { std::ignore = symmem::start(group, nullptr); }));
    sum.wait();
    expect_sum(context, buffer, Algorithm::automatic);

    if (member.is(0)) std::ignore = start_bad();
    EXPECT_TRUE(
        raises([&] { barrier(group); }, {.code = ErrorCode::mismatch, .mentions = {"rejected"}}));
  });
}

TEST_P(HostRequests, AreDoneByTheCallerWhoWaits) {
  run(2, [](const Member& member, RankContext& context) {
    const Group& group = context.group();
    Letters letters(member, context);
    // The progress thread is kept in a callback.
    std::atomic<int> stage = 0;
    std::array word = {0};
    start_receive(group, {word, group.rank()}).on_completion([&] {
      ++stage;
      wait_until([&] { return stage == 2; });
      ++stage;
    });
    send(group, std::array{1}, group.rank());
    wait_until([&] { return stage == 1; });

    std::thread::id runner;
    symmem::start(group, [&](const Options& options) {
      runner = std::this_thread::get_id();
      barrier(group, options);
    }).wait();
    EXPECT_EQ(runner, std::this_thread::get_id());
    const Buffer<Word> output = letters.blank(letters.long_count());
    const Request sent =
        start_send(group, {letters.text(output.size(), member.number()), member.next()});
    start_receive(group, {output, member.next()}).wait();
    sent.wait();
    EXPECT_TRUE(letters.has_text(output, member.next()));
    ++stage;
    wait_until([&] { return stage == 3; });
  });
}

TEST_P(HostRequests, HaveCallbacksThatWaitForOthersAndDropTheGroup) {
  start(2, [](const Member& member) {
    std::optional<Group> group = member.join();
    std::array word = {member.number() + 1};
    std::atomic<bool> has_ended = false;
    if (member.is(1)) {
      member.meet();
      send(*group, word, 0);
      all_reduce(*group, word, word);
      EXPECT_TRUE(raises([&] { receive(*group, word, 0); }, {ErrorCode::peer_lost, 0}));
      return;
    }
    start_receive(*group, {word, 1}).on_completion([&] {
      symmem::start(*group, [&](const Options& options) {
        all_reduce(*group, word, word, ReduceOp::sum, options);
      }).wait();
      group.reset();
      has_ended = true;
    });
    member.meet();
    wait_until([&] { return has_ended.load(); });
    EXPECT_EQ(word[0], 4);
  });
}

TEST_P(HostRequests, EndIfTheCheckOfAnInterruptClosesTheGroup) {
  start(2, [](const Member& member) {
    for (const bool is_message : {true, false}) {
      in_new_group(member, [&](const Member&, RankContext& context) {
        static thread_local const Group* interrupted = nullptr;
        const Group& group = *(interrupted = &context.group());
        const Buffer<Word> buffer = allocate(context, 10);
        if (member.is(1)) {
          EXPECT_TRUE(raises([&] { receive(group, buffer, 0); }, {ErrorCode::peer_lost, 0}));
          return;
        }
        const InterruptScope scope([]() noexcept {
          interrupted->close();
          return false;
        });
        const Request request =
            is_message ? start_receive(group, {buffer, 1}) : start_sum(group, buffer, {});
        EXPECT_TRUE(raises([&] { request.wait(); }, {ErrorCode::aborted, 0, {"closed"}}));
      });
    }
  });
}

TEST_P(HostRequests, OfSeveralThreadsShareALaneWithItsCollectives) {
  run(2, [](const Member& member, RankContext& context) {
    const Group& group = context.group();
    constexpr int kTurns = 300;
    const std::jthread sender([&] {
      for (int turn = 0; turn < kTurns; ++turn) send(group, std::array{turn}, member.next());
    });
    const std::jthread receiver([&] {
      std::array word = {-1};
      for (int turn = 0; turn < kTurns; ++turn) {
        receive(group, word, member.next());
        EXPECT_EQ(word[0], turn);
      }
    });
    const Buffer<Word> buffer = allocate(context, 10);
    for (int turn = 0; turn < kTurns; ++turn) {
      write(context, buffer, turn);
      start_sum(group, buffer, {}).wait();
      EXPECT_EQ(buffer[9], 2 * turn);
    }
  });
}

TEST_P(HostRequests, MayCrossARendezvous) {
  run(2, [](const Member& member, RankContext& context) {
    const Group& group = context.group();
    const Buffer<Word> buffer = allocate(context, 10);
    write(context, buffer, 1);
    barrier(group);
    const auto late_sum = [&](const Options& options) {
      if (member.is(0)) sleep_ms(900);  // For longer than crossed calls are borne.
      all_reduce(group, buffer, buffer, ReduceOp::sum, options);
    };
    const Request request = symmem::start(group, late_sum);
    if (member.is(1)) request.wait();
    const Window<Word> window = make_window(context, 10, 1);
    request.wait();
    EXPECT_EQ(read(context, buffer), Words(10, 2));
    expect_sum(context, window.local());
  });
}

TEST_P(ProcessRequests, ShareOneThreadWhichBlockingCallsDoNotNeed) {
  start(2, [](const Member& member) {
    constexpr int kLanes = 4;
    const Group group = member.join({.lanes = kLanes});
    const int threads = count_threads();
    std::array<std::array<int, 1>, kLanes> words = {};
    send_receive(group, words[0], member.next(), words[1], member.next());
    EXPECT_EQ(count_threads(), threads);

    if (member.is(1)) member.meet();
    std::vector<Request> requests;
    for (int lane = 0; lane < kLanes; ++lane) {
      const auto meet = [&](const Options& options) { barrier(group, options); };
      requests.push_back(symmem::start(group, meet, {.lane = lane}));
      requests.push_back(member.is(0) ? start_receive(group, {words[lane], 1}, {.lane = lane})
                                      : start_send(group, {words[lane], 0}, {.lane = lane}));
      requests.back().on_completion([] {});
    }
    sleep_ms(20);
    EXPECT_EQ(count_threads(), threads + 1);
    if (member.is(0)) member.meet();
    for (const Request& request : requests) request.wait();
  });
}

TEST_P(ProcessRequests, AreRefusedInAChildOfForkAndGoOnInItsParent) {
  start(1, [](const Member& member) {
    std::optional<Group> group = member.join();
    std::array word = {0};
    std::optional<Request> request = start_receive(*group, {word, 0});
    run_processes(1, [&](int) {
      EXPECT_TRUE(rejects([&] { request->wait(); }, {"fork"}));
      EXPECT_TRUE(rejects([&] { std::ignore = start_send(*group, {word, 0}); }, {"fork"}));
      request.reset();
      group.reset();
    });
    send(*group, std::array{5}, 0);
    request->wait();
    EXPECT_EQ(word[0], 5);
  });
}

}  // namespace
}  // namespace symmem::testing
