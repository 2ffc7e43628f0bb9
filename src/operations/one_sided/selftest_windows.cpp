// Peers' addresses, and signals.
#include <chrono>
#include <thread>

#include "operations/one_sided/selftest.hpp"

namespace symmem::selftest {
namespace {

using Words = Window<std::int32_t>;

Verdict check_far_peers_are_refused(const Words& view) {
  for (int peer = 0; peer < view.world_size(); ++peer) {
    if (view.can_reach(peer)) continue;
    try {
      return concat("rank ", peer, " of another host has the address ", view.peer(peer).data());
    } catch (const Error& error) {
      if (error.code() != ErrorCode::invalid_argument) return error.what();
    }
  }
  return {};
}

constexpr std::size_t kViewedWords = 20'001;

/// Reads all peers' views, and then writes the next one's. Ranks meet on the host, so that this
/// stands even if the barriers are wrong.
TestCase view_case(RankContext& context, const char* name, std::size_t first,
                   const std::function<Words(const Words&)>& view_of) {
  const auto set_up = [=, &context](CaseData& data) {
    const Group& group = data.group();
    Operand& buffer = data.add("buffer", Memory::symmetric, DataType::int32, kViewedWords);
    const Words view = view_of(buffer.window->as<std::int32_t>());
    Operand& source = data.add("source", Memory::ordinary, DataType::int32, view.size());
    buffer.give(data.pattern(DataType::int32, data.rank()));
    source.give(data.pattern(DataType::int32, data.ranks() + data.rank()));
    const Pattern written = data.pattern(DataType::int32, data.ranks() + neighbour(group, -1));
    buffer.expect(first, written.elements(0, view.size()));
    data.call = [=, &context, &group, &source,
                 read_peers = add_copy_of_peers(data, view, first)](const Options& options) {
      context.meet_on_host();
      read_peers(options);
      context.synchronize();
      context.meet_on_host();
      context.upload(view.peer(neighbour(group, 1)).data(), source.before);
      context.meet_on_host();
      return std::nullopt;
    };
    data.judge = [view] { return check_far_peers_are_refused(view); };
  };
  return {concat("reading and writing ", name), set_up};
}

constexpr std::size_t kMessageBytes = 268;

/// The sender puts messages into the receiver, which copies each out after its signal. Either may
/// be absent. `round` picks the channel, and the rank that is slow.
void set_up_signals(CaseData& data, std::optional<int> receiver, std::optional<int> sender,
                    int messages, int round) {
  const std::size_t bytes = messages * kMessageBytes;
  Operand& inbox = data.add("inbox", Memory::symmetric, DataType::uint8, bytes);
  Operand& source = data.add("source", Memory::ordinary, DataType::uint8, bytes);
  Operand& kept = data.add("copy", Memory::ordinary, DataType::uint8, bytes);
  source.give(data.pattern(DataType::uint8, data.rank()));
  for (Operand* each : {&inbox, &kept}) {
    if (sender) each->expect(data.pattern(DataType::uint8, *sender));
  }
  data.call = [=, &group = data.group(), &inbox, &source, &kept](const Options& options) {
    const Window<std::byte>& window = *inbox.window;
    barrier(group, options);
    for (std::size_t at = 0; at < bytes; at += kMessageBytes) {
      straggle(group, round);
      if (receiver) {
        window.slice(at, kMessageBytes).put(*receiver, source.array(at, kMessageBytes), options);
        window.signal(*receiver, channel_of(window, round), options);
      }
      if (!sender) continue;
      window.wait(*sender, channel_of(window, round), options);
      copy(group, inbox.array(at, kMessageBytes), kept.array(at, kMessageBytes), options);
    }
    return std::nullopt;
  };
}

}  // namespace

std::function<void(const Options&)> add_copy_of_peers(CaseData& data, const Words& view,
                                                      std::size_t first) {
  const std::vector<int> team = team_of(data.group());
  const std::size_t count = view.size();
  Operand& kept = data.add("peers' words", Memory::ordinary, DataType::int32, team.size() * count);
  for (std::size_t place = 0; place < team.size(); ++place) {
    kept.expect(place * count, data.pattern(DataType::int32, team[place]).elements(first, count));
  }
  return [=, &group = data.group(), &kept](const Options& options) {
    for (std::size_t place = 0; place < team.size(); ++place) {
      copy(group, view.peer(team[place]), kept.array(place * count, count), options);
    }
  };
}

void straggle(const Group& group, int round) {
  if (round % group.size() != group.rank()) return;
  std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

int channel_of(const Window<std::byte>& window, int round) {
  return std::array{0, window.channels() - 1, window.channels() / 2}[round % 3];
}

TestCase signal_pad_at_rest() {
  const auto set_up = [](CaseData& data) {
    const Operand& buffer = data.add("buffer", Memory::symmetric, DataType::uint8, 1);
    const std::span<std::uint32_t> pad = buffer.window->signal_pad_window().peer(data.rank());
    Operand& kept = data.add("signal pad", Memory::ordinary, DataType::uint32, pad.size());
    kept.expect(0, std::vector<std::byte>(pad.size_bytes()));
    data.call = [pad, &group = data.group(), &kept](const Options& options) {
      barrier(group, options);
      copy(group, pad, kept.array(), options);
      // No peer may signal again before the copy is made.
      barrier(group, options);
      return std::nullopt;
    };
  };
  return {"the signal pad is zero afterwards", set_up};
}

Section peer_view_cases(const Setting& setting) {
  RankContext& context = setting.context;
  const auto last_word = [](const Words& all) {
    return all.slice(7, kViewedWords - 7).slice(kViewedWords - 8, 1);
  };
  const auto rendezvous_again = [&context](const Words& all) {
    return context.group().rendezvous(all.local().slice(1000, 1000), context.options());
  };
  return {"peer views",
          {view_case(context, "a whole window", 0, std::identity()),
           view_case(context, "a slice of a window", 1001,
                     [](const Words& all) { return all.slice(1001, 333); }),
           view_case(context, "a slice of a slice", kViewedWords - 1, last_word),
           view_case(context, "the window of a slice", 1000, rendezvous_again)}};
}

Section signal_cases(const Setting& setting) {
  const int rounds = setting.is_quick ? 3 : 24;
  TestCases cases;
  for (int round = 0; round < rounds; ++round) {
    const auto set_up = [round](CaseData& data) {
      const Group& group = data.group();
      set_up_signals(data, neighbour(group, round + 1), neighbour(group, -round - 1), 1, round);
    };
    cases.push_back({concat("a ring of stride ", round + 1), set_up});
  }
  cases.front().is_replayed = true;
  // A flag holds one signal, so a sender that runs ahead must be held back, or one is lost.
  const auto set_up_stream = [rounds](CaseData& data) {
    const int first = team_of(data.group()).front();
    const int last = team_of(data.group()).back();
    set_up_signals(data, data.rank() == first ? std::optional(last) : std::nullopt,
                   data.rank() == last ? std::optional(first) : std::nullopt, rounds, last);
  };
  cases.push_back({"signals sent faster than they are taken", set_up_stream});
  cases.push_back(signal_pad_at_rest());
  return {"signals", cases, true};
}

}  // namespace symmem::selftest
