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

void write(const Workbench& bench, std::span<Word> destination, std::uint64_t round) {
  bench.upload(destination.data(), message(destination.size(), round, bench.group().rank()));
}

Verdict check(const Workbench& bench, std::span<const Word> source, std::uint64_t round,
              int writer) {
  bench.synchronize();
  const Verdict wrong = compare(bench.download(source.data(), source.size_bytes()),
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
Verdict check_every_peer(const Workbench& bench, const Window<Word>& window, std::uint64_t round) {
  for (int peer = 0; peer < window.world_size(); ++peer) {
    Verdict wrong = window.can_reach(peer) ? check(bench, window.peer(peer), round, peer)
                                           : check_is_refused(window, peer);
    if (!wrong.empty()) return wrong;
  }
  return {};
}

/// Zeroed, so that what an earlier section left in the block is not taken for a message.
Window<Word> make_window(Workbench& bench, std::size_t words) {
  const auto buffer = bench.group().allocate<Word>(words, bench.stream());
  bench.fill(buffer.data(), buffer.size_bytes(), std::byte{0});
  bench.synchronize();
  auto window = bench.group().rendezvous(buffer, bench.options());
  bench.meet_on_host();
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
Verdict check_stream_of_signals(const Workbench& bench, const Window<Word>& window, int rounds) {
  const int first = team_of(bench.group()).front();
  const int last = team_of(bench.group()).back();
  Verdict verdict;
  for (int round = 0; round < rounds; ++round) {
    const std::span<Word> mailbox = slot(window, round).peer(last);
    if (window.rank() == first) {
      write(bench, mailbox, round);
      window.signal(last, 0, bench.options());
    }
    if (window.rank() == last) {
      std::this_thread::sleep_for(std::chrono::microseconds(200));
      window.wait(first, 0, bench.options());
      if (verdict.empty()) verdict = check(bench, mailbox, round, first);
    }
  }
  return verdict;
}

Verdict check_pad_at_rest(const Workbench& bench, const Window<Word>& window) {
  barrier(bench.group(), bench.options());
  bench.synchronize();
  const std::span<std::uint32_t> pad = window.signal_pad_window().peer(window.rank());
  return compare(bench.download(pad.data(), pad.size_bytes()),
                 std::vector<std::byte>(pad.size_bytes()), sizeof(std::uint32_t));
}

}  // namespace

void check_peer_views(Workbench& bench, Depth /*depth*/, SectionResult& section) {
  constexpr std::size_t kWords = 70'001;
  const Group& group = bench.group();
  const Window<Word> whole = make_window(bench, kWords);
  const int next = neighbour(group, 1);
  const int previous = neighbour(group, -1);

  // Ranks meet on the host, so that this section stands even if the barriers are wrong.
  std::uint64_t round = 0;
  const auto check_view = [&](const std::string& name, const Window<Word>& view, Word* local) {
    write(bench, {local, view.size()}, ++round);
    bench.meet_on_host();
    record(section, "reading " + name, check_every_peer(bench, view, round));
    bench.meet_on_host();
    write(bench, view.peer(next), ++round);
    bench.meet_on_host();
    record(section, "writing " + name, check(bench, {local, view.size()}, round, previous));
  };
  Word* const start = whole.local().data();
  check_view("a whole buffer", whole, start);
  check_view("a slice of a window", whole.slice(1001, 333), start + 1001);
  check_view("a slice of a slice", whole.slice(7, kWords - 7).slice(kWords - 8, 1),
             start + kWords - 1);
  check_view("the window of a slice",
             group.rendezvous(whole.local().slice(1000, 1000), bench.options()), start + 1000);
}

void check_barriers(Workbench& bench, Depth depth, SectionResult& section) {
  const int rounds = rounds_at(depth);
  const Window<Word> window = make_window(bench, kSlotWords * 2 * rounds);
  for (int round = 0; round < 2 * rounds; ++round) {
    straggle(bench.group(), round);
    write(bench, slot(window, round).peer(window.rank()), round);
    std::string description = "the group's barrier";
    if (round < rounds) {
      const Algorithm algorithm = round % 2 == 0 ? Algorithm::automatic : Algorithm::multicast;
      description += concat(", ", to_string(algorithm));
      barrier(bench.group(), {.stream = bench.stream(), .algorithm = algorithm});
    } else {
      description = concat("a window's barrier on channel ", channel_of(window, round));
      window.barrier(channel_of(window, round), bench.options());
    }
    record(section, description, check_every_peer(bench, slot(window, round), round));
  }
  record(section, "the signal pad after barriers", check_pad_at_rest(bench, window));
}

void check_signals(Workbench& bench, Depth depth, SectionResult& section) {
  const int rounds = rounds_at(depth);
  const Window<Word> window = make_window(bench, kSlotWords * 2 * rounds);
  for (int round = 0; round < rounds; ++round) {
    const int distance = round + 1;
    const int receiver = neighbour(bench.group(), distance);
    const int sender = neighbour(bench.group(), -distance);
    const int channel = channel_of(window, round);
    straggle(bench.group(), round);
    write(bench, slot(window, round).peer(receiver), round);
    window.signal(receiver, channel, bench.options());
    window.wait(sender, channel, bench.options());
    record(section, concat("a ring of stride ", distance, " on channel ", channel),
           check(bench, slot(window, round).peer(window.rank()), round, sender));
  }
  const Window<Word> unused = window.slice(rounds * kSlotWords, rounds * kSlotWords);
  record(section, "signals sent faster than they are taken",
         check_stream_of_signals(bench, unused, rounds));
  record(section, "the signal pad after signals", check_pad_at_rest(bench, window));
}

}  // namespace symmem::selftest
