#pragma once

#include <array>
#include <cstddef>
#include <string>

#include "selftest/conformance.hpp"
#include "selftest/guarded.hpp"
#include "selftest/rank_context.hpp"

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

void check_peer_views(RankContext& context, Depth depth, SectionResult& section);
void check_barriers(RankContext& context, Depth depth, SectionResult& section);
void check_signals(RankContext& context, Depth depth, SectionResult& section);
void check_all_reduce(RankContext& context, Depth depth, SectionResult& section);
void check_collectives(RankContext& context, Depth depth, SectionResult& section);
void check_tiles(RankContext& context, Depth depth, SectionResult& section);
void check_messages(RankContext& context, Depth depth, SectionResult& section);
void check_one_sided(RankContext& context, Depth depth, SectionResult& section);
void check_splits(RankContext& context, Depth depth, SectionResult& section);
void check_experts(RankContext& context, Depth depth, SectionResult& section);
void check_norm(RankContext& context, Depth depth, SectionResult& section);
void check_teams(RankContext& context, Depth depth, SectionResult& section);
void check_graph_replay(RankContext& context, Depth depth, SectionResult& section);

}  // namespace symmem::selftest
