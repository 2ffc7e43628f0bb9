#pragma once

#include <cstddef>
#include <cstdint>

#include "operations/all_to_all_v/token_counts.hpp"
#include "operations/experts/post.hpp"
#include "operations/experts/row_jobs.hpp"

// A combine pushes the experts' results to their tokens' ranks, which add them up.
namespace symmem::detail::moe {

/// Adding to this keeps the sign of a zero.
inline constexpr float kNeutral = -0.0F;

/// One block's steps in a combine with a fixed capacity.
template <class M>
struct Combiner : ExpertPost<M> {
  using ExpertPost<M>::ExpertPost;
  using ExpertPost<M>::machine;
  using ExpertPost<M>::work;

  [[nodiscard]] SYMMEM_INLINE bool is_stray(int route) const {
    return work.order == Order::by_expert && route >= work.room;
  }

  [[nodiscard]] SYMMEM_INLINE Part find_result(int job, int choice, bool& is_sound) const {
    const int row = this->row_of(this->slot_of(job));
    const int entry = row * work.top_k.value + choice;
    const int route = work.routes[entry];
    const float weight = work.routed_weights != nullptr ? work.routed_weights[entry] : 1;
    is_sound &= !is_stray(route);
    if (route < 0 || is_stray(route)) return {};
    return {row_in(work.cargo[0], route), 0, weight};
  }

  /// One row for each token that has an expert here, and for every token whether it has.
  SYMMEM_INLINE void send_results(const JobBatch<M>& batch) const {
    const Cargo& cargo = work.cargo[0];
    if (work.order == Order::by_rank) {
      batch.copy(this->slice_of(cargo), [&](const auto& job, auto copy_row) {
        const Slot slot = this->slot_of(job.number);
        if (is_kept(slot) || job.is_empty()) return;
        copy_row(row_in(cargo, this->row_of(slot)), [&](auto write) { write(row_to(slot)); });
      });
    } else {
      batch.template sum<Terms::few>(
          this->slice_of(cargo), [](const auto&) { return kNeutral; },
          [&](const auto& job) {
            return job.is_empty() ? nullptr : row_to(this->slot_of(job.number));
          });
    }
    for_each_from_last(machine, batch.count, [&](int index) {
      const Slot slot = this->slot_of(batch.first + index);
      this->template routing_to<int>(slot.rank, work.routes_at, work.capacity)[slot.token] =
          batch.job(index).is_empty() ? 0 : 1;
    });
  }

  SYMMEM_INLINE void add_results(JobTable& table) const {
    const Cargo& cargo = work.cargo[0];
    const auto look_up = [&](int job, int rank) {
      const Slot slot{rank, this->token_of(job)};
      if (this->template routing_from<int>(rank, work.routes_at, work.capacity)[slot.token] == 0)
        return Part{};
      return Part{is_kept(slot) ? row_in(cargo, this->row_of(slot)) : this->row_from(slot, cargo),
                  0, 1};
    };
    const Jobs jobs(machine, table, this->own_tokens(work.tokens), work.ranks, look_up);
    jobs.run([&](const JobBatch<M>& batch) {
      batch.sum(
          this->slice_of(cargo), [](const auto& job) { return job.is_empty() ? 0 : kNeutral; },
          [&](const auto& job) { return row_at(cargo.output, this->token_of(job.number), cargo); });
    });
  }

