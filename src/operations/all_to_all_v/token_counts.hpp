#pragma once

#include <cstdint>

#include "operations/all_to_all_v/tables.hpp"
#include "protocol/collective.hpp"

namespace symmem::detail {

/// Whether a combine's positions suit the rows that come back. All of a block's threads make it.
struct PositionCheck {
  template <class M>
  SYMMEM_INLINE PositionCheck(const M& machine, const std::int64_t* given, std::int64_t entries,
                              std::int64_t returned)
      : positions(given), rows(returned) {
    std::int64_t own = 0;
    for (std::int64_t entry = machine.thread(); entry < entries; entry += machine.threads()) {
      is_sound &= !is_stray(entry);
      own += positions[entry] != -1 ? 1 : 0;
    }
    machine.scan(own, used);
    is_sound &= used == rows;
  }

  /// If some thread's `is_sound` is false.
  [[nodiscard]] SYMMEM_INLINE CountError explain() const {
    if (used != rows) return {CountError::Kind::wrong_total, 0, rows, used};
    std::int64_t entry = 0;
    while (!is_stray(entry)) ++entry;
    return {CountError::Kind::bad_position, entry, positions[entry], rows};
  }

  [[nodiscard]] SYMMEM_INLINE bool is_stray(std::int64_t entry) const {
    return positions[entry] < -1 || positions[entry] >= rows;
  }

  const std::int64_t* positions;
  std::int64_t rows;
  std::int64_t used = 0;
  /// Of this thread's share.
  bool is_sound = true;
};

/// The most runs of entries that are counted at the same time.
inline constexpr int kMostTokenRuns = 256;

/// One block's stable counting sort: fills `counts` by expert, and each entry's position. Each of a
/// few threads counts a run of entries, into a row of the staging area.
template <class M>
SYMMEM_INLINE void count_tokens(const M& machine, const Call& call, std::int64_t* counts,
                                SplitTables& tables) {
  const Tokens& tokens = call.as<Tokens>();
  const int experts = tokens.splits.chunks * call.world_size;
  const int most_runs = machine.threads() < kMostTokenRuns ? machine.threads() : kMostTokenRuns;
  constexpr std::int64_t kShortestRun = 16;
  const std::int64_t spread = (tokens.entries + most_runs - 1) / most_runs;
  const std::int64_t run_length = spread < kShortestRun ? kShortestRun : spread;
  const auto runs = static_cast<int>((tokens.entries + run_length - 1) / run_length);
  auto* tally = reinterpret_cast<std::int32_t*>(call.lane + call.layout.staging);
  const auto expert_of = [&](std::int64_t entry) {
    const std::int64_t id = tokens.has_wide_ids
                                ? reinterpret_cast<const std::int64_t*>(tokens.per_entry)[entry]
                                : reinterpret_cast<const std::int32_t*>(tokens.per_entry)[entry];
    if (id >= -1 && id < experts) return static_cast<int>(id);
    note_error(machine, tables, {CountError::Kind::bad_expert, entry, id, experts});
    return -1;
  };

  for (int i = machine.thread(); i < runs * experts; i += machine.threads()) tally[i] = 0;
  machine.sync();
  if (machine.thread() < runs) {
    const Piece run(machine.thread() * run_length, run_length, tokens.entries);
    for (std::size_t entry = run.begin; entry < run.begin + run.bytes; ++entry) {
      const int expert = expert_of(static_cast<std::int64_t>(entry));
      tokens.positions[entry] = expert < 0 ? -1 : tally[machine.thread() * experts + expert]++;
    }
  }
  machine.sync();
  for (int expert = machine.thread(); expert < experts; expert += machine.threads()) {
    std::int32_t earlier = 0;
    for (int run = 0; run < runs; ++run) {
      const std::int32_t count = tally[run * experts + expert];
      tally[run * experts + expert] = earlier;
      earlier += count;
    }
    counts[expert] = earlier;
  }
  // The scan gives each thread its own counts, and its sync covers them and the tally.
  std::int64_t* before = tables.scratch[1];
  scan_into(machine, before, experts, [&](int expert) { return counts[expert]; });
  for (std::int64_t entry = machine.thread(); entry < tokens.entries; entry += machine.threads()) {
    const int expert = expert_of(entry);
    if (expert < 0) continue;
    tokens.positions[entry] += before[expert] + tally[entry / run_length * experts + expert];
  }
}

}  // namespace symmem::detail
