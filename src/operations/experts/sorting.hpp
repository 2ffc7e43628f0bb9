#pragma once

#include <cstddef>
#include <cstdint>

#include "operations/experts/dispatch.hpp"

// A dispatch whose rows come out by expert, with a fixed capacity or packed. With the rows, each
// block tells every rank the counts of all experts. So each can tell whether all have room, and
// where its own rows go, without a second round.
namespace symmem::detail::moe {

struct SortTables {
  JobTable jobs;
  /// By expert: this rank's entries so far, and in the end those for all earlier experts.
  std::uint32_t tally[kMostChunks];
  /// By expert: the packed rows of all earlier ones, in units of major_align.
  std::uint32_t before[kMostChunks];
};

template <class M>
struct Sorter {
  const Dispatcher<M>& block;
  SortTables& tables;
  const M& machine = block.machine;
  const ExpertWork& work = block.work;

  /// Also tells each entry's owner its place among this rank's entries for that expert.
  SYMMEM_INLINE void send_counts() const {
    const int top_k = work.top_k.value;
    for_each(work.experts, [&](int expert) { tables.tally[expert] = 0; });
    int counted = 0;
    SYMMEM_NO_UNROLL
    for (int token = block.team();; token += work.teams.value) {
      const int first = (token < work.tokens ? token : work.tokens) * top_k;
      machine.sync();
      for_each(first - counted, [&](int entry) {
        const int expert = block.expert_of(counted + entry);
        if (expert >= 0) machine.count_shared(tables.tally + expert);
      });
      counted = first;
      machine.sync();
      if (token >= work.tokens) break;
      for_each(top_k, [&](int choice) {
        const int entry = first + choice;
        const int expert = block.expert_of(entry);
        if (expert < 0) return;
        const int place =
            tables.tally[expert] + block.count_earlier(entry, choice, expert, expert + 1);
        block.template entries_to<int>(block.owner_of(expert), work.places_at)[entry] = place;
        if (is_packed()) block.template entries_to<int>(work.rank, work.places_at)[entry] = place;
      });
    }
    for_each(work.experts, [&](int expert) {
      const int at = machine.block() * work.experts + expert;
      SYMMEM_NO_UNROLL
      for (int peer = 0; peer < work.ranks.value; ++peer) {
        block.template to<int>(peer, work.counts_at, counts_each())[at] = tables.tally[expert];
      }
    });
  }

  [[nodiscard]] SYMMEM_INLINE bool receive() const {
    if (is_packed()) scan_counts();
    const auto row_of = [&](Slot slot, int entry, int expert) {
      return expert < 0 ? -1 : start_of(expert, slot.rank) + place_of(slot.rank, entry);
    };
    const auto have_all_room = [&] {
      bool fits = true;
      for_each(work.experts, [&](int expert) { fits &= has_room(expert); });
      return machine.sync_all(fits);
    };
    if (!block.deliver(tables.jobs, row_of, have_all_room)) return false;
    if (is_packed() && block.member() == 0) write_positions();
    if (machine.block() == machine.blocks() - 1) write_summary();
    return true;
  }

 private:
  template <class Visit>
  SYMMEM_INLINE void for_each(int count, Visit visit) const {
    SYMMEM_NO_UNROLL
    for (int index = machine.thread(); index < count; index += machine.threads()) visit(index);
  }

  [[nodiscard]] SYMMEM_INLINE bool is_packed() const { return work.order == Order::packed; }
  [[nodiscard]] SYMMEM_INLINE int counts_each() const { return machine.blocks() * work.experts; }

  [[nodiscard]] SYMMEM_INLINE int place_of(int sender, int entry) const {
    return block.template entries_from<int>(sender, work.places_at)[entry];
  }
  [[nodiscard]] SYMMEM_INLINE int count_of(int sender, int expert) const {
    return block.template from<int>(sender, work.counts_at,
                                    counts_each())[machine.block() * work.experts + expert];
  }
  /// From the senders below `end`.
  [[nodiscard]] SYMMEM_INLINE int rows_of(int expert, int end) const {
    return sum_in_batches(end, [&](int sender) { return count_of(sender, expert); });
  }
  [[nodiscard]] SYMMEM_INLINE int rows_of(int expert) const {
    return rows_of(expert, work.ranks.value);
  }

