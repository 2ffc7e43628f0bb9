#pragma once

#include <cstddef>
#include <cstdint>

#include <symmem/device/wait.hpp>

#include "protocol/call.hpp"

namespace symmem::detail {

/// The most chunks that a rank sends, or receives, in one call.
inline constexpr int kMostChunks = 4096;

/// What a rank found wrong with counts in device memory.
struct Complaint {
  enum class Kind : std::uint64_t {
    none,
    bad_split,       ///< Split `index` is `value`; the input has `limit` rows.
    input_overrun,   ///< Split `index` starts at `value`, and passes the input's `limit` rows.
    output_overrun,  ///< The output needs `value` rows, and has `limit`.
    unexpected,      ///< Rank `index` sends `value`, where `limit` are expected.
    wrong_total,     ///< `value` rows come back, where `limit` are expected.
    bad_expert,      ///< Entry `index` names expert `value`, of `limit`.
    bad_position,    ///< Entry `index` lies at row `value`, of `limit`.
  };

  Kind kind;
  std::int64_t index;
  std::int64_t value;
  std::int64_t limit;
};

/// A lane's plan for the exchange that follows. It counts rows, and is indexed `peer * chunks +
/// chunk`. A `*_before` has the rows of all earlier chunks, and one more entry for the total.
struct SplitTables {
  // What the peers read.
  Complaint complaint;
  /// The most rows that this rank receives from one sender.
  std::int64_t longest_own;
  std::int64_t send_before[kMostChunks + 1];
  std::int64_t send_start[kMostChunks];

  std::uint64_t complaints;
  /// The same as longest_own, over all ranks.
  std::int64_t longest;
  std::int64_t receive_before[kMostChunks + 1];
  std::int64_t receive_start[kMostChunks];
  /// Where the chunk lies in its sender's input.
  std::int64_t source_start[kMostChunks];
  std::int64_t scratch[2][kMostChunks + 1];
};

SYMMEM_INLINE SplitTables& tables_in(const Call& call, std::byte* lane) {
  return *reinterpret_cast<SplitTables*>(lane + call.layout.tables);
}

/// The first of a block's threads to complain is heard. Relaxed: a barrier precedes the reading.
template <class M>
SYMMEM_INLINE void complain(const M& machine, SplitTables& tables, const Complaint& complaint) {
  if (machine.add_relaxed(&tables.complaints, 1) == 0) tables.complaint = complaint;
}

/// As a Fault holds it.
SYMMEM_INLINE Signature quote(const Complaint& complaint) {
  const auto word = [](auto value) { return static_cast<std::uint64_t>(value); };
  return {{word(complaint.kind), word(complaint.index), word(complaint.value),
           word(complaint.limit), 0}};
}

/// Fails the group with that rank's complaint.
template <class M>
SYMMEM_INLINE void report_complaint(const M& machine, const Call& call, int rank,
                                    const Complaint& complaint) {
  device::detail::report(machine, call.watch,
                         {Status::bad_counts, call.operation, rank, 0, 0, quote(complaint), {}});
}

/// Writes the sum of all earlier `value(i)` to `before[i]`, and the total after the last. All of
/// the block's threads call it, and may read `before` afterwards.
template <class M, class Value>
SYMMEM_INLINE void scan_into(const M& machine, std::int64_t* before, int count, Value value) {
  std::int64_t carried = 0;
  for (int first = 0; first < count; first += machine.threads()) {
    const int index = first + machine.thread();
    std::int64_t total = 0;
    const std::int64_t earlier = machine.scan(index < count ? value(index) : 0, total);
    if (index < count) before[index] = carried + earlier;
    carried += total;
  }
  if (machine.thread() == 0) before[count] = carried;
  machine.sync();
}

}  // namespace symmem::detail
