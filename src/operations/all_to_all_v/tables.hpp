#pragma once

#include <cstddef>
#include <cstdint>

#include <symmem/device/wait.hpp>

#include "protocol/call.hpp"
#include "protocol/count_error.hpp"

namespace symmem::detail {

/// The most chunks that a rank sends, or receives, in one call.
inline constexpr int kMostChunks = 4096;

/// Chunks of whole rows, whose sizes only the device knows: `chunks` to and from each rank.
struct Splits {
  enum class Source : std::uint8_t {
    packed,      ///< `sizes`, by peer.
    table,       ///< `sizes` then first rows, by expert.
    bounds,      ///< Remote holds where each chunk ends, in the input and in the output.
    expert_ids,  ///< `sizes` is counted from Tokens.
  };

  const std::int64_t* sizes;
  /// Gets the output's sizes and first rows; may be null.
  std::int64_t* result;
  std::size_t row_bytes;
  std::int64_t input_rows;
  std::int64_t output_rows;
  /// If not 0 the output is laid out by expert, each aligned to this.
  std::int64_t major_align;
  int chunks;
  Source source;
  /// Whether the rows come back to Tokens::positions, which must name as many.
  bool is_combine;
  /// Every rank gets the whole input, as in an all-gather.
  bool repeats_input = false;
};

/// A routing of tokens, each with `top_k` entries. An entry's position is its row among all, sorted
/// by expert, or -1 if it has no expert.
struct Tokens {
  Splits splits;
  /// Expert indices, or weights.
  const std::byte* per_entry;
  std::int64_t* positions;
  std::int64_t entries;
  int top_k;
  bool has_wide_ids;
};

/// A lane's plan for the exchange that follows. It counts rows, and is indexed `peer * chunks +
/// chunk`. A `*_before` has the rows of all earlier chunks, and one more entry for the total.
struct SplitTables {
  // What the peers read.
  CountError error;
  /// The most rows that this rank receives from one sender.
  std::int64_t longest_own;
  std::int64_t send_before[kMostChunks + 1];
  std::int64_t send_start[kMostChunks];

  std::uint64_t errors;
  /// The same as longest_own, over all ranks.
  std::int64_t longest;
  std::int64_t receive_before[kMostChunks + 1];
  std::int64_t receive_start[kMostChunks];
  /// Where the chunk lies in its sender's input.
  std::int64_t source_start[kMostChunks];
  std::int64_t scratch[2][kMostChunks + 1];
};

static_assert(sizeof(SplitTables) <= kTableBytes);

SYMMEM_INLINE SplitTables& tables_in(const Call& call, std::byte* lane) {
  return *reinterpret_cast<SplitTables*>(lane + call.layout.tables);
}

/// The first of a block's threads to note an error wins. Relaxed: a barrier precedes the reading.
template <class M>
SYMMEM_INLINE void note_error(const M& machine, SplitTables& tables, const CountError& error) {
  if (machine.add_relaxed(&tables.errors, 1) == 0) tables.error = error;
}

/// Calls `keep(i, the sum of all earlier value(i))`, and gives the total. All of the block's
/// threads call it.
template <class M, class Value, class Keep>
SYMMEM_INLINE std::int64_t scan_each(const M& machine, int count, Value value, Keep keep) {
  std::int64_t carried = 0;
  for (int first = 0; first < count; first += machine.threads()) {
    const int index = first + machine.thread();
    std::int64_t total = 0;
    const std::int64_t earlier = machine.scan(index < count ? value(index) : 0, total);
    if (index < count) keep(index, carried + earlier);
    carried += total;
  }
  return carried;
}

/// Writes the sum of all earlier `value(i)` to `before[i]`, and the total after the last. All of
/// the block's threads call it, and may read `before` afterwards.
template <class M, class Value>
SYMMEM_INLINE void scan_into(const M& machine, std::int64_t* before, int count, Value value) {
  const std::int64_t total =
      scan_each(machine, count, value, [&](int index, std::int64_t sum) { before[index] = sum; });
  if (machine.thread() == 0) before[count] = total;
  machine.sync();
}

}  // namespace symmem::detail
