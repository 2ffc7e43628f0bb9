#include <algorithm>
#include <array>
#include <limits>

#include "api/fixture.hpp"

namespace symmem::testing {
namespace {

SYMMEM_API_SUITE(Rendezvous, true);
SYMMEM_API_SUITE(Windows, !setup.is_time_sliced());

Words read_pad(const RankContext& context, const Window<Word>& window) {
  const std::span<std::uint32_t> pad = window.signal_pad_window().peer(window.rank());
  return read(context, {reinterpret_cast<const Word*>(pad.data()), pad.size()});
}

TEST_P(Windows, AFailedRendezvousFailsAllRanksButNotTheGroup) {
  run(2, [](const Member& member, RankContext& context) {
    const auto expect_failure = [&](const Buffer<Word>& buffer, const ExpectedError& expected) {
      EXPECT_TRUE(raises([&] { context.group().rendezvous(buffer, context.options()); }, expected));
    };
    const std::size_t extra = member.number();
    const ExpectedError sizes = {ErrorCode::mismatch, 1, {"rendezvous", "1024", "1028"}};
    expect_failure(allocate(context, 256 + extra), sizes);
    expect_failure(allocate(context, 300).slice(0, 256 + extra), sizes);
    expect_failure(allocate(context, 256 + extra).slice(0, 10), sizes);
    expect_failure(member.is(0) ? Buffer<Word>() : allocate(context, 1),
                   {.mentions = {"allocated"}});
    if (member.device().is_cuda()) {
      expect_failure(member.is(0) ? Pool().allocate<Word>(1) : allocate(context, 1),
                     {.mentions = {"host"}});
    }
    expect_sum(context, make_window(context, 256).local());

    // Rank 1 skips a rendezvous altogether, and goes on to the next collective.
    if (member.is(0)) {
      EXPECT_TRUE(
          raises([&] { context.group().rendezvous(allocate(context, 5), briefly(context)); },
                 {ErrorCode::timeout, 1}));
    }
    member.meet();
    barrier(context.group(), context.options());
    context.synchronize();
    expect_working(context);
  });
}

TEST_P(Rendezvous, OfASliceMeansTheSameElementsEverywhere) {
  run(2, [](const Member& member, RankContext& context) {
    // At different depths in the ranks' segments.
    const Buffer<Word> before = allocate(context, 1000 + 100'000 * member.number());
    const Buffer<Word> buffer = allocate(context, 3000);
    const Buffer<Word> slice = buffer.slice(1000, 1000);
    write(context, buffer, -1);
    write(context, slice, 10 + member.number());
    const Window<Word> window = context.group().rendezvous(slice, context.options());
    EXPECT_EQ(window.offset(), 1000 * sizeof(Word));
    EXPECT_EQ(window.peer(member.number()).data(), slice.data());
    EXPECT_EQ(read(context, window.peer(member.next())), Words(1000, 10 + member.next()));
    member.meet();

    expect_sum(context, slice);
    Words expected(3000, -1);
    std::fill_n(expected.begin() + 1000, 1000, 3);
    EXPECT_EQ(read(context, buffer), expected);
  });
}

TEST_P(Windows, OfferPointerTablesAndPyTorchsPadLayout) {
  run(3, [](const Member& member, RankContext& context) {
    const Window<Word> whole = make_window(context, 100);
    const Window<std::int64_t> part = whole.slice(10, 20).as<std::int64_t>();
    EXPECT_EQ(part.size(), 10);
    EXPECT_EQ(part.channels(), 9216 / 4 / 3);
    for (int peer = 0; peer < 3; ++peer) {
      EXPECT_EQ(static_cast<void*>(part.buffer_pointers()[peer]), whole.peer(peer).data());
      EXPECT_EQ(static_cast<void*>(part.peer(peer).data()), whole.peer(peer).data() + 10);
      EXPECT_EQ(part.signal_pad_pointers()[peer], whole.signal_pad_window().peer(peer).data());
    }
    const auto expect_same = [&](const void* on_device, auto on_host) {
      EXPECT_TRUE(std::ranges::equal(context.download(on_device, on_host.size_bytes()),
                                     std::as_bytes(on_host)));
    };
    expect_same(part.buffer_pointers_on_device(), part.buffer_pointers());
    expect_same(part.signal_pad_pointers_on_device(), part.signal_pad_pointers());

    part.signal(member.next(), 5, context.options());
    context.synchronize();
    member.meet();
    Words expected(9216 / 4);
    expected[5 * 3 + member.previous()] = 1;
    EXPECT_EQ(read_pad(context, whole), expected);
  });
}

TEST_P(Windows, RejectBadPeersChannelsAndRanges) {
  run(2, [](const Member& member, RankContext& context) {
    const Window<Word> window = make_window(context, 101, 7);
    const Buffer<Word> buffer = window.local();
    const Options options = context.options();
    for (const int peer : {-1, 2}) {
      const std::vector<std::string> mentions = {"rank " + std::to_string(peer), "0 to 1"};
      EXPECT_TRUE(rejects([&] { static_cast<void>(window.peer(peer)); }, mentions));
      EXPECT_TRUE(
          rejects([&] { static_cast<void>(window.signal_pad_window().peer(peer)); }, mentions));
      EXPECT_TRUE(rejects([&] { window.signal(peer, 0, options); }, mentions));
      EXPECT_TRUE(rejects([&] { window.wait(peer, 0, options); }, mentions));
    }
    for (const int channel : {-1, window.channels(), std::numeric_limits<int>::max()}) {
      const std::vector<std::string> mentions = {"channel " + std::to_string(channel)};
      EXPECT_TRUE(rejects([&] { window.signal(member.next(), channel, options); }, mentions));
      EXPECT_TRUE(rejects([&] { window.wait(member.next(), channel, options); }, mentions));
      EXPECT_TRUE(rejects([&] { window.barrier(channel, options); }, mentions));
    }
    constexpr std::size_t kMost = std::numeric_limits<std::size_t>::max();
    for (const auto& range : {std::array{0UL, 102UL}, {102, 0}, {2, kMost}, {kMost / 4 + 1, 1}}) {
      EXPECT_TRUE(rejects([&] { static_cast<void>(window.slice(range[0], range[1])); }, {"end"}));
      EXPECT_TRUE(rejects([&] { static_cast<void>(buffer.slice(range[0], range[1])); }, {"end"}));
    }
    EXPECT_TRUE(rejects([&] { static_cast<void>(window.as<double>()); }, {"404 bytes"}));
    EXPECT_TRUE(rejects([&] { static_cast<void>(buffer.slice(1, 2).as<double>()); }, {"aligned"}));
    EXPECT_TRUE(rejects([&] { allocate(context, kMost / 4 + 2); }, {"overflow"}));
    EXPECT_TRUE(
        rejects([&] { copy(context.group(), Words(102), buffer, options); }, {"102", "101"}));
    EXPECT_TRUE(rejects([&] { window.barrier(0, {.timeout = Duration::zero()}); }, {"timeout"}));

    member.meet();
    EXPECT_EQ(window.slice(101, 0).size(), 0);
    EXPECT_EQ(read(context, buffer), Words(101, 7));
    EXPECT_EQ(read_pad(context, window), Words(9216 / 4));
    expect_working(context);
  });
}

TEST_P(Windows, CopyOnlyArraysOfTheirOwnTypeOrBytes) {
  run(1, [](const Member&, RankContext& context) {
    const Window<Word> window = make_window(context, 4);
    const Buffer<Word> words = allocate(context, 4);
    const Buffer<float> floats = words.as<float>();
    const Options options = context.options();
    write(context, window.peer(0), 1);
    write(context, words, 2);
    EXPECT_TRUE(rejects([&] { window.put(0, floats, options); }, {"put", "float32"}));
    EXPECT_TRUE(rejects([&] { window.get(0, floats, options); }, {"get", "float32"}));
    const Window<std::uint32_t> flags = window.signal_pad_window();
    EXPECT_TRUE(
        rejects([&] { window.put_with_signal(0, floats, flags, 0, Update::set, 1, options); },
                {"put_with_signal", "float32"}));
    EXPECT_EQ(read(context, window.peer(0)), Words(4, 1));

    window.put(0, words.slice(0, 2).as<std::byte>(), options);
    window.slice(2, 2).as<std::byte>().put(0, floats.slice(2, 2), options);
    EXPECT_EQ(read(context, window.peer(0)), Words(4, 2));
  });
}

TEST_P(Windows, ExpiredSignalsAndWaitsLeaveTheGroupUsable) {
  run(2, [](const Member& member, RankContext& context) {
    const Window<Word> window = make_window(context, 1);
    if (member.is(0)) {
      EXPECT_TRUE(fails(context, [&] { window.wait(1, 3, briefly(context)); },
                        {ErrorCode::timeout, 1, {"wait", "channel 3", "100 ms"}}));
      window.signal(1, 4, context.options());
      EXPECT_TRUE(fails(context, [&] { window.signal(1, 4, briefly(context)); },
                        {ErrorCode::timeout, 1, {"signal", "channel 4"}}));
    }
    member.meet();
    context.group().check();
    if (member.is(0)) {
      window.wait(1, 3, context.options());
    } else {
      window.wait(0, 4, context.options());
      window.signal(0, 3, context.options());
    }
    expect_sum(context, window.local());
    EXPECT_EQ(read_pad(context, window), Words(9216 / 4));
  });
}

TEST_P(Windows, AWriteBeforeEitherBarrierIsSeenAfterIt) {
  run(2, [](const Member& member, RankContext& context) {
    const Window<Word> window = make_window(context, 2000);
    member.meet();
    for (const Word round : {0, 1}) {
      const std::span<Word> written = window.slice(round * 1000, 1000).peer(1);
      if (member.is(1)) {
        sleep_ms(30);
        write(context, written, 7 + round);
      }
      if (round == 0) window.barrier(0, context.options());
      if (round == 1) barrier(context.group(), context.options());
      EXPECT_EQ(read(context, written), Words(1000, 7 + round));
    }
  });
}

TEST_P(Windows, ASignalSentTheMomentTheRendezvousReturnsArrives) {
  run(2, [](const Member& member, RankContext& context) {
    for (Word round = 1; round <= 100; ++round) {
      const Window<Word> window =
          context.group().rendezvous(allocate(context, round), context.options());
      if (member.is(0)) {
        const Words message(round, round);
        copy(context.group(), message, window.peer(1), context.options());
        window.signal(1, 0, context.options());
        context.synchronize();
      } else {
        if (round % 10 == 0) sleep_ms(2);
        window.wait(0, 0, context.options());
        context.synchronize();
        Words received(round);
        copy(context.group(), window.local(), received, context.options());
        context.synchronize();
        ASSERT_EQ(received, Words(round, round));
      }
    }
  });
}

TEST_P(Windows, HavePadsOfTheirOwnAlsoInAReusedBlockAndInEachGroup) {
  run(2, [](const Member& member, RankContext& context) {
    const Group other = member.join();
    const Word* const block = make_window(context, 100'000, -1).local().data();
    const Buffer<Word> small = allocate(context, 1);
    ASSERT_EQ(small.data(), block);
    const std::array windows = {context.group().rendezvous(small, context.options()),
                                context.group().rendezvous(allocate(context, 0), context.options()),
                                other.rendezvous(small, context.options())};
    for (const Window<Word>& used : windows) {
      const int last = used.channels() - 1;
      used.signal(member.next(), last, context.options());
      context.synchronize();
      member.meet();
      for (const Window<Word>& window : windows) {
        EXPECT_EQ(std::ranges::count(read_pad(context, window), 0), 9216 / 4 - (&window == &used));
      }
      EXPECT_EQ(read(context, {block, 100'000}), Words(100'000, -1));
      used.wait(member.previous(), last, context.options());
      context.synchronize();
      member.meet();
    }
    other.close();
    expect_sum(context, small);
  });
}

}  // namespace
}  // namespace symmem::testing
