// Ranks need not allocate alike.

#include <algorithm>
#include <numeric>
#include <random>
#include <thread>

#include "api/fixture.hpp"
#include "harness/system.hpp"

namespace symmem::testing {
namespace {

SYMMEM_API_SUITE(UnlikeRanks, true);
SYMMEM_API_SUITE(StrayRanks, !setup.is_time_sliced());
SYMMEM_API_SUITE(HostRanks, !setup.on_gpu());
SYMMEM_API_SUITE(HostProcessRanks, !setup.on_gpu() && setup.in_processes());

class Dice {
 public:
  explicit Dice(std::uint32_t seed) : engine_(seed) {}
  std::size_t below(std::size_t bound) { return engine_() % bound; }
  /// For packets, for one shot, for two, and for a segment of its own.
  std::size_t count() { return 1 + below(std::array{300, 9000, 60'000, 300'000}[below(4)]); }

 private:
  std::mt19937 engine_;
};

/// One rank of a program whose collective steps follow `shared_`, and whose memory follows `own_`.
class RandomProgram {
 public:
  RandomProgram(const Member& member, RankContext& context, std::uint32_t seed)
      : member_(member),
        context_(context),
        group_(context.group()),
        shared_(seed),
        own_(seed * 100 + 1 + member.number()),
        ordinary_(context.allocate(2 * kMostWords * sizeof(Word))) {}

  void take_step() {
    ++step_;
    for (std::size_t changes = own_.below(4); changes > 0; --changes) change_pool();
    if (shared_.below(2) == 0) {
      meet_and_access();
    } else {
      run_collective();
    }
    member_.meet();
  }

 private:
  static constexpr std::size_t kMostWords = 1 << 20;

  void change_pool() {
    const auto drop_one = [&](auto& items) {
      if (!items.empty()) items.erase(items.begin() + own_.below(items.size()));
    };
    switch (own_.below(8)) {
      case 0: allocate(context_, own_.count()); break;
      case 1: buffers_.push_back(allocate(context_, own_.count())); break;
      case 2:
      case 3: drop_one(buffers_); break;
      case 4: buffers_.clear(); break;
      case 5: drop_one(windows_); break;
      case 6: windows_.clear(); break;
      default: group_.pool().trim();
    }
  }

