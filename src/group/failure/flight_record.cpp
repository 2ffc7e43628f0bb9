#include "group/failure/flight_record.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>
#include <vector>

#include "exec/limits.hpp"
#include "group/failure/fault_text.hpp"
#include "memory/symmetric_space.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"

namespace symmem::detail {
namespace {

/// A step's name, padded with zeros, as a FlightRecord's details hold it.
using StepName = std::array<char, 16>;
using StepWords = std::array<std::uint64_t, 2>;

std::string describe_rank(const Team& team, int rank, int lanes) {
  std::string text;
  for (int lane = 0; lane < lanes; ++lane) {
    const std::string calls = FlightRecord::of(team, rank, lane).describe();
    if (calls.empty()) continue;
    text += concat(text.empty() ? "" : ", and ", calls, lanes > 1 ? concat(" on lane ", lane) : "");
  }
  return text.empty() ? "none" : text;
}

}  // namespace

FlightRecord& FlightRecord::of(const Team& team, int rank, int lane) noexcept {
  static_assert(SymmetricSpace::kNoteBytes + kMostLanes * sizeof(FlightRecord) <= Team::kNoteBytes);
  return reinterpret_cast<FlightRecord*>(team.notes(rank) + SymmetricSpace::kNoteBytes)[lane];
}

void FlightRecord::note_step(std::string_view name) noexcept {
  StepName letters{};
  name.copy(letters.data(), letters.size());
  const auto words = std::bit_cast<StepWords>(letters);
  set(details_[0], words[0]);
  set(details_[1], words[1]);
  set(aside_, kIsStep);
  note_set_up_thread();
}

std::string FlightRecord::describe() const {
  std::string aside = describe_aside();
  if (collectives() == 0) return aside;
  const SignatureFields call = unpack({{get(signature_word_), get(count_)}});
  const bool has_data = call.operation != Operation::barrier;
  return concat("collective ", collectives(), " (", name_of(call.operation),
                has_data ? concat(", ", call.count, " x ", to_string(call.type)) : "", ')',
                aside.empty() ? "" : ", then ", aside);
}

std::string FlightRecord::describe_aside() const {
  const std::uint64_t aside = get(aside_);
  const std::uint64_t detail = get(details_[0]);
  if (aside == 0) return "";
  if (aside == kIsStep) {
    const auto letters = std::bit_cast<StepName>(StepWords{detail, get(details_[1])});
    return {letters.data(), ::strnlen(letters.data(), letters.size())};
  }
  const auto operation = static_cast<Operation>(aside >> 8 & 0xFF);
  if (operation == Operation::window_barrier) {
    return concat("window barrier ", window_barriers(), " (channel ", detail, ')');
  }
  const std::string more = scope_of(operation) == Scope::pair ? ", " + format_size(detail)
                           : has_channel(operation)           ? concat(", channel ", detail)
                                                              : "";
  return concat(name_of(operation), " (peer ", aside & 0xFF, more, ')');
}

std::string describe_last_calls(const Team& team, int lanes) {
  using Party = std::pair<std::string, std::vector<int>>;
  std::vector<Party> parties;
  for (int rank = 0; rank < team.size(); ++rank) {
    const std::string calls = describe_rank(team, rank, lanes);
    auto party = std::ranges::find(parties, calls, &Party::first);
    if (party == parties.end()) party = parties.insert(party, {calls, {}});
    party->second.push_back(rank);
  }
  std::string text;
  for (const auto& [calls, ranks] : parties) {
    text += concat(text.empty() ? "" : "; ", format_ranks(ranks), ": ", calls);
  }
  return text;
}

}  // namespace symmem::detail
