#pragma once

#include <cstddef>
#include <cstdint>

#include "operations/experts/post.hpp"
#include "operations/experts/row_jobs.hpp"

// A dispatch pushes each token once to every rank that has any of its experts, into a row of its
// own there. Any other order is the receiver's local work: see sorting.hpp.
namespace symmem::detail::moe {

/// One block's steps in a dispatch.
template <class M>
struct Dispatcher : ExpertPost<M> {
  using ExpertPost<M>::ExpertPost;
  using ExpertPost<M>::call;
  using ExpertPost<M>::machine;
  using ExpertPost<M>::work;

  /// What comes before the first store to a peer, and so overlaps with the load of the epoch. It
  /// gives the function that sends, which calls `also()` before it announces the rows.
  template <class Also>
  [[nodiscard]] SYMMEM_INLINE auto prepare(JobTable& table, Also also) const {
    const int tokens = work.phase == Phase::receive ? 0 : work.tokens;
    const Slice slice = this->slice_of(work.cargo[0]);
    const std::uint32_t at = slice.begin + machine.thread() * kLinePair;
    if (this->team() < tokens && at < slice.end) {
      machine.prefetch(row_in(work.cargo[0], this->team()) + at);
    }
    const Jobs jobs(machine, table, this->own_tokens(tokens), work.top_k,
                    [this](int job, int choice) { return find_target(job, choice); });
    // Every block checks all ids, so that no block of any rank goes on if one is bad.
    bool is_sound = true;
    for (int entry = machine.thread(); entry < tokens * work.top_k.value;
         entry += machine.threads()) {
      is_sound &= !is_bad(entry);
    }
    return [this, jobs, is_sound, also] {
      jobs.run([&](const JobBatch<M>& batch) { send_rows(batch); });
      send_routes();
      also();
      this->announce(Topic::tokens, is_sound, [&] {
        int entry = 0;
        while (!is_bad(entry)) ++entry;
        return CountError{CountError::Kind::bad_expert, entry, id_of(entry), work.experts};
      });
    };
  }

  /// Copies what has come to the caller's outputs. `row_of(slot, entry, expert)` is the row that an
  /// entry names. It stops before any write unless `may_write()`, which all threads call.
  template <class RowOf, class MayWrite>
  SYMMEM_INLINE bool deliver(JobTable& table, RowOf row_of, MayWrite may_write) const {
    const bool is_packed = work.order == Order::packed;
    const auto look_up = [&](int job, int choice) {
      const Slot slot = this->slot_of(job);
      if (is_packed && slot.token >= this->note_from(slot.rank, Topic::tokens).tokens)
        return Part{};
      const int entry = slot.token * work.top_k.value + choice;
      const std::int64_t row =
          row_of(slot, entry, entries_from<int>(slot.rank, work.routes_at)[entry]);
      if (row < 0) return Part{};
      // Only packed rows, which are one cargo, can be too many for an int.
      const Cargo& only = work.cargo[0];
      return is_packed ? Part{only.output + row * only.row_bytes, 0, 0}
                       : Part{work.workspace, static_cast<int>(row), 0};
    };
    const int tokens = is_packed ? this->most_tokens(Topic::tokens) : work.capacity;
    const Jobs jobs(machine, table, this->own_tokens(tokens) * work.ranks.value, work.top_k,
                    look_up);
    if (!may_write()) return false;
    jobs.run([&](const JobBatch<M>& batch) {
      deliver_rows(batch);
      if (!is_packed && this->member() == 0) deliver_routes(batch);
    });
    return true;
  }

  [[nodiscard]] SYMMEM_INLINE bool has_outputs() const {
    bool has_any = work.routes != nullptr || work.routed_weights != nullptr;
    for (const Cargo& cargo : work.cargo) has_any |= cargo.output != nullptr;
    return has_any;
  }

  template <class T>
  [[nodiscard]] SYMMEM_INLINE T* entries_to(int receiver, std::size_t at) const {
    return this->template routing_to<T>(receiver, at, this->most_entries());
  }
  template <class T>
  [[nodiscard]] SYMMEM_INLINE const T* entries_from(int sender, std::size_t at) const {
    return this->template routing_from<T>(sender, at, this->most_entries());
  }

  /// A bad id counts as none, until the call fails.
  [[nodiscard]] SYMMEM_INLINE int expert_of(int entry) const {
    const std::int64_t id = id_of(entry);
    return id >= 0 && id < work.experts ? static_cast<int>(id) : -1;
  }

  [[nodiscard]] SYMMEM_INLINE int first_of(int rank) const {
    return work.first_experts != nullptr ? work.first_experts[rank]
                                         : rank * work.experts_each.value;
  }

  [[nodiscard]] SYMMEM_INLINE int owner_of(int expert) const {
    if (work.first_experts == nullptr) [[likely]] {
      return work.experts_each.divide(expert);
    }
    int low = 0;
    for (int high = work.ranks.value; high - low > 1;) {
      const int middle = (low + high) / 2;
      (work.first_experts[middle] <= expert ? low : high) = middle;
    }
    return low;
  }

  /// How many of the token's choices before that entry lie from `lowest` to before `end`.
  [[nodiscard]] SYMMEM_INLINE int count_earlier(int entry, int choice, int lowest, int end) const {
    return sum_in_batches(choice, [&](int earlier) {
      const std::int64_t id = id_of(entry - choice + earlier);
      return id >= lowest && id < end ? 1 : 0;
    });
  }

