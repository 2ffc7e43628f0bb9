#include "selftest/family.hpp"

namespace symmem::selftest {
namespace {

struct MessageCase {
  /// Whether ranks pair up to send and receive by turns, or do both at once in a ring.
  bool is_paired;
  Placement placement;
  DataType type;
  std::size_t bytes;
  std::size_t shift;
};

void set_up_messages(CaseData& data, const MessageCase& call) {
  const int rank = data.rank();
  const int partner = (rank ^ 1) < data.ranks() ? rank ^ 1 : rank;
  const int to = call.is_paired ? partner : (rank + 1) % data.ranks();
  const int from = call.is_paired ? partner : (rank + data.ranks() - 1) % data.ranks();
  // Unless they share memory, what a rank sends is longer or shorter than what it receives.
  const auto count_of = [&](int sender) {
    const std::size_t count = call.bytes / size_of(call.type);
    return is_in_place(call.placement) || sender % 2 == 0 ? count : count / 3;
  };
  Operand& input =
      data.add("input", input_memory(call.placement), call.type, count_of(rank), call.shift);
  Operand& output = is_in_place(call.placement)
                        ? input
                        : data.add("output", output_memory(call.placement), call.type,
                                   count_of(from), 2 * call.shift);
  input.give(data.pattern(call.type, rank));
  output.expect(data.pattern(call.type, from));
  data.call = [=, &group = data.group(), sent = input.array(),
               received = output.array()](const Options& options) {
    if (!call.is_paired || partner == rank) {
      send_receive(group, sent, to, received, from, options);
    } else if (rank < partner) {
      send(group, sent, to, options);
      receive(group, received, from, options);
    } else {
      receive(group, received, from, options);
      send(group, sent, to, options);
    }
    return std::nullopt;
  };
}

}  // namespace

Sections test_messages(const Setting& setting) {
  TestCases cases;
  const auto add = [&](const MessageCase& call, int max_blocks) {
    cases.push_back(
        {.description = concat(call.is_paired ? "send and receive" : "send_receive", " of ",
                               call.bytes, " bytes of ", to_string(call.type), ", ",
                               name_of(call.placement), ", shifted by ", call.shift),
         .set_up = [call](CaseData& data) { set_up_messages(data, call); },
         .max_blocks = max_blocks,
         .is_replayed = cases.size() < 2});
  };
  add({true, Placement::ordinary, DataType::uint8, 10'001, 1}, 0);
  add({false, Placement::symmetric, DataType::float32, 70'004, 0}, 0);
  for (const DataType type : kDataTypes) add({false, Placement::ordinary, type, 1008, 1}, 0);
  if (setting.is_quick) return {{"send and receive", cases}};

  for (const bool is_paired : {true, false}) {
    for (const Placement placement : kPlacements) {
      if (is_paired && is_in_place(placement)) continue;
      for (const std::size_t bytes : {0, 8, 1000, 100'003}) {
        const std::size_t turn = cases.size();
        add({is_paired, placement, rotate(kWidths, turn / 3), bytes, turn % 5 / 3},
            static_cast<int>(turn % 3));
      }
    }
    // More than the pipes between two ranks hold.
    const std::size_t bytes = 2 * setting.staging / setting.ranks + 5;
    add({is_paired, is_paired ? Placement::ordinary : Placement::ordinary_in_place, DataType::uint8,
         bytes * 7 / 8, 1},
        is_paired ? 0 : 3);
    add({is_paired, Placement::symmetric, DataType::uint8, bytes * 7 / 8, 1}, 0);
  }
  return {{"send and receive", cases}};
}

}  // namespace symmem::selftest
