#include <array>
#include <chrono>
#include <cstdint>
#include <thread>
#include <vector>

#include "selftest/reference.hpp"
#include "selftest/sections.hpp"
#include "support/errors.hpp"

namespace symmem::selftest {
namespace {

using detail::concat;
using Word = std::int32_t;

/// The words that `rank` writes in a round.
std::vector<std::byte> message(std::size_t words, std::uint64_t round, int rank) {
  return generate({.type = DataType::int32, .count = words, .seed = round}, rank);
}

void write(const RankContext& context, std::span<Word> destination, std::uint64_t round) {
  context.upload(destination.data(), message(destination.size(), round, context.group().rank()));
}

Verdict check(const RankContext& context, std::span<const Word> source, std::uint64_t round,
              int writer) {
  context.synchronize();
  const Verdict wrong = compare(context.download(source.data(), source.size_bytes()),
                                message(source.size(), round, writer), sizeof(Word));
  return wrong.empty() ? wrong : concat("from rank ", writer, ", ", wrong);
}

Verdict check_is_refused(const Window<Word>& window, int peer) {
  try {
    return concat("rank ", peer, " of another host has the address ", window.peer(peer).data());
  } catch (const Error& error) {
    return error.code() == ErrorCode::invalid_argument ? Verdict() : error.what();
  }
}

/// Checks that each rank's part of the window holds that rank's message.
Verdict check_every_peer(const RankContext& context, const Window<Word>& window,
                         std::uint64_t round) {
  for (int peer = 0; peer < window.world_size(); ++peer) {
    Verdict wrong = window.can_reach(peer) ? check(context, window.peer(peer), round, peer)
                                           : check_is_refused(window, peer);
    if (!wrong.empty()) return wrong;
  }
  return {};
}

/// Zeroed, so that what an earlier section left in the block is not taken for a message.
Window<Word> make_window(RankContext& context, std::size_t words) {
  const auto buffer = context.group().allocate<Word>(words, context.stream());
  context.fill(buffer.data(), buffer.size_bytes(), std::byte{0});
  context.synchronize();
  auto window = context.group().rendezvous(buffer, context.options());
  context.meet_on_host();
  return window;
}

/// Makes one rank late, a different one each round, so that a wait that does not wait is caught.
void straggle(const Group& group, int round) {
  if (round % group.size() != group.rank()) return;
  std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

constexpr std::size_t kSlotWords = 67;

/// Each round has a slot of its own, so that no second barrier must keep rounds apart.
Window<Word> slot(const Window<Word>& window, int round) {
  return window.slice(round * kSlotWords, kSlotWords);
}

int rounds_at(Depth depth) {
  return depth == Depth::quick ? 3 : 24;
}

int channel_of(const Window<Word>& window, int round) {
  return std::array{0, window.channels() - 1, window.channels() / 2}[round % 3];
}

/// A flag holds one signal, so a sender that runs ahead must be held back, or one is lost.
Verdict check_stream_of_signals(const RankContext& context, const Window<Word>& window,
                                int rounds) {
  const int first = team_of(context.group()).front();
  const int last = team_of(context.group()).back();
  Verdict verdict;
  for (int round = 0; round < rounds; ++round) {
    const std::span<Word> mailbox = slot(window, round).peer(last);
    if (window.rank() == first) {
      write(context, mailbox, round);
      window.signal(last, 0, context.options());
    }
    if (window.rank() == last) {
      std::this_thread::sleep_for(std::chrono::microseconds(200));
      window.wait(first, 0, context.options());
      if (verdict.empty()) verdict = check(context, mailbox, round, first);
    }
  }
  return verdict;
}

Verdict check_pad_at_rest(const RankContext& context, const Window<Word>& window) {
  barrier(context.group(), context.options());
  context.synchronize();
  const std::span<std::uint32_t> pad = window.signal_pad_window().peer(window.rank());
  return compare(context.download(pad.data(), pad.size_bytes()),
                 std::vector<std::byte>(pad.size_bytes()), sizeof(std::uint32_t));
}

}  // namespace

void check_peer_views(RankContext& context, Depth /*depth*/, SectionResult& section) {
  constexpr std::size_t kWords = 70'001;
  const Group& group = context.group();
  const Window<Word> whole = make_window(context, kWords);
  const int next = neighbour(group, 1);
  const int previous = neighbour(group, -1);

  // Ranks meet on the host, so that this section stands even if the barriers are wrong.
  std::uint64_t round = 0;
  const auto check_view = [&](const std::string& name, const Window<Word>& view, Word* local) {
    write(context, {local, view.size()}, ++round);
    context.meet_on_host();
    record(section, "reading " + name, check_every_peer(context, view, round));
    context.meet_on_host();
    write(context, view.peer(next), ++round);
    context.meet_on_host();
    record(section, "writing " + name, check(context, {local, view.size()}, round, previous));
  };
  Word* const start = whole.local().data();
  check_view("a whole buffer", whole, start);
  check_view("a slice of a window", whole.slice(1001, 333), start + 1001);
  check_view("a slice of a slice", whole.slice(7, kWords - 7).slice(kWords - 8, 1),
             start + kWords - 1);
  check_view("the window of a slice",
             group.rendezvous(whole.local().slice(1000, 1000), context.options()), start + 1000);
}

void check_barriers(RankContext& context, Depth depth, SectionResult& section) {
  const int rounds = rounds_at(depth);
  const Window<Word> window = make_window(context, kSlotWords * 2 * rounds);
  for (int round = 0; round < 2 * rounds; ++round) {
    straggle(context.group(), round);
    write(context, slot(window, round).peer(window.rank()), round);
    std::string description = "the group's barrier";
    if (round < rounds) {
      const Algorithm algorithm = round % 2 == 0 ? Algorithm::automatic : Algorithm::multicast;
      description += concat(", ", to_string(algorithm));
      barrier(context.group(), {.stream = context.stream(), .algorithm = algorithm});
    } else {
      description = concat("a window's barrier on channel ", channel_of(window, round));
      window.barrier(channel_of(window, round), context.options());
    }
    record(section, description, check_every_peer(context, slot(window, round), round));
  }
  record(section, "the signal pad after barriers", check_pad_at_rest(context, window));
}

void check_signals(RankContext& context, Depth depth, SectionResult& section) {
  const int rounds = rounds_at(depth);
  const Window<Word> window = make_window(context, kSlotWords * 2 * rounds);
  for (int round = 0; round < rounds; ++round) {
    const int distance = round + 1;
    const int receiver = neighbour(context.group(), distance);
    const int sender = neighbour(context.group(), -distance);
    const int channel = channel_of(window, round);
    straggle(context.group(), round);
    write(context, slot(window, round).peer(receiver), round);
    window.signal(receiver, channel, context.options());
    window.wait(sender, channel, context.options());
    record(section, concat("a ring of stride ", distance, " on channel ", channel),
           check(context, slot(window, round).peer(window.rank()), round, sender));
  }
  const Window<Word> unused = window.slice(rounds * kSlotWords, rounds * kSlotWords);
  record(section, "signals sent faster than they are taken",
         check_stream_of_signals(context, unused, rounds));
  record(section, "the signal pad after signals", check_pad_at_rest(context, window));
}

}  // namespace symmem::selftest