 private:
  [[nodiscard]] SYMMEM_INLINE bool is_kept(Slot slot) const {
    return slot.rank == work.rank && work.keeps_own_rows;
  }
  [[nodiscard]] SYMMEM_INLINE std::byte* row_to(Slot slot) const {
    const Cargo& cargo = work.cargo[0];
    return row_at(this->base_of(slot.rank) + cargo.at,
                  this->part_of(slot.rank) * work.capacity + slot.token, cargo);
  }
};

/// By rank, or by expert.
template <class M>
SYMMEM_INLINE bool combine_ranks(const M& machine, const Call& call, const Remote& remote) {
  const Combiner<M> block(machine, call, remote);
  const ExpertWork& work = block.work;
  return machine.template with_shared<JobTable>([&](JobTable& table) {
    bool is_sound = true;
    const int tokens = work.phase == Phase::receive ? 0 : block.own_tokens(work.capacity);
    const Jobs jobs(machine, table, tokens * work.ranks.value, work.top_k,
                    [&](int job, int choice) { return block.find_result(job, choice, is_sound); });
    const auto send = [&] {
      jobs.run([&](const JobBatch<M>& batch) { block.send_results(batch); });
      block.announce(Topic::results, is_sound, [&] {
        int entry = 0;
        while (!block.is_stray(work.routes[entry])) ++entry;
        return CountError{CountError::Kind::bad_position, entry, work.routes[entry], work.room};
      });
    };
    return block.run(Stage::combine_sent, Topic::results, send, [&](const Session<M>&) {
      block.add_results(table);
      return true;
    });
  });
}

struct ReturnTables {
  JobTable jobs;
  /// This rank's rows, in the order `token's rank * E + expert`: how many come earlier.
  std::int64_t before[kMostChunks + 1];
};

/// One block's steps in a packed combine. A position counts through all ranks' rows for its token's
/// rank, and only the experts' ranks know how many they have. So first all tell each other their
/// positions and those numbers, and then each pushes a row for every position that falls to it.
template <class M>
struct PackedCombiner {
  const ExpertPost<M>& post;
  ReturnTables& tables;
  const M& machine = post.machine;
  const ExpertWork& work = post.work;
  const Cargo& cargo = work.cargo[0];

  /// Whether this thread's share of the table is sound.
  [[nodiscard]] SYMMEM_INLINE bool read_table() const {
    for_each_from_last(machine, post.own_tokens(work.tokens), [&](int job) {
      const std::int64_t* first = work.positions + post.token_of(job) * work.top_k.value;
      machine.prefetch(reinterpret_cast<const std::byte*>(first));
    });
    bool is_sound = true;
    scan_into(machine, tables.before, work.experts, [&](int index) -> std::int64_t {
      const int split = split_of(index);
      const bool fits = check_split(split).kind == CountError::Kind::none;
      is_sound &= fits;
      return fits ? work.table[split] : 0;
    });
    return is_sound;
  }

  SYMMEM_INLINE void send_requests(bool is_sound) const {
    const int ranks = work.ranks.value;
    SYMMEM_NO_UNROLL
    for (int index = machine.thread(); index < ranks * ranks; index += machine.threads()) {
      const int home = work.ranks.remainder(index);
      const std::int64_t* first = tables.before + home * work.experts_each.value;
      post.template to<std::int64_t>(work.ranks.divide(index), work.counts_at,
                                     machine.blocks() * ranks)[machine.block() * ranks + home] =
          first[work.experts_each.value] - first[0];
    }
    for_each_from_last(
        machine, post.own_tokens(work.tokens) * work.top_k.value * ranks, [&](int index) {
          const auto [peer, token] = post.slot_of(work.top_k.divide(index));
          const int entry = token * work.top_k.value + work.top_k.remainder(index);
          post.template routing_to<std::int64_t>(peer, work.routes_at, post.most_entries())[entry] =
              work.positions[entry];
        });
    post.announce(Topic::requests, is_sound, [&] {
      int split = 0;
      while (check_split(split).kind == CountError::Kind::none) ++split;
      return check_split(split);
    });
  }

  SYMMEM_INLINE void send_rows() const {
    const auto look_up = [&](int job, int choice) {
      const auto [rank, token] = post.slot_of(job);
      if (rank == work.rank || token >= post.note_from(rank, Topic::requests).tokens) return Part{};
      const int entry = token * work.top_k.value + choice;
      const auto* positions =
          post.template routing_from<std::int64_t>(rank, work.routes_at, post.most_entries());
      return Part{find_row(rank, positions[entry]), entry, 0};
    };
    const int tokens = post.own_tokens(post.most_tokens(Topic::requests));
    const Jobs jobs(machine, tables.jobs, tokens * work.ranks.value, work.top_k, look_up);
    // Every block checks all positions, so that no block of any rank goes on if one is bad.
    const PositionCheck check(machine, work.positions, work.tokens * work.top_k.value,
                              rows_below(work.ranks.value, work.rank));
    jobs.run([&](const JobBatch<M>& batch) {
      batch.copy(post.slice_of(cargo), [&](const auto& job, auto copy_row) {
        // An entry has one expert, so all senders share the rows.
        std::byte* rows = post.base_of(post.slot_of(job.number).rank) + cargo.at;
        job.for_each_part([&](const Part& part) {
          copy_row(part.base, [&](auto write) { write(row_at(rows, part.row, cargo)); });
        });
      });
    });
    post.announce(Topic::results, check.is_sound, [&] { return check.explain(); });
  }

