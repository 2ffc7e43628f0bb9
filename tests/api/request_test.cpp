// What requests do alike on the host and on a GPU.

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <map>
#include <optional>
#include <random>
#include <tuple>
#include <utility>
#include <vector>

#include "api/letters.hpp"
#include "harness/system.hpp"

namespace symmem::testing {
namespace {

SYMMEM_API_SUITE(Requests, !setup.has_vendor());

TEST_P(Requests, CollectivesTakeTheirTurnOnTheLaneInWhateverOrderTheyAreAwaited) {
  run(3, [](const Member& member, RankContext& context) {
    const Group& group = context.group();
    Letters letters(member, context);
    const Buffer<Word> sums = letters.blank(5000);
    const Buffer<Word> gathered = letters.blank(3 * sums.size());
    write(context, sums, 1 + member.number());
    const Request first = start_sum(group, sums, context.options());
    const Request second = symmem::start(
        group, [&](const Options& options) { all_gather(group, sums, gathered, options); },
        context.options());
    if (member.is(1)) second.wait();
    all_reduce(group, sums, sums, ReduceOp::sum, context.options());
    letters.finish(second);
    letters.finish(first);
    EXPECT_EQ(read(context, gathered), Words(gathered.size(), 6));
    EXPECT_EQ(read(context, sums), Words(sums.size(), 18));
  });
}

TEST_P(Requests, StayPendingThroughATestAndAWaitThatRunsOut) {
  run(2, [](const Member& member, RankContext& context) {
    const Group& group = context.group();
    Letters letters(member, context);
    const Buffer<Word> sums = letters.blank(10);
    const Buffer<Word> letter = member.is(0) ? letters.blank(10) : letters.text(10, 4);
    write(context, sums, 2);
    if (member.is(1)) member.meet();
    const std::array requests = {start_sum(group, sums, context.options()),
                                 member.is(0)
                                     ? start_receive(group, {letter, 1, 3}, context.options())
                                     : start_send(group, {letter, 0, 3}, context.options())};
    if (member.is(0)) {
      for (const Request& request : requests) {
        EXPECT_FALSE(request.test());
        EXPECT_TRUE(
            raises([&] { request.wait(std::chrono::milliseconds(20)); }, {ErrorCode::timeout}));
      }
      member.meet();
    }
    wait_until([&] { return requests[1].test(); });
    requests[0].wait(std::chrono::seconds(15));
    EXPECT_TRUE(requests[0].test());
    EXPECT_FALSE(requests[0].cancel());
    EXPECT_EQ(requests[1].source(), member.is(0) ? std::optional(1) : std::nullopt);
    EXPECT_EQ(read(context, sums), Words(10, 4));
    EXPECT_TRUE(letters.has_text(letter, 4));
  });
}

TEST_P(Requests, MatchByTagInAnyOrderAndWithinATagByAge) {
  run(2, [](const Member& member, RankContext& context) {
    const Group& group = context.group();
    Letters letters(member, context);
    // Two messages for each tag.
    const std::array<std::size_t, 8> counts = {letters.long_count(), 1,    0,   30'000, 7,
                                               letters.long_count(), 1000, 1000};
    std::vector<Buffer<Word>> buffers;
    std::vector<Request> sends;
    for (int index = 0; index < std::ssize(counts); ++index) {
      buffers.push_back(member.is(0) ? letters.text(counts[index], index)
                                     : letters.blank(counts[index]));
      if (member.is(1)) continue;
      sends.push_back(start_send(group, {buffers.back(), 1, index / 2}, context.options()));
    }
    member.meet();
    for (const Request& request : sends) letters.finish(request);
    if (member.is(0)) return;
    for (const int index : {6, 4, 2, 7, 5, 3}) {
      letters.finish(start_receive(group, {buffers[index], 0, index / 2}, context.options()));
      EXPECT_TRUE(letters.has_text(buffers[index], index)) << index;
    }
    for (const int index : {0, 1}) {
      receive(group, buffers[index], 0, context.options());
      EXPECT_TRUE(letters.has_text(buffers[index], index)) << index;
    }
  });
}

TEST_P(Requests, GoToOneselfWhicheverEndStartsFirst) {
  for (const int ranks : {1, 2}) {
    run(ranks, [](const Member& member, RankContext& context) {
      const Group& group = context.group();
      Letters letters(member, context);
      for (const std::size_t count : {std::size_t{3}, letters.long_count()}) {
        const Buffer<Word> input = letters.text(count, 1);
        const Buffer<Word> early = letters.blank(count);
        const Buffer<Word> late = letters.blank(count);
        const Request received = start_receive(group, {early, group.rank()}, context.options());
        send(group, input, group.rank(), context.options());
        const Request sent = start_send(group, {input, group.rank()}, context.options());
        receive(group, late, group.rank(), context.options());
        letters.finish(sent);
        letters.finish(received);
        EXPECT_TRUE(letters.has_text(early, 1));
        EXPECT_TRUE(letters.has_text(late, 1));
      }
    });
  }
}

TEST_P(Requests, InABatchCannotDeadlock) {
  run(3, [](const Member& member, RankContext& context) {
    Letters letters(member, context);
    std::vector<Buffer<Word>> outputs;
    std::vector<Send> sends;
    std::vector<Receive> receives;
    // Every rank would first send to the next, which is busy doing the same.
    for (int step = 1; step <= 3; ++step) {
      const int peer = (member.number() + step) % 3;
      sends.push_back({letters.text(letters.long_count(), 3 * member.number() + peer), peer});
      receives.push_back({outputs.emplace_back(letters.blank(letters.long_count())), peer});
    }
    letters.finish(start_batch(context.group(), sends, receives, context.options()));
    for (int index = 0; index < 3; ++index) {
      EXPECT_TRUE(letters.has_text(outputs[index], 3 * sends[index].to + member.number()));
    }
    EXPECT_TRUE(start_batch(context.group(), {}, {}, context.options()).test());
  });
}

TEST_P(Requests, AdvanceWhileNobodyWaitsAndWhicheverThePeerTakesFirst) {
  start(2, [](const Member& member) {
    const auto body = [&](const Member&, RankContext& context) {
      const Group& group = context.group();
      Letters letters(member, context);
      const Buffer<Word> input = letters.text(letters.long_count(), member.number());
      const Buffer<Word> output = letters.blank(letters.long_count());
      const std::array sums = {letters.blank(100'000), letters.blank(100'000)};
      for (const Buffer<Word>& buffer : sums) write(context, buffer, 4);
      const auto on_lane = [&](int lane) {
        return Options{.stream = context.stream(), .lane = lane};
      };
      std::vector<Request> requests;
      if (member.is(0)) {
        requests = {start_sum(group, sums[0], on_lane(0)), start_sum(group, sums[1], on_lane(1)),
                    start_send(group, {input, 1}, on_lane(0)),
                    start_receive(group, {output, 1}, on_lane(0))};
      } else {
        send(group, input, 0, on_lane(0));
        all_reduce(group, sums[1], sums[1], ReduceOp::sum, on_lane(1));
        receive(group, output, 0, on_lane(0));
        all_reduce(group, sums[0], sums[0], ReduceOp::sum, on_lane(0));
        context.synchronize();
      }
      member.meet();
      for (const Request& request : requests) letters.finish(request);
      EXPECT_TRUE(letters.has_text(output, member.next()));
      for (const Buffer<Word>& buffer : sums) EXPECT_EQ(read(context, buffer), Words(100'000, 8));
    };
    in_new_group(member, body, {.lanes = 2});
  });
}

TEST_P(Requests, CallBackOnceTheyHaveEndedThoughNobodyKeepsThem) {
  run(2, [](const Member& member, RankContext& context) {
    const Group& group = context.group();
    Letters letters(member, context);
    const Buffer<Word> sums = letters.blank(10);
    const Buffer<Word> letter = member.is(0) ? letters.blank(10) : letters.text(10, 2);
    write(context, sums, 3);
    std::atomic<int> calls = 0;
    const auto count = [&] { ++calls; };
    if (member.is(0)) {
      start_sum(group, sums, context.options()).on_completion(count);
      start_receive(group, {letter, 1}, context.options()).on_completion(count);
      sleep_ms(20);
      EXPECT_EQ(calls, 0);
      member.meet();
      wait_until([&] { return calls == 2; });
    } else {
      member.meet();
      send(group, letter, 0, context.options());
      const Request request = start_sum(group, sums, context.options());
      request.wait(std::chrono::seconds(15));
      request.on_completion(count);
      EXPECT_EQ(calls, 1);
    }
    EXPECT_EQ(read(context, sums), Words(10, 6));
    EXPECT_TRUE(letters.has_text(letter, 2));
  });
}

TEST_P(Requests, CostNoThreadDescriptorOrMappingForATag) {
  run(2, [](const Member& member, RankContext& context) {
    Letters letters(member, context);
    const auto resources_with = [&](int tags) {
      const Buffer<Word> input = letters.text(tags, member.number());
      const Buffer<Word> output = letters.blank(tags);
      std::vector<Request> requests;
      for (int tag = tags - 1; tag >= 0; --tag) {
        requests.push_back(start_receive(
            context.group(), {output.slice(tag, 1), member.next(), tag << 20}, context.options()));
      }
      std::tuple<int, int, int> held;
      // In turn, since counting takes a descriptor.
      for (int rank = 0; rank <= member.size(); ++rank) {
        member.meet();
        if (member.is(rank)) held = {count_threads(), count_descriptors(), count_shared_mappings()};
      }
      for (int tag = 0; tag < tags; ++tag) {
        requests.push_back(start_send(
            context.group(), {input.slice(tag, 1), member.next(), tag << 20}, context.options()));
      }
      for (const Request& request : requests) letters.finish(request);
      EXPECT_TRUE(letters.has_text(output, member.next()));
      return held;
    };
    const auto few = resources_with(1);
    EXPECT_EQ(resources_with(200), few);
  });
}

TEST_P(Requests, ThatEveryRankRejectsStartNothing) {
  run(2, [](const Member& member, RankContext& context) {
    const Group& group = context.group();
    const Options options = context.options();
    Letters letters(member, context);
    const int peer = member.next();
    const Buffer<Word> stray = letters.text(8, 9);
    const Buffer<Word> input = letters.text(8, member.number());
    const Buffer<Word> output = letters.blank(8);
    const std::array sends = {Send{stray, peer}};
    const auto rejects_batch = [&](const std::vector<Receive>& receives, const char* mention) {
      return rejects([&] { std::ignore = start_batch(group, sends, receives, options); },
                     {mention});
    };
    EXPECT_TRUE(rejects_batch({{output, peer, -1}}, "tag is -1"));
    EXPECT_TRUE(rejects_batch({{output, 2}}, "rank 2"));
    EXPECT_TRUE(rejects_batch({{stray.slice(7, 1), peer}}, "overlaps"));
    EXPECT_TRUE(rejects_batch({{output, peer}, {output.slice(3, 1), peer}}, "overlaps"));
    EXPECT_TRUE(rejects([&] { std::ignore = symmem::start(group, nullptr, options); }, {"empty"}));
    EXPECT_TRUE(rejects([&] { start_sum(group, output, {.stream = options.stream, .lane = 1}); },
                        {"lane 1"}));

    const Request request = start_send(group, {input, peer}, options);
    EXPECT_TRUE(rejects([&] { request.wait(Duration(0)); }, {"positive"}));
    EXPECT_TRUE(rejects([&] { request.on_completion(nullptr); }, {"empty"}));
    receive(group, output, peer, options);
    letters.finish(request);
    EXPECT_TRUE(letters.has_text(output, peer));
    expect_sum(context, output, Algorithm::automatic);
  });
}

/// All ranks draw the same messages and sums. Each posts and awaits its part in an order of its
/// own.
class RandomRequests {
 public:
  RandomRequests(const Member& member, const RankContext& context, std::uint64_t seed)
      : member_(member),
        context_(context),
        letters_(member, context),
        common_(seed),
        own_(seed + 1 + member.number()) {}

  void run_round() {
    letters_.start_over();
    draw_messages();
    const std::array sums = {letters_.blank(1 + common_() % 10),
                             letters_.blank(common_() % 50'000)};
    for (const Buffer<Word>& buffer : sums) write(context_, buffer, 1);
    const Buffer<Word> passed = letters_.text(common_() % 40'000, member_.number());

    std::vector<Request> requests;
    std::size_t started_sums = 0;
    while (!lines_.empty() || started_sums < sums.size()) {
      const bool sums_next = started_sums < sums.size() && (lines_.empty() || own_() % 4 == 0);
      requests.push_back(sums_next
                             ? start_sum(context_.group(), sums[started_sums++], context_.options())
                             : start_some_messages());
      std::ignore = requests[own_() % requests.size()].test();
    }
    send_receive(context_.group(), passed, member_.next(), passed, member_.previous(),
                 context_.options());
    std::ranges::shuffle(requests, own_);
    for (const Request& request : requests) {
      own_() % 2 == 0 ? request.wait() : request.wait(std::chrono::seconds(15));
    }
    context_.synchronize();

    EXPECT_TRUE(letters_.has_text(passed, member_.previous()));
    for (const Buffer<Word>& buffer : sums) {
      EXPECT_EQ(read(context_, buffer), Words(buffer.size(), member_.size()));
    }
    for (const auto& [buffer, seed] : std::exchange(expected_, {})) {
      EXPECT_TRUE(letters_.has_text(buffer, seed));
    }
  }

 private:
  void draw_messages() {
    constexpr std::array<std::size_t, 6> kCounts = {0, 1, 6, 7, 1000, 9001};
    for (int index = 0; index < 20; ++index) {
      const auto from = static_cast<int>(common_() % member_.size());
      const auto to = static_cast<int>(common_() % member_.size());
      const auto tag = static_cast<int>(1 + common_() % 3);
      const std::size_t count = index % 10 == 3 ? letters_.long_count() : kCounts[common_() % 6];
      const auto seed = static_cast<int>(common_() % 1000);
      if (member_.is(from)) lines_[{true, to, tag}].push_back(letters_.text(count, seed));
      if (!member_.is(to)) continue;
      expected_.emplace_back(lines_[{false, from, tag}].emplace_back(letters_.blank(count)), seed);
    }
  }

  Request start_some_messages() {
    std::vector<Send> sends;
    std::vector<Receive> receives;
    do {
      const auto line = std::next(lines_.begin(), static_cast<int>(own_() % lines_.size()));
      const auto [is_send, peer, tag] = line->first;
      if (is_send) {
        sends.push_back({line->second.front(), peer, tag});
      } else {
        receives.push_back({line->second.front(), peer, tag});
      }
      line->second.erase(line->second.begin());
      if (line->second.empty()) lines_.erase(line);
    } while (!lines_.empty() && own_() % 2 == 0);
    return start_batch(context_.group(), sends, receives, context_.options());
  }

  const Member& member_;
  const RankContext& context_;
  Letters letters_;
  std::mt19937_64 common_;
  std::mt19937_64 own_;
  /// What is yet to be posted, oldest first, by whether it is sent, its peer and its tag.
  std::map<std::tuple<bool, int, int>, std::vector<Buffer<Word>>> lines_;
  std::vector<std::pair<Buffer<Word>, int>> expected_;
};

TEST_P(Requests, OfEveryKindAtRandomAreExact) {
  const auto body = [](const Member& member, RankContext& context) {
    RandomRequests requests(member, context, 20'240'915);
    for (int round = 0; round < 40 && !HasFailure(); ++round) {
      SCOPED_TRACE(round);
      requests.run_round();
    }
  };
  run(3, body, kUnhurried);
}

}  // namespace
}  // namespace symmem::testing
