#include "operations/one_sided/selftest.hpp"

namespace symmem::selftest {
namespace {

/// Each rank writes its words before the barrier, and reads all peers' after it.
TestCase barrier_case(bool is_of_window, int round, Algorithm algorithm) {
  const auto set_up = [=](CaseData& data) {
    Operand& words = data.add("words", Memory::symmetric, DataType::int32, 67);
    Operand& source = data.add("source", Memory::ordinary, DataType::int32, 67);
    source.give(data.pattern(DataType::int32, data.rank()));
    words.expect(0, source.before);
    const auto read_peers = add_copy_of_peers(data, words.window->as<std::int32_t>(), 0);
    data.call = [=, &group = data.group(), &words, &source](const Options& options) {
      const Options plain = {.stream = options.stream};
      straggle(group, round);
      copy(group, source.array(), words.array(), plain);
      if (is_of_window) {
        words.window->barrier(channel_of(*words.window, round), options);
      } else {
        barrier(group, options);
      }
      read_peers(plain);
      // Only then may the next case overwrite the words.
      barrier(group, plain);
      return std::nullopt;
    };
  };
  return {.description = concat(is_of_window ? "a window's" : "the group's", " barrier ", round),
          .set_up = set_up,
          .algorithm = algorithm,
          .is_replayed = round == 0};
}

}  // namespace

Sections test_barrier(const Setting& setting) {
  TestCases cases;
  for (int round = 0; round < (setting.is_quick ? 3 : 24); ++round) {
    const Algorithm algorithm = round % 2 == 0 ? Algorithm::automatic : Algorithm::multicast;
    cases.push_back(barrier_case(false, round, algorithm));
    cases.push_back(barrier_case(true, round, Algorithm::automatic));
  }
  cases.push_back(signal_pad_at_rest());
  return {{"barrier", cases, true, true}};
}

}  // namespace symmem::selftest