 private:
  [[nodiscard]] SYMMEM_INLINE std::int64_t id_of(int entry) const {
    return work.has_wide_ids ? reinterpret_cast<const std::int64_t*>(work.expert_ids)[entry]
                             : reinterpret_cast<const std::int32_t*>(work.expert_ids)[entry];
  }
  [[nodiscard]] SYMMEM_INLINE bool is_bad(int entry) const {
    return static_cast<std::uint64_t>(id_of(entry)) + 1 > static_cast<std::uint64_t>(work.experts);
  }

  /// The first of a token's choices on each rank takes the row there.
  [[nodiscard]] SYMMEM_INLINE Part find_target(int job, int choice) const {
    const int token = this->token_of(job);
    const int entry = token * work.top_k.value + choice;
    if (work.weights != nullptr) {
      machine.prefetch(reinterpret_cast<const std::byte*>(work.weights + entry));
    }
    const int expert = expert_of(entry);
    if (expert < 0) return {};
    const int owner = owner_of(expert);
    if (owner == work.rank && work.keeps_own_rows) return {};
    if (count_earlier(entry, choice, first_of(owner), first_of(owner + 1)) != 0) return {};
    return {this->base_of(owner), this->part_of(owner) * work.capacity + token, 0};
  }

  SYMMEM_INLINE void send_rows(const JobBatch<M>& batch) const {
    SYMMEM_NO_UNROLL
    for (int index = 0; index < work.cargo_count; ++index) {
      const Cargo& cargo = work.cargo[index];
      batch.copy(this->slice_of(cargo), [&](const auto& job, auto copy_row) {
        copy_row(row_in(cargo, this->token_of(job.number)), [&](auto write) {
          job.for_each_part([&](const Part& part) {
            write(row_at(const_cast<std::byte*>(part.base) + cargo.at, part.row, cargo));
          });
        });
      });
    }
  }

  /// Every rank hears of every choice, if only that it is not one of its own. A packed dispatch has
  /// no routes to pad.
  SYMMEM_INLINE void send_routes() const {
    const int tokens = this->own_tokens(work.order == Order::packed ? work.tokens : work.capacity);
    for_each_from_last(machine, tokens * work.ranks.value * work.top_k.value, [&](int index) {
      const auto [peer, token] = this->slot_of(work.top_k.divide(index));
      const int entry = token * work.top_k.value + work.top_k.remainder(index);
      const int expert = token < work.tokens ? expert_of(entry) : -1;
      const bool is_theirs = expert >= first_of(peer) && expert < first_of(peer + 1);
      entries_to<int>(peer, work.routes_at)[entry] = is_theirs ? expert : -1;
      if (work.weights_at == 0 || this->member() != 0) return;
      entries_to<float>(peer, work.weights_at)[entry] = is_theirs ? work.weights[entry] : 0;
    });
  }

  SYMMEM_INLINE void deliver_rows(const JobBatch<M>& batch) const {
    SYMMEM_NO_UNROLL
    for (int index = 0; index < work.cargo_count; ++index) {
      const Cargo& cargo = work.cargo[index];
      if (cargo.output == nullptr) continue;
      batch.copy(this->slice_of(cargo), [&](const auto& job, auto copy_row) {
        if (job.is_empty()) return;
        const Slot slot = this->slot_of(job.number);
        const bool is_kept = slot.rank == work.rank && work.keeps_own_rows;
        copy_row(is_kept ? row_in(cargo, slot.token) : this->row_from(slot, cargo),
                 [&](auto write) {
                   if (work.order == Order::by_rank)
                     return write(row_at(cargo.output, this->row_of(slot), cargo));
                   job.for_each_part([&](const Part& part) {
                     write(work.order == Order::packed ? const_cast<std::byte*>(part.base)
                                                       : row_at(cargo.output, part.row, cargo));
                   });
                 });
      });
    }
  }

  SYMMEM_INLINE void deliver_routes(const JobBatch<M>& batch) const {
    for_each_from_last(machine, batch.count * batch.width, [&](int index) {
      const Slot slot = this->slot_of(batch.first + work.top_k.divide(index));
      const int at = this->row_of(slot) * batch.width + work.top_k.remainder(index);
      if (work.routed_weights != nullptr) {
        work.routed_weights[at] = entries_from<float>(0, work.weights_at)[at];
      }
      if (work.routes == nullptr) return;
      const Part& part = batch.table.parts[index];
      work.routes[at] = part.base == nullptr           ? -1
                        : work.order == Order::by_rank ? entries_from<int>(0, work.routes_at)[at]
                                                       : part.row;
    });
  }
};

template <class M>
SYMMEM_INLINE bool dispatch_by_rank(const M& machine, const Call& call, const Remote& remote) {
  const Dispatcher<M> block(machine, call, remote);
  return machine.template with_shared<JobTable>([&](JobTable& table) {
    const auto receive = [&](const Session<M>&) {
      const auto row_of = [](Slot, int, int expert) { return expert; };
      return !block.has_outputs() || block.deliver(table, row_of, [] { return true; });
    };
    return block.run(Stage::dispatch_sent, Topic::tokens, block.prepare(table, [] {}), receive);
  });
}

}  // namespace symmem::detail::moe
