#include "selftest/conformance.hpp"

#include <array>

#include "selftest/sections.hpp"

namespace symmem::selftest {
namespace {

struct Section {
  const char* name;
  void (*check)(RankContext&, Depth, SectionResult&);
  /// Null if it always does.
  bool (*applies)(const Group&) noexcept = nullptr;
};

/// Simplest first: a section relies on what those before it have checked.
constexpr std::array kSections = {
    Section{"peer views", check_peer_views},
    Section{"barrier", check_barriers},
    Section{"signals", check_signals},
    Section{"all-reduce", check_all_reduce},
    Section{"collectives", check_collectives},
    Section{"tiles", check_tiles},
    Section{"send and receive", check_messages},
    Section{"one-sided", check_one_sided},
    Section{"variable all-to-all", check_splits},
    Section{"experts", check_experts},
    Section{"fused norm", check_norm},
    Section{.name = "graph replay", .check = check_graph_replay, .applies = has_graphs},
    Section{.name = "teams", .check = check_teams, .applies = spans_hosts},
};

}  // namespace

std::vector<SectionResult> run_conformance(
    const Group& group, Depth depth, const std::function<void(const SectionResult&)>& on_section) {
  RankContext context(group);
  std::vector<SectionResult> results;
  for (const Section& section : kSections) {
    if (section.applies != nullptr && !section.applies(group)) continue;
    SectionResult& result = results.emplace_back(SectionResult{.name = section.name});
    section.check(context, depth, result);
    if (on_section) on_section(result);
  }
  context.meet_on_host();
  return results;
}

}  // namespace symmem::selftest
