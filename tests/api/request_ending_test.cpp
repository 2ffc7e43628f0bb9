// What becomes of requests when ranks disagree, leave or die.

#include <array>
#include <atomic>
#include <chrono>
#include <functional>
#include <stdexcept>
#include <string>
#include <tuple>
#include <vector>

#include "api/letters.hpp"

namespace symmem::testing {
namespace {

SYMMEM_API_SUITE(EndingRequests, !setup.has_vendor());
SYMMEM_API_SUITE(OrphanedRequests, !setup.has_vendor() && setup.in_processes());

TEST_P(EndingRequests, RaiseForAMessageOfAnotherTypeOrSizeAndWriteNothing) {
  start(2, [](const Member& member) {
    struct Sent {
      std::size_t count;
      DataType type;
      std::vector<std::string> mentions;
    };
    for (const Sent& sent :
         {Sent{8, DataType::float32, {"tag 5", "int32", "float32"}},
          Sent{9, DataType::int32, {"tag 5", "8", "9"}}, Sent{0, DataType::int32, {"8", "0"}},
          Sent{500'000, DataType::int32, {"8", "500000"}}}) {
      in_new_group(member, [&](const Member&, RankContext& context) {
        const Group& group = context.group();
        Letters letters(member, context);
        const Buffer<Word> letter = letters.text(500'000, member.number());
        const ExpectedError mismatch = {.code = ErrorCode::mismatch, .mentions = sent.mentions};
        if (member.is(0)) {
          const Send message = {ConstArrayRef(letter.data(), sent.count, sent.type), 1, 5};
          const auto send_and_meet = [&] {
            start_send(group, message, context.options()).wait();
            barrier(group, context.options());
          };
          EXPECT_TRUE(fails(context, send_and_meet, mismatch));
        } else {
          const Request request =
              start_receive(group, {letter.slice(0, 8), 0, 5}, context.options());
          EXPECT_TRUE(fails(
              context, [&] { request.wait(); }, mismatch));
          EXPECT_TRUE(raises([&] { request.wait(std::chrono::seconds(15)); }, mismatch));
          EXPECT_TRUE(letters.has_text(letter, 1));
        }
      });
    }
  });
}

TEST_P(EndingRequests, GetWhatARankSentBeforeItLeftAndThenRaise) {
  run(2, [](const Member& member, RankContext& context) {
    const Group& group = context.group();
    Letters letters(member, context);
    const auto take = [&](int seed) {
      return member.is(0) ? letters.blank(5000) : letters.text(5000, seed);
    };
    const std::array buffers = {take(0), take(1), take(2)};
    if (member.is(1)) {
      send(group, buffers[0], 0, context.options());
      start_send(group, {buffers[1], 0, 1}, context.options()).wait();
      // Cancelling these must not fail the group.
      const std::array pending = {
          start_sum(group, buffers[2], context.options()),
          start_receive(group, {letters.blank(0), 0, 1}, context.options())};
      sleep_ms(5);
      group.close();
      return member.meet();
    }
    member.meet();
    sleep_ms(60);  // Some turns of the monitor.
    letters.finish(start_receive(group, {buffers[1], 1, 1}, context.options()));
    receive(group, buffers[0], 1, context.options());
    for (const int index : {0, 1}) EXPECT_TRUE(letters.has_text(buffers[index], index));
    const auto receive_more = [&] {
      start_receive(group, {buffers[2], 1}, context.options()).wait();
    };
    EXPECT_TRUE(fails(context, receive_more, {ErrorCode::peer_lost, 1, {"left"}}));
  });
}

/// Rank 0 starts requests that cannot end, and then `leave` gets them. The two others must learn
/// that it has left, well before their deadline.
void expect_leaving_to_free_the_peers(
    const Member& member, const std::function<void(const Group&, std::vector<Request>&)>& leave) {
  // Its own group outlives the one that is left.
  const RankContext context(member.join());
  Letters letters(member, context);
  const Buffer<Word> input = letters.text(letters.long_count(), 0);
  const std::array outputs = {letters.blank(10), letters.blank(10)};
  const Options options = context.options();
  try {
    const Group group = member.join();
    member.meet();
    if (member.is(0)) {
      std::vector requests = {start_sum(group, outputs[0], options),
                              start_send(group, {input, 1, 1}, options),
                              start_receive(group, {outputs[1], 2, 1}, options)};
      sleep_ms(50);
      leave(group, requests);
      return member.meet();
    }
    const auto wait_for_rank_0 = [&] {
      (member.is(1) ? start_receive(group, {outputs[0], 0, 2}, options)
                    : start_send(group, {input, 0, 2}, options))
          .wait();
      group.synchronize(options.stream);
    };
    EXPECT_TRUE(raises(wait_for_rank_0, {ErrorCode::peer_lost, 0, {"left"}}));
    member.meet();
  } catch (const std::logic_error&) {
    member.meet();
  }
}

TEST_P(EndingRequests, AreCancelledByClosingWhichFreesThePeers) {
  start(3, [](const Member& member) {
    expect_leaving_to_free_the_peers(
        member, [](const Group& group, std::vector<Request>& requests) {
          std::atomic<int> calls = 0;
          for (const Request& request : requests) request.on_completion([&] { ++calls; });
          group.close();
          EXPECT_EQ(calls, 3);
          for (const Request& request : requests) {
            EXPECT_TRUE(raises([&] { request.wait(); }, {ErrorCode::aborted, 0, {"closed"}}));
          }
          EXPECT_TRUE(rejects([&] { std::ignore = start_batch(group, {}, {}); }, {"closed"}));
        });
  });
}

TEST_P(EndingRequests, AreCancelledByAnExceptionThatDropsTheGroup) {
  start(3, [](const Member& member) {
    expect_leaving_to_free_the_peers(
        member, [](const Group&, std::vector<Request>&) { throw std::logic_error("a bug"); });
  });
}

TEST_P(EndingRequests, CanBeInterruptedWhichFreesThePeers) {
  start(2, [](const Member& member) {
    for (const bool is_message : {true, false}) {
      in_new_group(member, [&](const Member&, RankContext& context) {
        const Group& group = context.group();
        Letters letters(member, context);
        const std::array buffers = {letters.blank(10), letters.blank(10)};
        const Request other = start_receive(group, {buffers[0], member.next()}, context.options());
        member.meet();
        const ExpectedError interrupted = {ErrorCode::aborted, 0, {"interrupted"}};
        if (member.is(0)) {
          const Request request = is_message
                                      ? start_receive(group, {buffers[1], 1}, context.options())
                                      : start_sum(group, buffers[1], context.options());
          const InterruptScope scope([]() noexcept { return true; });
          EXPECT_TRUE(fails(
              context, [&] { request.wait(); }, interrupted));
          group.close();
        }
        EXPECT_TRUE(raises([&] { other.wait(std::chrono::seconds(15)); }, interrupted));
      });
    }
  });
}

TEST_P(OrphanedRequests, LearnOfADeathAtOnceThoughNobodyWaits) {
  const auto body = [](const Member& member) {
    const RankContext context(member.join());
    const Group& group = context.group();
    Letters letters(member, context);
    if (member.is(1)) {
      member.meet();
      member.die();
    }
    const std::array buffers = {letters.blank(10), letters.blank(10)};
    const std::array requests = {start_sum(group, buffers[0], context.options()),
                                 start_receive(group, {buffers[1], 1}, context.options())};
    std::atomic<int> calls = 0;
    for (const Request& request : requests) request.on_completion([&] { ++calls; });
    member.meet();
    wait_until([&] { return calls == 2; });
    EXPECT_TRUE(member.follows_death_promptly());
    for (const Request& request : requests) {
      EXPECT_TRUE(raises([&] { request.wait(); }, {ErrorCode::peer_lost, 1}));
    }
  };
  start(2, body, with_death_of(1));
}

}  // namespace
}  // namespace symmem::testing