  /// One scan serves both tables, in the two halves of a word. An empty expert takes one unit.
  SYMMEM_INLINE void scan_counts() const {
    const auto both = [&](int expert) {
      const int rows = rows_of(expert);
      const std::int64_t units = rows == 0 ? 1 : work.major_align.divide(rows - 1) + 1;
      return units << 32 | count_of(work.rank, expert);
    };
    scan_each(machine, work.experts, both, [&](int expert, std::int64_t earlier) {
      tables.before[expert] = static_cast<std::uint32_t>(earlier >> 32);
      tables.tally[expert] = static_cast<std::uint32_t>(earlier);
    });
    machine.sync();
  }

  [[nodiscard]] SYMMEM_INLINE std::int64_t packed_start(int expert, int owner) const {
    const std::int64_t units = tables.before[expert] - tables.before[block.first_of(owner)];
    return units * work.major_align.value;
  }

  /// The row of the output at which a sender's rows for one of this rank's experts start.
  [[nodiscard]] SYMMEM_INLINE std::int64_t start_of(int expert, int sender) const {
    return rows_of(expert, sender) + (is_packed()
                                          ? packed_start(expert, work.rank)
                                          : (expert - block.first_of(work.rank)) * work.room);
  }

  /// Reports it if not.
  [[nodiscard]] SYMMEM_INLINE bool has_room(int expert) const {
    const int owner = block.owner_of(expert);
    const std::int64_t room = block.note_from(owner, Topic::tokens).room;
    const int rows = rows_of(expert);
    // Padding after the last row that is written need not exist.
    if (rows == 0 || (is_packed() ? packed_start(expert, owner) : 0) + rows <= room) [[likely]] {
      return true;
    }
    CountError error{CountError::Kind::full_expert, expert, rows, room};
    if (is_packed()) {
      int last = block.first_of(owner + 1) - 1;
      while (rows_of(last) == 0) --last;
      error = {CountError::Kind::output_overrun, 0, packed_start(last, owner) + rows_of(last),
               room};
    }
    report_count_error(machine, block.call, owner, error);
    return false;
  }

  SYMMEM_INLINE void write_positions() const {
    for_each_from_last(machine, block.own_tokens(work.tokens) * work.top_k.value, [&](int own) {
      const int entry = block.entry_of(own);
      const int expert = block.expert_of(entry);
      work.positions[entry] =
          expert < 0 ? -1 : std::int64_t{tables.tally[expert]} + place_of(work.rank, entry);
    });
  }

  /// The table, or the counts.
  SYMMEM_INLINE void write_summary() const {
    const int first = block.first_of(work.rank);
    if (!is_packed()) {
      for_each_from_last(machine, block.first_of(work.rank + 1) - first,
                         [&](int own) { work.counts[own] = rows_of(first + own); });
      return;
    }
    for_each_from_last(machine, work.experts, [&](int index) {
      const int expert = first + work.ranks.divide(index);
      work.table[index] = count_of(work.ranks.remainder(index), expert);
      work.table[work.experts + index] = start_of(expert, work.ranks.remainder(index));
    });
  }
};

template <class M>
SYMMEM_INLINE bool dispatch_sorted(const M& machine, const Call& call, const Remote& remote) {
  const Dispatcher<M> block(machine, call, remote);
  return machine.template with_shared<SortTables>([&](SortTables& tables) {
    const Sorter<M> sorter{block, tables};
    return block.run(Stage::dispatch_sent, Topic::tokens,
                     block.prepare(tables.jobs, [&] { sorter.send_counts(); }),
                     [&](const Session<M>&) { return sorter.receive(); });
  });
}

}  // namespace symmem::detail::moe
