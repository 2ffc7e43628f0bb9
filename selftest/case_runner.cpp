#include "selftest/case_runner.hpp"

#include "support/errors.hpp"
#include "support/rounding.hpp"

namespace symmem::selftest {
namespace {

bool is_truthful(Algorithm used, const CaseData& data, bool has_multicast) {
  const Algorithm asked = data.options.algorithm;
  if (spans_hosts(data.group())) return used == Algorithm::staged;
  if (used == Algorithm::automatic) return false;
  if (used == Algorithm::multicast) {
    return has_multicast && (asked == used || (asked == Algorithm::automatic && data.only_copies));
  }
  switch (asked) {
    case Algorithm::automatic: return !data.accepts || data.accepts(used);
    case Algorithm::multicast: return !(has_multicast && data.suits_switch);
    case Algorithm::copy_engine:
      return used == (data.group().device().is_cuda() ? asked : Algorithm::one_shot);
    default: return used == asked;
  }
}

Regions make_regions(RankContext& context, std::size_t bytes) {
  const auto make_window = [&] {
    const Group& group = context.group();
    return group.rendezvous(group.allocate<std::byte>(bytes, context.stream()), context.options());
  };
  return {{make_window(), make_window()}, context.allocate(2 * bytes)};
}

}  // namespace

std::string describe(const TestCase& test) {
  std::string text = detail::concat(test.description, ", ", to_string(test.algorithm));
  if (test.max_blocks != 0) text += detail::concat(", at most ", test.max_blocks, " blocks");
  if (test.arrangement != Arrangement::alike) text += ", at other places on each rank";
  if (test.arrangement == Arrangement::mixed) text += " and ordinary on the last";
  return text;
}

CaseRunner::CaseRunner(RankContext& context, std::size_t capacity, int lane)
    // With room for guards, shifts and small operands.
    : context_(&context),
      regions_(make_regions(context, capacity + 64 * detail::kKiB)),
      lane_(lane) {
  context.meet_on_host();
}

CaseData CaseRunner::set_up(const TestCase& test) {
  CaseData data = next_data(test.arrangement);
  data.options = {.stream = context_->stream(),
                  .lane = lane_,
                  .algorithm = test.algorithm,
                  .max_blocks = test.max_blocks};
  test.set_up(data);
  return data;
}

CaseData CaseRunner::load(const TestCase& test) {
  CaseData data = set_up(test);
  data.load();
  return data;
}

Verdict CaseRunner::run(const TestCase& test) {
  CaseData data = load(test);
  const std::optional<Algorithm> used = data.enqueue();
  context_->synchronize();
  // Ranks that lie differently may fall back on another algorithm.
  if (used && test.arrangement == Arrangement::alike &&
      !is_truthful(*used, data, regions_.symmetric[0].has_multicast_support())) {
    return detail::concat("it claims to have used ", to_string(*used));
  }
  return data.check();
}

Graph CaseRunner::capture(const TestCase& test) {
  const CaseData data = set_up(test);
  return context_->capture([&] { data.enqueue(); });
}

Verdict CaseRunner::replay(const TestCase& test, const Graph& graph) {
  CaseData data = load(test);
  context_->replay(graph);
  context_->synchronize();
  return data.check();
}

}  // namespace symmem::selftest