  [[nodiscard]] SYMMEM_INLINE bool add_rows(const Session<M>& session) const {
    const auto look_up = [&](int job, int choice) {
      const int entry = post.token_of(job) * work.top_k.value + choice;
      const std::int64_t position = work.positions[entry];
      const float weight = work.weights[entry];
      if (position < 0) return Part{};
      const std::byte* own = find_row(work.rank, position);
      return Part{own != nullptr ? own : row_at(work.workspace + cargo.at, entry, cargo), 0,
                  weight};
    };
    const Jobs jobs(machine, tables.jobs, post.own_tokens(work.tokens), work.top_k, look_up);
    if (!machine.sync_all(post.hear(session, Topic::results))) return false;
    jobs.run([&](const JobBatch<M>& batch) {
      batch.sum(
          post.slice_of(cargo), [](const auto&) { return 0.0F; },
          [&](const auto& job) { return row_at(cargo.output, post.token_of(job.number), cargo); });
    });
    return true;
  }

 private:
  /// From an index of ReturnTables::before to that of the caller's table.
  [[nodiscard]] SYMMEM_INLINE int split_of(int index) const {
    return work.experts_each.remainder(index) * work.ranks.value + work.experts_each.divide(index);
  }

  [[nodiscard]] SYMMEM_INLINE CountError check_split(int split) const {
    const std::int64_t size = work.table[split];
    const std::int64_t start = work.table[work.experts + split];
    const std::int64_t rows = work.room;
    if (size < 0 || size > rows) return {CountError::Kind::bad_split, split, size, rows};
    if (size == 0 || (start >= 0 && start <= rows - size)) return {};
    return {CountError::Kind::input_overrun, split, start, rows};
  }

  /// What the ranks below `end` have for that rank's tokens.
  [[nodiscard]] SYMMEM_INLINE std::int64_t rows_below(int end, int rank) const {
    const int ranks = work.ranks.value;
    return sum_in_batches(end, [&](int owner) {
      return post.template from<std::int64_t>(
          owner, work.counts_at, machine.blocks() * ranks)[machine.block() * ranks + rank];
    });
  }

  /// The row of this rank's results that has that rank's position, if any.
  [[nodiscard]] SYMMEM_INLINE const std::byte* find_row(int rank, std::int64_t position) const {
    int low = rank * work.experts_each.value;
    int high = low + work.experts_each.value;
    const std::int64_t skipped = rows_below(work.rank, rank);
    if (position < skipped || position - skipped >= tables.before[high] - tables.before[low]) {
      return nullptr;
    }
    const std::int64_t wanted = position - skipped + tables.before[low];
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      (tables.before[middle] <= wanted ? low : high) = middle;
    }
    const std::int64_t row = work.table[work.experts + split_of(low)] + wanted - tables.before[low];
    return cargo.input + row * cargo.row_bytes;
  }
};

template <class M>
SYMMEM_INLINE bool combine_packed(const M& machine, const Call& call, const Remote& remote) {
  const ExpertPost<M> post(machine, call, remote);
  return machine.template with_shared<ReturnTables>([&](ReturnTables& tables) {
    const PackedCombiner<M> block{post, tables};
    const bool is_sound = block.read_table();
    const auto send = [&] { block.send_requests(is_sound); };
    return post.run(Stage::combine_sent, Topic::requests, send, [&](const Session<M>& session) {
      block.send_rows();
      return block.add_rows(session);
    });
  });
}

}  // namespace symmem::detail::moe
