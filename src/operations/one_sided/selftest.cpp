#include "operations/one_sided/selftest.hpp"

#include <chrono>
#include <thread>

// Every call starts with a barrier: a peer may touch an operand only once its owner has loaded it.
namespace symmem::selftest {
namespace {

/// A flag fails the test at first, and passes it once it has been updated.
struct FlagChange {
  const char* name;
  std::uint32_t initial;
  Update how;
  std::uint32_t operand;
  Compare test;
  std::uint32_t threshold;
};

constexpr std::array kFlagChanges = {
    FlagChange{"equal", 5, Update::set, 9, Compare::equal, 9},
    FlagChange{"not_equal", 5, Update::add, 1, Compare::not_equal, 5},
    FlagChange{"less", 9, Update::set, 3, Compare::less, 9},
    FlagChange{"less_equal", 9, Update::add, ~0U, Compare::less_equal, 8},
    FlagChange{"greater", 5, Update::add, 1U << 31, Compare::greater, 5},
    FlagChange{"greater_equal", 5, Update::add, 4, Compare::greater_equal, 9}};

enum class Notice : std::uint8_t { put_with_signal, update, write_value };

struct PutCase {
  Notice notice;
  FlagChange change;
  Memory source;
  std::size_t bytes;
  std::size_t shift;
};

/// A flag with a neighbour on each side.
template <class W>
Operand& add_flag(CaseData& data, W initial) {
  Operand& flags = data.add("flags", Memory::symmetric, DataType::uint8, 3 * sizeof(W));
  flags.give(sizeof(W), bytes_of(std::vector{initial}));
  return flags;
}

/// Each rank puts into the next, which keeps a copy of what it finds when its wait ends.
template <class W>
void set_up_put(CaseData& data, const PutCase& call) {
  const int next = neighbour(data.group(), 1);
  const int previous = neighbour(data.group(), -1);
  // In the upper half of a wide word.
  const auto wide = [](std::uint32_t value) { return W{value} << (8 * sizeof(W) - 32); };
  const FlagChange& change = call.change;
  const W last = wide(change.operand) + (change.how == Update::add ? wide(change.initial) : 0);
  Operand& words = add_flag<W>(data, wide(change.initial));
  words.expect(sizeof(W), bytes_of(std::vector{last}));
  const Window<W> flags = words.window->as<W>();
  const Update how = flags.has_native_atomics(next) ? change.how : Update::set;
  const W operand = how == Update::set ? last : wide(change.operand);
  Operand& inbox = data.add("inbox", Memory::symmetric, DataType::uint8, call.bytes, call.shift);
  Operand& source = data.add("source", call.source, DataType::uint8, call.bytes, 2 * call.shift);
  Operand& kept = data.add("copy", Memory::ordinary, DataType::uint8, call.bytes);
  source.give(data.pattern(DataType::uint8, data.rank()));
  for (Operand* each : {&inbox, &kept}) {
    each->expect(data.pattern(DataType::uint8, previous));
  }
  data.call = [=, &group = data.group(), window = *inbox.window, from = source.array(),
               arrived = inbox.array(), to = kept.array()](const Options& options) {
    barrier(group, options);
    // So that a wait that does not wait is caught.
    if (group.rank() == 0) std::this_thread::sleep_for(std::chrono::microseconds(300));
    if (call.notice == Notice::put_with_signal) {
      window.put_with_signal(next, from, flags, 1, how, operand, options);
    } else {
      window.put(next, from, options);
    }
    if (call.notice == Notice::update) flags.update(next, 1, how, operand, options);
    if constexpr (sizeof(W) == sizeof(std::uint32_t)) {
      if (call.notice == Notice::write_value) {
        write_value(group, &flags.peer(next)[1], operand, options);
      }
    }
    flags.wait_until(previous, 1, change.test, wide(change.threshold), options);
    copy(group, arrived, to, options);
    return std::nullopt;
  };
}

template <class W>
TestCase put_case(const PutCase& call) {
  constexpr std::array kNames = {"put_with_signal", "put and update", "put and write_value"};
  return {concat(kNames[static_cast<std::size_t>(call.notice)], " of ", call.bytes,
                 " bytes, shifted by ", call.shift, ", until a word of ", sizeof(W), " bytes is ",
                 call.change.name),
          [call](CaseData& data) { set_up_put<W>(data, call); }};
}

TestCase get_case(Memory destination, std::size_t bytes, std::size_t shift) {
  const auto set_up = [=](CaseData& data) {
    const int peer = neighbour(data.group(), 1);
    Operand& source = data.add("source", Memory::symmetric, DataType::uint8, bytes + 7, shift);
    Operand& output = data.add("destination", destination, DataType::uint8, bytes, 2 * shift);
    source.give(data.pattern(DataType::uint8, data.rank()));
    output.expect(data.pattern(DataType::uint8, peer));
    data.call = [peer, &group = data.group(), window = *source.window,
                 to = output.array()](const Options& options) {
      barrier(group, options);
      window.get(peer, to, options);
      barrier(group, options);
      return std::nullopt;
    };
  };
  return {concat("get of ", bytes, " bytes, shifted by ", shift), set_up};
}

/// All ranks that have atomics among them add to one counter on each at the same time, and no
/// addition may be lost.
template <class W>
void set_up_counters(CaseData& data) {
  constexpr W kStart = 0xFFFF'FFFD;
  Operand& words = add_flag<W>(data, kStart);
  const Window<W> counter = words.window->as<W>();
  std::vector<int> adders = team_of(data.group());
  std::erase_if(adders, [&](int rank) { return !counter.has_native_atomics(rank); });
  W total = kStart;
  for (const int rank : adders) total += rank + 1;
  words.expect(sizeof(W), bytes_of(std::vector{total}));
  data.call = [=, &group = data.group()](const Options& options) {
    barrier(group, options);
    for (const int peer : adders) counter.update(peer, 1, Update::add, group.rank() + 1, options);
    counter.wait_until(neighbour(group, 1), 1, Compare::equal, total, options);
    return std::nullopt;
  };
}

Section put_and_get_cases(const Setting& setting) {
  TestCases cases = {
      put_case<std::uint64_t>(
          {Notice::put_with_signal, kFlagChanges[4], Memory::ordinary, 5001, 1}),
      put_case<std::uint32_t>({Notice::write_value, kFlagChanges[0], Memory::symmetric, 4096, 0}),
      get_case(Memory::ordinary, 5001, 1),
      {"additions to a counter of 8 bytes", set_up_counters<std::uint64_t>}};
  for (TestCase& test : cases) test.is_replayed = true;
  if (setting.is_quick) return {"one-sided", cases};

  cases.push_back({"additions to a counter of 4 bytes", set_up_counters<std::uint32_t>});
  constexpr std::array<std::size_t, 5> kSizes = {0, 1, 64, 4099, 300'001};
  for (const FlagChange& change : kFlagChanges) {
    for (const Notice notice : {Notice::put_with_signal, Notice::update}) {
      const std::size_t turn = cases.size() / 2;
      const PutCase call = {notice, change, turn % 4 < 2 ? Memory::symmetric : Memory::ordinary,
                            rotate(kSizes, turn), turn % 3};
      cases.push_back(put_case<std::uint32_t>(call));
      cases.push_back(put_case<std::uint64_t>(call));
    }
  }
  for (const std::size_t bytes : kSizes) {
    cases.push_back(get_case(Memory::symmetric, bytes, bytes % 3));
  }
  return {"one-sided", cases};
}

}  // namespace

Sections test_one_sided(const Setting& setting) {
  Sections sections = {peer_view_cases(setting), signal_cases(setting), put_and_get_cases(setting)};
  for (Section& section : sections) section.needs_equal_offsets = true;
  return sections;
}

}  // namespace symmem::selftest
