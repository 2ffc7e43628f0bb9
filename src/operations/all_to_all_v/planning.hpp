#pragma once

#include <cstddef>
#include <cstdint>

#include "operations/all_to_all_v/tables.hpp"
#include "operations/all_to_all_v/token_counts.hpp"
#include "protocol/collective.hpp"

namespace symmem::detail {

/// One block's steps in turning every rank's splits into this rank's SplitTables.
template <class M>
struct SplitPlanner {
  const M& machine;
  const Call& call;
  const Remote& remote;
  const Splits& splits = call.as<Tokens>().splits;
  SplitTables& tables = tables_in(call, call.lane);
  int count = splits.chunks * call.world_size;

  /// Checks what this rank sends, and writes it where the peers can read it.
  SYMMEM_INLINE void publish() const {
    if (machine.thread() == 0) {
      tables.errors = 0;
      tables.error.kind = CountError::Kind::none;
    }
    machine.sync();
    if (splits.source == Splits::Source::expert_ids) {
      count_tokens(machine, call, tables.scratch[0], tables);
    }
    const bool has_starts = splits.source == Splits::Source::table;
    scan_into(machine, tables.send_before, count, [&](int index) -> std::int64_t {
      const int given = has_starts ? by_expert(index) : index;
      const std::int64_t size = size_given(given);
      if (size >= 0 && size <= splits.input_rows) return size;
      note_error(machine, tables, {CountError::Kind::bad_split, given, size, splits.input_rows});
      return 0;
    });
    for_each_chunk([&](int index) {
      const int given = has_starts ? by_expert(index) : index;
      const std::int64_t size = tables.send_before[index + 1] - tables.send_before[index];
      const std::int64_t packed = splits.repeats_input ? 0 : tables.send_before[index];
      const std::int64_t start = has_starts ? splits.sizes[count + given] : packed;
      tables.send_start[index] = start;
      if (size > 0 && (start < 0 || start > splits.input_rows - size)) {
        note_error(machine, tables,
                   {CountError::Kind::input_overrun, given, start, splits.input_rows});
      }
    });
  }

  /// Reads what the peers send here, and lays it out in the output.
  SYMMEM_INLINE void collect() const {
    lay_out([&](int index) {
      const SplitTables& theirs = tables_in(call, remote.lanes[index / splits.chunks]);
      const int ours = call.rank * splits.chunks + index % splits.chunks;
      tables.source_start[index] = theirs.send_start[ours];
      return theirs.send_before[ours + 1] - theirs.send_before[ours];
    });
  }

  /// `rows_sent(index)` is the size of a chunk that comes here.
  template <class RowsSent>
  SYMMEM_INLINE void lay_out(RowsSent rows_sent) const {
    scan_into(machine, tables.receive_before, count, [&](int index) {
      const std::int64_t size = rows_sent(index);
      if (splits.source == Splits::Source::bounds) {
        const std::int64_t expected = bounded_rows(remote.outputs, call.output, index);
        if (size != expected) {
          note_error(machine, tables, {CountError::Kind::unexpected, index, size, expected});
        }
      }
      return size;
    });
    const std::int64_t needed = splits.major_align == 0 ? lay_out_by_sender() : lay_out_by_expert();
    if (splits.is_combine) {
      const Tokens& tokens = call.as<Tokens>();
      const PositionCheck check(machine, tokens.positions, tokens.entries, needed);
      if (!check.is_sound) note_error(machine, tables, check.explain());
    }
    if (machine.thread() != 0) return;
    if (needed > splits.output_rows && !splits.is_combine) {
      note_error(machine, tables,
                 {CountError::Kind::output_overrun, 0, needed, splits.output_rows});
    }
    std::int64_t longest = 0;
    for (int first = 0; first < count; first += splits.chunks) {
      const std::int64_t rows =
          tables.receive_before[first + splits.chunks] - tables.receive_before[first];
      if (rows > longest) longest = rows;
    }
    tables.longest_own = longest;
  }