  [[nodiscard]] Word word_of(int rank, std::size_t index) const {
    return static_cast<Word>(step_ * 1'000'003 + rank * 10'007 + index % 8191);
  }

  [[nodiscard]] Words words_of(int rank, std::size_t count, std::size_t first = 0) const {
    Words words(count);
    for (std::size_t index = 0; index < count; ++index) words[index] = word_of(rank, first + index);
    return words;
  }

  void give(std::span<Word> destination, int rank) const {
    const Words words = words_of(rank, destination.size());
    context_.upload(destination.data(), selftest::bytes_of(words));
  }

  /// Through raw pointers, with nothing but the rendezvous before the first read.
  void meet_and_access() {
    const std::size_t count = shared_.count();
    const Buffer<Word> buffer = allocate(context_, count);
    give(buffer, member_.number());
    const Window<Word> window = group_.rendezvous(buffer, context_.options());
    const std::span<Word> next = window.peer(member_.next());
    EXPECT_EQ(read(context_, next), words_of(member_.next(), count));
    member_.meet();
    give(next, member_.size() + member_.next());
    window.barrier(0, context_.options());
    context_.synchronize();
    EXPECT_EQ(read(context_, buffer), words_of(member_.size() + member_.number(), count));
    member_.meet();
    windows_.push_back(window);
  }

  /// Somewhere in a window, in a new buffer, or in ordinary memory.
  std::span<Word> place(std::size_t count, std::size_t operand) {
    const auto within = [&](std::span<Word> whole) {
      return whole.subspan(own_.below(std::min<std::size_t>(whole.size() - count, 70) + 1), count);
    };
    if (own_.below(5) == 0) {
      return within({reinterpret_cast<Word*>(ordinary_.data()) + operand * kMostWords, kMostWords});
    }
    const auto roomy = std::ranges::find_if(
        windows_, [&](const Window<Word>& window) { return window.local().size() >= count; });
    if (operand == 0 && roomy != windows_.end()) return within(roomy->peer(member_.number()));
    return within(buffers_.emplace_back(allocate(context_, count + own_.below(100))));
  }

  [[nodiscard]] Words sum(std::size_t count, std::size_t first) const {
    Words sums(count);
    for (int rank = 0; rank < member_.size(); ++rank) {
      std::ranges::transform(sums, words_of(rank, count, first), sums.begin(), std::plus());
    }
    return sums;
  }

  [[nodiscard]] Words concatenation(std::size_t count, std::size_t first) const {
    Words words;
    for (int rank = 0; rank < member_.size(); ++rank) {
      std::ranges::copy(words_of(rank, count, first), std::back_inserter(words));
    }
    return words;
  }

  void run_collective() {
    const std::size_t count = shared_.count();
    const std::size_t whole = count * member_.size();
    const std::size_t own_shard = count * member_.number();
    const int root = static_cast<int>(shared_.below(member_.size()));
    const Options options = context_.options();
    const auto check = [&](const char* name, std::size_t input_count, const Words& expected,
                           const auto& call) {
      const std::span<Word> input = place(input_count, 0);
      const bool is_in_place =
          input_count == count && expected.size() == count && own_.below(2) == 0;
      const std::span<Word> output = is_in_place ? input : place(expected.size(), 1);
      give(input, member_.number());
      member_.meet();
      call(input, output);
      context_.synchronize();
      EXPECT_TRUE(read(context_, output) == expected)
          << name << " of " << count << ", step " << step_;
    };
    using Span = std::span<Word>;
    switch (shared_.below(6)) {
      case 0:
        return check("all_gather", count, concatenation(count, 0),
                     [&](Span in, Span out) { all_gather(group_, in, out, options); });
      case 1:
        return check("reduce_scatter", whole, sum(count, own_shard), [&](Span in, Span out) {
          reduce_scatter(group_, in, out, ReduceOp::sum, options);
        });
      case 2:
        return check("all_to_all", whole, concatenation(count, own_shard),
                     [&](Span in, Span out) { all_to_all(group_, in, out, options); });
      case 3:
        return check("broadcast", count, words_of(root, count), [&](Span in, Span out) {
          broadcast(group_, in, root, options);
          copy(group_, in, out, options);
        });
      default:
        return check("all_reduce", count, sum(count, 0), [&](Span in, Span out) {
          all_reduce(group_, in, out, ReduceOp::sum, options);
        });
    }
  }

  const Member& member_;
  const RankContext& context_;
  const Group& group_;
  Dice shared_;
  Dice own_;
  std::span<std::byte> ordinary_;
  std::size_t step_ = 0;
  std::vector<Buffer<Word>> buffers_;
  std::vector<Window<Word>> windows_;
};

TEST_P(UnlikeRanks, GetExactResultsWhateverEachAllocatesKeepsAndSlices) {
  const int steps = GetParam().has_vendor() || GetParam().is_time_sliced() ? 40 : 120;
  const auto body = [&](const Member& member) {
    for (const std::uint32_t seed : {1, 2}) {
      SCOPED_TRACE("seed " + std::to_string(seed));
      in_new_group(member, [&](const Member&, RankContext& context) {
        RandomProgram program(member, context, seed);
        for (int step = 0; step < steps; ++step) program.take_step();
      });
    }
  };
  start(3, body, kUnhurried);
}

TEST_P(StrayRanks, WithdrawARendezvousThatTimedOut) {
  run(2, [](const Member& member, RankContext& context) {
    const auto time_out_alone = [&](std::size_t count) {
      if (member.is(0)) {
        EXPECT_TRUE(
            raises([&] { context.group().rendezvous(allocate(context, count), briefly(context)); },
                   {ErrorCode::timeout, 1}));
      }
      member.meet();
    };
    const auto expect_paired = [&](Word mark) {
      const Window<Word> window = make_window(context, 100, mark + member.number());
      EXPECT_EQ(read(context, window.peer(member.next())), Words(100, mark + member.next()));
      member.meet();
    };
    time_out_alone(5000);
    time_out_alone(6000);
    expect_paired(10);

    // The same size may be the late rank, which must not be paired with its peer's next buffer.
    time_out_alone(100);
    if (member.is(1)) {
      EXPECT_TRUE(raises([&] { make_window(context, 100); }, {ErrorCode::timeout}));
    }
    member.meet();
    expect_paired(20);
  });
}

TEST_P(StrayRanks, InARendezvousAndInACollectiveRaiseLongBeforeTheDeadline) {
  run(2, [](const Member& member, RankContext& context) {
    const Buffer<Word> buffer = allocate(context, 100);
    member.meet();
    const auto go_astray = [&] {
      if (member.is(0)) context.group().rendezvous(buffer, context.options());
      if (member.is(1)) barrier(context.group(), context.options());
    };
    EXPECT_TRUE(fails(context, go_astray,
                      {.code = ErrorCode::mismatch, .mentions = {"rendezvous", "barrier"}}));
    member.meet();
  });
}

TEST_P(StrayRanks, GoOnAfterARendezvousWithATimeoutThatOneSkipped) {
  run(2, [](const Member& member, RankContext& context) {
    const Buffer<Word> buffer = allocate(context, 100);
    member.meet();
    if (member.is(0)) {
      const Options patient = {.stream = context.stream(), .timeout = std::chrono::minutes(1)};
      EXPECT_TRUE(
          raises([&] { context.group().rendezvous(buffer, patient); }, {ErrorCode::mismatch}));
    }
    barrier(context.group(), context.options());
    context.synchronize();
    expect_working(context);
  });
}

TEST_P(HostRanks, MayMeetOnOneThreadAndRunCollectivesOnAnotherInAnyOrder) {
  start(2, [](const Member& member) {
    const Group group = member.join();
    const std::jthread other([&] {
      if (member.is(1)) sleep_ms(1000);
      group.rendezvous(group.allocate<Word>(100));
    });
    if (member.is(0)) sleep_ms(1000);
    EXPECT_NO_THROW(barrier(group));
  });
}

TEST_P(StrayRanks, PairSlicesAtDifferentOffsetsEachTime) {
  run(2, [](const Member& member, RankContext& context) {
    const Buffer<Word> whole = allocate(context, 1000);
    for (const Word turn : {1, 2, 3}) {
      const Buffer<Word> slice = whole.slice(100 * turn * member.number(), 100);
      write(context, whole, -1);
      write(context, slice, 10 * turn + member.number());
      const Window<Word> window = context.group().rendezvous(slice, context.options());
      EXPECT_EQ(read(context, window.peer(member.next())), Words(100, 10 * turn + member.next()));
      window.barrier(0, context.options());
      context.synchronize();
      member.meet();
    }
    expect_sum(context, context.group().rendezvous(whole, context.options()).local());
  });
}

TEST_P(HostProcessRanks, UnmapARegisteredSegmentThatAPeerHasTrimmed) {
  run(2, [](const Member& member, RankContext& context) {
    const Pool pool = member.make_pool();
    std::ignore = pool.allocate<Word>(kMiB);
    context.group().register_pool(pool, Registration::symmetric);
    const int mappings = count_shared_mappings();
    member.meet();
    if (member.is(1)) pool.trim();
    member.meet();
    context.group().sync_pool(pool);
    if (member.is(0)) {
      EXPECT_EQ(count_shared_mappings(), mappings - 1);
    }
    member.meet();
  });
}

TEST_P(StrayRanks, CannotPairABufferWithASecondOne) {
  run(2, [](const Member& member, RankContext& context) {
    const Buffer<Word> known = make_window(context, 100).local();
    const Buffer<Word> own = (member.is(0) ? known : allocate(context, 100)).slice(0, 10);
    EXPECT_TRUE(raises([&] { context.group().rendezvous(own, context.options()); },
                       {ErrorCode::mismatch, 1, {"has had its rendezvous"}}));
    expect_working(context);
  });
}

}  // namespace
}  // namespace symmem::testing
