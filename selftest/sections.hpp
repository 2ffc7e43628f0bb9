#pragma once

#include <string>

#include "selftest/conformance.hpp"
#include "selftest/guarded.hpp"
#include "selftest/workbench.hpp"

// The sections of the conformance suite. Each is collective, and makes the same calls whatever it
// finds, so that a wrong result on one rank does not leave the others waiting.
namespace symmem::selftest {

inline void record(SectionResult& section, const std::string& description, const Verdict& verdict) {
  ++section.cases;
  if (!verdict.empty()) section.wrong.push_back(description + ": " + verdict);
}

void check_peer_views(Workbench& bench, Depth depth, SectionResult& section);
void check_barriers(Workbench& bench, Depth depth, SectionResult& section);
void check_signals(Workbench& bench, Depth depth, SectionResult& section);
void check_all_reduce(Workbench& bench, Depth depth, SectionResult& section);
void check_graph_replay(Workbench& bench, Depth depth, SectionResult& section);

}  // namespace symmem::selftest
