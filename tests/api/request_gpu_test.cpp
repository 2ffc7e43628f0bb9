#include <array>
#include <chrono>
#include <tuple>
#include <vector>

#include "api/letters.hpp"

namespace symmem::testing {
namespace {

SYMMEM_API_SUITE(GpuRequests, setup.on_gpu() && !setup.has_vendor());

TEST_P(GpuRequests, FollowTheStreamThatStartsThemAndHoldBackTheOneThatWaits) {
  run(2, [](const Member& member, RankContext& context) {
    const Group& group = context.group();
    const Window<Word> gate = make_window(context, 1);
    const auto other = context.runtime().make_stream();
    Letters letters(member, context);
    const std::size_t count = letters.long_count();
    const Buffer<Word> text = letters.text(count, member.number());
    const Buffer<Word> input = letters.blank(count);
    const Buffer<Word> output = letters.blank(count);
    const Buffer<Word> kept = letters.blank(count);
    const Buffer<Word> sums = letters.blank(10);
    if (member.is(1)) {
      member.meet();
      gate.signal(0, 0, context.options());
    } else {
      gate.wait(1, 0, context.options());
    }
    context.runtime().copy(text.data(), input.data(), count * sizeof(Word), context.stream());
    context.fill(sums.data(), sums.size() * sizeof(Word), std::byte{1});
    const std::array requests = {start_receive(group, {output, member.next()}, context.options()),
                                 start_send(group, {input, member.next()}, context.options()),
                                 start_sum(group, sums, context.options())};
    for (const Request& request : requests) request.wait(other.get());
    context.runtime().copy(output.data(), kept.data(), count * sizeof(Word), other.get());
    if (member.is(0)) {
      sleep_ms(20);
      for (const Request& request : requests) EXPECT_FALSE(request.test() || request.cancel());
      member.meet();
    }
    group.synchronize(other.get());
    EXPECT_TRUE(letters.has_text(kept, member.next()));
    EXPECT_EQ(read(context, sums), Words(10, 0x02020202));
    member.meet();
  });
}

TEST_P(GpuRequests, AreCapturedAndReplayedBetweenEagerOnes) {
  run(2, [](const Member& member, RankContext& context) {
    const Group& group = context.group();
    Letters letters(member, context);
    const std::array<std::size_t, 2> counts = {letters.long_count(), 10};
    const std::array inputs = {letters.blank(counts[0]), letters.blank(counts[1])};
    const std::array outputs = {letters.blank(counts[0]), letters.blank(counts[1])};
    const Buffer<Word> sums = letters.blank(1000);
    const auto step = [&] {
      std::vector requests = {start_sum(group, sums, context.options())};
      for (const int tag : {1, 0}) {
        requests.push_back(
            start_receive(group, {outputs[tag], member.next(), tag}, context.options()));
      }
      for (const int tag : {0, 1}) {
        requests.push_back(start_send(group, {inputs[tag], member.next(), tag}, context.options()));
      }
      for (const Request& request : requests) request.wait();
      return requests;
    };
    const selftest::Graph graph = context.capture([&] {
      for (const Request& request : step()) {
        EXPECT_TRUE(rejects([&] { std::ignore = request.test(); }, {"captured"}));
      }
    });
    member.meet();
    for (int turn = 1; turn <= 12; ++turn) {
      for (const Buffer<Word>& input : inputs) write(context, input, 2 * turn + member.number());
      write(context, sums, turn);
      turn % 4 == member.number() ? void(step()) : context.replay(graph);
      context.synchronize();
      for (const Buffer<Word>& output : outputs) {
        ASSERT_TRUE(read(context, output) == Words(output.size(), 2 * turn + member.next()))
            << turn;
      }
      ASSERT_EQ(read(context, sums), Words(1000, 2 * turn));
    }
  });
}

TEST_P(GpuRequests, EndWhileEarlierOnesArePending) {
  run(2, [](const Member& member, RankContext& context) {
    const Group& group = context.group();
    Letters letters(member, context);
    const auto take = [&](int seed) {
      return member.is(0) ? letters.blank(letters.long_count())
                          : letters.text(letters.long_count(), seed);
    };
    const std::array buffers = {take(0), take(1), take(2)};
    std::vector<Request> receives;
    for (int tag = 0; member.is(0) && tag < 3; ++tag) {
      receives.push_back(start_receive(group, {buffers[tag], 1, tag}, context.options()));
    }
    for (const int tag : {2, 1, 0}) {
      if (member.is(1)) {
        letters.finish(start_send(group, {buffers[tag], 0, tag}, context.options()));
      } else {
        // As the host sees it, and as a stream does.
        tag == 2 ? receives[tag].wait(std::chrono::seconds(15)) : letters.finish(receives[tag]);
        EXPECT_TRUE(letters.has_text(buffers[tag], tag));
        EXPECT_EQ(receives[0].test(), tag == 0);
      }
      member.meet();
    }
  });
}

TEST_P(GpuRequests, BeyondWhatTheTablesHoldWaitForRoom) {
  run(2, [](const Member& member, RankContext& context) {
    constexpr int kMessages = 1100;
    Letters letters(member, context);
    const Buffer<Word> words = member.is(0) ? letters.text(kMessages, 1) : letters.blank(kMessages);
    std::vector<Send> sends;
    std::vector<Receive> receives;
    for (int index = 0; index < kMessages; ++index) {
      member.is(0) ? sends.push_back({words.slice(index, 1), 1})
                   : receives.push_back({words.slice(index, 1), 0});
    }
    if (member.is(1)) sleep_ms(200);
    letters.finish(start_batch(context.group(), sends, receives, context.options()));
    EXPECT_TRUE(letters.has_text(words, 1));
  });
}

TEST_P(GpuRequests, MustNameTheirSender) {
  run(1, [](const Member&, RankContext& context) {
    const Receive from_any = {allocate(context, 0)};
    EXPECT_TRUE(
        rejects([&] { std::ignore = start_receive(context.group(), from_any, context.options()); },
                {"name the sender"}));
  });
}

}  // namespace
}  // namespace symmem::testing
