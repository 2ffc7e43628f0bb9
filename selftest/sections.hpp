#pragma once

#include <array>
#include <cstddef>
#include <string>

#include "selftest/conformance.hpp"
#include "selftest/guarded.hpp"
#include "selftest/workbench.hpp"

// The sections of the conformance suite. Each is collective, and makes the same calls whatever it
// finds, so that a wrong result on one rank does not leave the others waiting.
namespace symmem::selftest {

/// One type of each width.
inline constexpr std::array kWidths = {DataType::uint8, DataType::bfloat16, DataType::float32,
                                       DataType::float64};

template <class Choices>
auto rotate(const Choices& choices, std::size_t turn) {
  return choices[turn % choices.size()];
}

inline void record(SectionResult& section, const std::string& description, const Verdict& verdict) {
  ++section.cases;
  if (!verdict.empty()) section.wrong.push_back(description + ": " + verdict);
}

void check_peer_views(Workbench& bench, Depth depth, SectionResult& section);
void check_barriers(Workbench& bench, Depth depth, SectionResult& section);
void check_signals(Workbench& bench, Depth depth, SectionResult& section);
void check_all_reduce(Workbench& bench, Depth depth, SectionResult& section);
void check_collectives(Workbench& bench, Depth depth, SectionResult& section);
void check_tiles(Workbench& bench, Depth depth, SectionResult& section);
void check_messages(Workbench& bench, Depth depth, SectionResult& section);
void check_one_sided(Workbench& bench, Depth depth, SectionResult& section);
void check_splits(Workbench& bench, Depth depth, SectionResult& section);
void check_experts(Workbench& bench, Depth depth, SectionResult& section);
void check_norm(Workbench& bench, Depth depth, SectionResult& section);
void check_teams(Workbench& bench, Depth depth, SectionResult& section);
void check_graph_replay(Workbench& bench, Depth depth, SectionResult& section);

}  // namespace symmem::selftest
