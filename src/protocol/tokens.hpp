#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/collective.hpp"
#include "protocol/octet.hpp"
#include "protocol/split_tables.hpp"

// The local steps around an exchange between experts.
namespace symmem::detail {

/// The most runs of entries that are counted at the same time.
inline constexpr int kMostTokenRuns = 256;

/// One block's stable counting sort: fills `counts` by expert, and each entry's position. Each of a
/// few threads counts a run of entries, into a row of the staging area.
template <class M>
SYMMEM_INLINE void count_tokens(const M& machine, const Call& call, std::int64_t* counts,
                                SplitTables& tables) {
  const Tokens& tokens = call.tokens;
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
    if (id >= 0 && id < experts) return static_cast<int>(id);
    complain(machine, tables, {Complaint::Kind::bad_expert, entry, id, experts});
    return 0;
  };

  for (int i = machine.thread(); i < runs * experts; i += machine.threads()) tally[i] = 0;
  machine.sync();
  if (machine.thread() < runs) {
    const Piece run(machine.thread() * run_length, run_length, tokens.entries);
    for (std::size_t entry = run.begin; entry < run.begin + run.bytes; ++entry) {
      tokens.positions[entry] =
          tally[machine.thread() * experts + expert_of(static_cast<std::int64_t>(entry))]++;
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
    tokens.positions[entry] += before[expert] + tally[entry / run_length * experts + expert];
  }
}

/// Copies each entry's token from the input to its position in the output.
template <class M>
SYMMEM_INLINE bool sort_tokens(const M& machine, const Call& call, const Remote&) {
  if (device::has_failed(machine, call.watch)) return false;
  const Tokens& tokens = call.tokens;
  const std::size_t row_bytes = tokens.splits.row_bytes;
  const std::size_t each = (tokens.entries + machine.blocks() - 1) / machine.blocks();
  const Piece own(machine.block() * each, each, tokens.entries);
  machine.share_out(own.bytes, row_bytes, [&](const auto& crew, std::size_t item) {
    const std::size_t entry = own.begin + item;
    crew.copy(call.input + entry / tokens.top_k * row_bytes,
              call.output + tokens.positions[entry] * row_bytes, row_bytes, Reuse::soon);
  });
  return true;
}

/// Each token's row of the output is the weighted sum of its entries' rows of the input.
template <class M>
SYMMEM_INLINE bool weigh_tokens(const M& machine, const Call& call, const Remote&) {
  if (device::has_failed(machine, call.watch)) return false;
  const Tokens& tokens = call.tokens;
  const auto* weights = reinterpret_cast<const float*>(tokens.per_entry);
  const std::size_t row_bytes = tokens.splits.row_bytes;
  Complaint stray{};
  machine.with_float([&]<class T>(T) {
    const auto columns = static_cast<std::uint32_t>(row_bytes / sizeof(T));
    const std::int64_t rows = tokens.entries / tokens.top_k;
    for (std::int64_t row = machine.block(); row < rows; row += machine.blocks()) {
      for (std::uint32_t column = machine.thread() * Octet::kSize; column < columns;
           column += machine.threads() * Octet::kSize) {
        Octet total{};
        for (std::int64_t entry = row * tokens.top_k; entry < (row + 1) * tokens.top_k; ++entry) {
          const std::int64_t position = tokens.positions[entry];
          if (position < 0 || position >= tokens.entries) {
            stray = {Complaint::Kind::bad_position, entry, position, tokens.entries};
            continue;
          }
          const std::byte* from = call.input + position * row_bytes;
          total = total + load_octet<T>(machine, from, column, columns) * weights[entry];
        }
        store_octet<T>(machine, call.output + row * row_bytes, column, columns, total);
      }
    }
  });
  if (stray.kind == Complaint::Kind::none) return true;
  report_complaint(machine, call, call.rank, stray);
  return false;
}

}  // namespace symmem::detail
