#include "selftest/conformance.hpp"

#include "operations/all_reduce/selftest.hpp"
#include "selftest/family.hpp"

namespace symmem::selftest {
namespace {

void record(SectionResult& result, const std::string& description, const Verdict& verdict) {
  ++result.cases;
  if (!verdict.empty()) result.wrong.push_back(description + ": " + verdict);
}

/// No barrier parts the cases: a rank overwrites its operands as soon as its own call is complete.
/// It makes the same calls whatever it finds, so that a wrong result leaves no peer waiting.
SectionResult run_section(const Setting& setting, CaseRunner& runner, const Section& section) {
  std::vector<std::pair<const TestCase*, Graph>> graphs;
  for (const TestCase& test : section.cases) {
    if (!test.is_replayed || !has_graphs(setting.context.group())) continue;
    if (test.has_counts && spans_hosts(setting.context.group())) continue;
    graphs.emplace_back(&test, runner.capture(test));
  }
  setting.context.meet_on_host();

  SectionResult result = {.name = section.name};
  for (const TestCase& test : section.cases) record(result, describe(test), runner.run(test));
  const int replays =
      !section.is_replayed_often ? (setting.is_quick ? 1 : 2) : (setting.is_quick ? 2 : 20);
  for (int replay = 0; replay < replays && !graphs.empty(); ++replay) {
    for (const auto& [test, graph] : graphs) {
      record(result, "replay of " + describe(*test), runner.replay(*test, graph));
    }
    // It moves the epochs on by an amount that no graph could have recorded.
    record(result, "an eager call between replays", runner.run(section.cases.front()));
  }
  // Calls between two ranks do not show that the others are done.
  setting.context.meet_on_host();
  return result;
}

/// Some of the section's cases again, with operands that lie differently on each rank.
void add_rearranged(const Setting& setting, const Section& section, TestCases& cases) {
  // Prime, so as not to fall in step with the cases' own loops.
  const std::size_t stride = section.cases.size() < 60 ? 1 : 7;
  for (std::size_t index = 0; index < section.cases.size(); index += stride) {
    TestCase test = section.cases[index];
    if (test.algorithm == Algorithm::copy_engine) continue;
    test.arrangement = Arrangement::shifted;
    cases.push_back(test);
    // Only the library's own choice may read ordinary memory where it could be symmetric.
    if (setting.is_quick && test.algorithm != Algorithm::automatic) continue;
    test.algorithm = Algorithm::automatic;
    test.arrangement = Arrangement::mixed;
    cases.push_back(test);
  }
}

SectionResult check_teams(const Group& group) {
  SectionResult result = {.name = "teams"};
  const auto check = [&](const char* description, const Group& team) {
    RankContext context(team);
    CaseRunner runner(context, 0);
    record(result, description, runner.run(AllReduceCase{DataType::bfloat16, ReduceOp::sum, 5003}));
    context.meet_on_host();
  };
  check("an all-reduce within the host", group.local_team());
  check("an all-reduce across the hosts", group.cross_team());
  return result;
}

}  // namespace

std::vector<SectionResult> run_conformance(
    const Group& group, Depth depth, const std::function<void(const SectionResult&)>& on_section) {
  std::vector<SectionResult> results;
  const auto report = [&](const SectionResult& result) {
    results.push_back(result);
    if (on_section) on_section(result);
  };
  RankContext context(group);
  const Setting setting(context, depth);
  CaseRunner runner(context, setting.capacity);
  Section rearranged = {"unlike placement", {}};
#define SYMMEM_FAMILY(family, ...) test_##family,
  for (const auto family : {SYMMEM_OPERATIONS(SYMMEM_FAMILY)}) {
    for (const Section& section : family(setting)) {
      report(run_section(setting, runner, section));
      if (!section.needs_equal_offsets) add_rearranged(setting, section, rearranged.cases);
    }
  }
#undef SYMMEM_FAMILY
  report(run_section(setting, runner, rearranged));
  if (spans_hosts(group)) report(check_teams(group));
  context.meet_on_host();
  return results;
}

}  // namespace symmem::selftest