  /// Whether no rank has a error. All report the lowest rank's.
  [[nodiscard]] SYMMEM_INLINE bool conclude() const {
    bool ok = true;
    if (machine.thread() == 0) {
      std::int64_t longest = 0;
      int failed_rank = -1;
      for (int rank = call.world_size - 1; rank >= 0; --rank) {
        const SplitTables& theirs = tables_in(call, remote.lanes[rank]);
        if (theirs.error.kind != CountError::Kind::none) failed_rank = rank;
        if (theirs.longest_own > longest) longest = theirs.longest_own;
      }
      tables.longest = longest;
      ok = failed_rank < 0;
      if (!ok) {
        report_count_error(machine, call, failed_rank,
                           tables_in(call, remote.lanes[failed_rank]).error);
      }
    }
    if (!machine.sync_all(ok)) return false;
    write_result();
    return true;
  }

  SYMMEM_INLINE void write_result() const {
    if (splits.result == nullptr) return;
    for_each_chunk([&](int index) {
      const int at = splits.major_align == 0 ? index : by_expert(index);
      splits.result[at] = received(index);
      splits.result[count + at] = tables.receive_start[index];
    });
  }

  template <class Visit>
  SYMMEM_INLINE void for_each_chunk(Visit visit) const {
    for (int index = machine.thread(); index < count; index += machine.threads()) visit(index);
  }

  /// From `peer * chunks + expert` to `expert * W + peer`.
  [[nodiscard]] SYMMEM_INLINE int by_expert(int index) const {
    return index % splits.chunks * call.world_size + index / splits.chunks;
  }

  [[nodiscard]] SYMMEM_INLINE std::int64_t received(int index) const {
    return tables.receive_before[index + 1] - tables.receive_before[index];
  }

  [[nodiscard]] SYMMEM_INLINE std::int64_t bounded_rows(const Peers& ends, const std::byte* start,
                                                        int rank) const {
    return (ends[rank] - (rank == 0 ? start : ends[rank - 1])) /
           static_cast<std::int64_t>(splits.row_bytes);
  }

  [[nodiscard]] SYMMEM_INLINE std::int64_t size_given(int index) const {
    if (splits.repeats_input) return splits.input_rows;
    if (splits.source == Splits::Source::bounds) {
      return bounded_rows(remote.inputs, call.input, index);
    }
    return (splits.source == Splits::Source::expert_ids ? tables.scratch[0] : splits.sizes)[index];
  }

  /// Both return the rows that the output needs.
  SYMMEM_INLINE std::int64_t lay_out_by_sender() const {
    for_each_chunk([&](int index) { tables.receive_start[index] = tables.receive_before[index]; });
    return tables.receive_before[count];
  }

  SYMMEM_INLINE std::int64_t lay_out_by_expert() const {
    const int ranks = call.world_size;
    std::int64_t* packed = tables.scratch[0];
    std::int64_t* regions = tables.scratch[1];
    scan_into(machine, packed, count,
              [&](int at) { return received(at % ranks * splits.chunks + at / ranks); });
    const auto rows_of = [&](int expert) {
      return packed[(expert + 1) * ranks] - packed[expert * ranks];
    };
    scan_into(machine, regions, splits.chunks, [&](int expert) {
      const std::int64_t rows = rows_of(expert) == 0 ? 1 : rows_of(expert);
      return (rows + splits.major_align - 1) / splits.major_align * splits.major_align;
    });
    for_each_chunk([&](int index) {
      const int expert = index % splits.chunks;
      tables.receive_start[index] =
          regions[expert] + packed[by_expert(index)] - packed[expert * ranks];
    });
    // Padding after the last row that is written need not exist.
    int last = splits.chunks - 1;
    while (last >= 0 && rows_of(last) == 0) --last;
    return last < 0 ? 0 : regions[last] + rows_of(last);
  }
};

/// The first half of an exchange of Splits, on one block. It ends with every rank's verdict, so
/// that the second half moves rows on all ranks or on none. With Splits::Source::bounds,
/// Remote::inputs and Remote::outputs are where each rank's chunk ends in this rank's input and
/// output.
template <class M>
SYMMEM_INLINE bool plan_splits(const M& machine, const Call& call, const Remote& remote) {
  return run_collective(machine, call, remote, [&](Session<M>& session) {
    const SplitPlanner<M> planner{machine, call, remote};
    planner.publish();
    if (!session.barrier()) return false;
    planner.collect();
    return session.barrier() && planner.conclude();
  });
}

}  // namespace symmem::detail
