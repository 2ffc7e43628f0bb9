#include "selftest/case_runner.hpp"

#include <algorithm>

#include "exec/limits.hpp"
#include "selftest/sections.hpp"
#include "support/errors.hpp"

namespace symmem::selftest {
namespace {

bool is_truthful(Algorithm used, Algorithm asked, const CaseData& data, bool has_multicast) {
  if (spans_hosts(data.group())) return used == Algorithm::staged;
  if (used == Algorithm::automatic) return false;
  if (used == Algorithm::multicast) return asked == used && has_multicast;
  switch (asked) {
    case Algorithm::automatic: return true;
    case Algorithm::multicast: return !(has_multicast && data.suits_switch);
    case Algorithm::copy_engine:
      return used == (data.group().device().is_cuda() ? asked : Algorithm::one_shot);
    default: return used == asked;
  }
}

std::string describe_case(const TestCase& test) {
  std::string text = detail::concat(test.description, ", ", to_string(test.algorithm));
  if (test.max_blocks != 0) text += detail::concat(", at most ", test.max_blocks, " blocks");
  return text;
}

}  // namespace

CaseRunner::CaseRunner(RankContext& context, std::size_t capacity)
    : context_(&context),
      symmetric_(context.group().rendezvous(
          context.group().allocate<std::byte>(capacity, context.stream()), context.options())),
      ordinary_(context.allocate(capacity)) {
  context.meet_on_host();
}

Options CaseRunner::options_for(const TestCase& test) const {
  return {.stream = context_->stream(), .algorithm = test.algorithm, .max_blocks = test.max_blocks};
}

Verdict CaseRunner::run(const TestCase& test) {
  CaseData data = next_data();
  test.set_up(data);
  data.load();
  const std::optional<Algorithm> used = data.call(options_for(test));
  context_->synchronize();
  if (used && !is_truthful(*used, test.algorithm, data, symmetric_.has_multicast_support())) {
    return detail::concat("it claims to have used ", to_string(*used));
  }
  return data.check();
}

Graph CaseRunner::capture(const TestCase& test) {
  CaseData data = next_data();
  test.set_up(data);
  return context_->capture([&] { data.call(options_for(test)); });
}

Verdict CaseRunner::replay(const TestCase& test, Graph graph) {
  CaseData data = next_data();
  test.set_up(data);
  data.load();
  context_->replay(graph);
  context_->synchronize();
  return data.check();
}

std::size_t case_capacity(Device device, Depth depth) noexcept {
  constexpr std::size_t kLeast = 8 * detail::kMiB;
  return depth == Depth::quick ? kLeast : std::max(kLeast, 4 * detail::staging_bytes(device));
}

void run_cases(RankContext& context, Depth depth, const TestCases& cases, SectionResult& section) {
  CaseRunner runner(context, case_capacity(context.group().device(), depth));
  std::vector<Graph> graphs(cases.size());
  for (std::size_t index = 0; index < cases.size() && has_graphs(context.group()); ++index) {
    if (cases[index].is_replayed) graphs[index] = runner.capture(cases[index]);
  }
  context.meet_on_host();

  const int replays = depth == Depth::quick ? 1 : 2;
  for (std::size_t index = 0; index < cases.size(); ++index) {
    const std::string description = describe_case(cases[index]);
    record(section, description, runner.run(cases[index]));
    for (int replay = 0; replay < replays && graphs[index] != nullptr; ++replay) {
      record(section, "replay of " + description, runner.replay(cases[index], graphs[index]));
    }
  }
  // Calls between two ranks do not show that the others are done.
  context.meet_on_host();
}

}  // namespace symmem::selftest
