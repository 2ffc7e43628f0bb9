#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/ll_slots.hpp"

namespace symmem::detail {

/// One thread's part in passing the shards of a Route as packets. A two-shot all-reduce deals its
/// input out as a reduce-scatter does, and then gathers the results, with no barrier.
///
/// Unless kRanks is kAnyRanks the code has no loops: all send to all, operands are whole aligned
/// packets, a thread has at most one of a shard, and `kDeals` says whether each receiver gets a
/// shard of its own.
///
/// M also provides workers(), kWarp, and a `reducer` of eight bytes at a time.
template <class M, class Form, int kRanks = kAnyRanks, bool kDeals = true>
class LLShards {
 public:
  using Slots = LLSlots<M, Form, kRanks>;
  using Data = typename Form::Data;

  /// Whether the grid has a thread for each packet of a shard.
  static SYMMEM_INLINE bool covers_shard(const M& machine, const Call& call) {
    return static_cast<std::uint32_t>(call.common.piece_bytes) <=
           static_cast<std::uint32_t>(call.common.blocks * machine.workers()) * sizeof(Data);
  }

  /// Comes before the Session, so that the input is on its way while the epoch is.
  SYMMEM_INLINE LLShards(const M& machine, const Call& call)
      : machine_(machine),
        call_(call),
        is_two_shot_(kDeals && is_two_shot(call)),
        size_(kDeals ? shard_bytes(call) : static_cast<std::uint32_t>(call.bytes)),
        step_(!kDeals        ? 0
              : is_two_shot_ ? size_
                             : static_cast<std::uint32_t>(call.route.input_step)),
        end_(static_cast<std::uint32_t>(call.bytes) +
             (is_two_shot_ ? 0 : (call.world_size - 1) * step_)),
        first_(first_byte(machine, call)) {
    if (kIsUnrolled && first_ < size_) {
      own_ = load(call.rank, first_);
      SYMMEM_UNROLL
      for (int step = 1; step < kDealt; ++step)
        dealt_[step] = load(Slots::rank_at(call, step), first_);
    }
  }

  /// The code without loops sends as it receives instead, and so looks for its slots once.
  SYMMEM_INLINE void send(const Session<M>& session) const requires(kRanks == kAnyRanks) {
    if (session.failed_before() || !sends(call_.rank)) return;
    const Slots slots(session);
    SYMMEM_NO_UNROLL
    for (std::uint32_t at = first_; at < size_; at += grid_bytes()) {
      SYMMEM_NO_UNROLL
      for (int step = 1; step < call_.world_size; ++step) {
        const int rank = Slots::rank_at(call_, step);
        if (call_.route.receiver != kEveryRank && call_.route.receiver != rank) continue;
        slots.send(step, slots.own_slot(slots.column(0, at)), load(rank, at));
      }
    }
  }

  /// For each packet of this rank's shard, a Sum gets `add(rank, data)` in rank order, and then
  /// `publish(slots, at)` in a two-shot, which may come before the ranks have agreed, and
  /// `keep(at)`.
  template <class MakeSum>
  SYMMEM_INLINE bool sum(const Session<M>& session, MakeSum make_sum) const {
    const Slots slots(session);
    const std::uint32_t size = kIsUnrolled || call_.route.receives ? size_ : 0;
    bool has_agreed = false;
    SYMMEM_NO_UNROLL
    for (std::uint32_t at = first_;; at += grid_bytes()) {
      auto sum = make_sum();
      bool ok = session.heard_agreement;
      const std::uint32_t column = slots.column(0, at);
      if (ok && at < size) {
        send_held(slots, column);
        ok = slots.receive_in_order(column, own(at),
                                    [&](int rank, const Data& data) { sum.add(rank, data); });
        if (ok) sum.publish(slots, at);
      }
      if (!has_agreed) ok = has_agreed = session.agreed(ok);
      if (!ok || at >= size) return ok;
      sum.keep(at);
      if (kIsUnrolled) return true;
    }
  }

  SYMMEM_INLINE bool reduce(const Session<M>& session) const {
    if (!sum(session, [&] { return Reduction{*this}; })) return false;
    return !is_two_shot_ || gather(session, true);
  }

  SYMMEM_INLINE bool move(const Session<M>& session) const { return gather(session, false); }

 private:
  static constexpr bool kIsUnrolled = kRanks != kAnyRanks;
  static constexpr int kDealt = kIsUnrolled && kDeals ? kRanks : 1;
  static constexpr int kWords = sizeof(Data) / sizeof(std::uint64_t);

  struct Reduction {
    const LLShards& shards;
    typename M::Reducer::Accumulator totals[kWords] = {};
    Data result = {};

    SYMMEM_INLINE void add(int rank, const Data& data) {
      const auto& reducer = shards.machine_.reducer;
      SYMMEM_UNROLL
      for (int i = 0; i < kWords; ++i) {
        totals[i] =
            rank == 0 ? reducer.start(data.values[i]) : reducer.add(totals[i], data.values[i]);
      }
    }
    SYMMEM_INLINE void publish(const Slots& slots, std::uint32_t at) {
      SYMMEM_UNROLL
      for (int i = 0; i < kWords; ++i) result.values[i] = shards.machine_.reducer.finish(totals[i]);
      if (shards.is_two_shot_) slots.send_to_peers(slots.own_slot(slots.column(1, at)), result);
    }
    SYMMEM_INLINE void keep(std::uint32_t at) const {
      shards.store(shards.is_two_shot_ ? shards.call_.rank * shards.size_ : 0, at, result);
    }
  };

  SYMMEM_INLINE void send_held(const Slots& slots, std::uint32_t column) const {
    SYMMEM_UNROLL
    for (int step = 1; step < kRanks; ++step) {
      slots.send(step, slots.own_slot(column), kDeals ? dealt_[step % kDealt] : own_);
    }
  }

  /// Lays the senders' shards, or the peers' results of a two-shot, side by side in the output.
  SYMMEM_INLINE bool gather(const Session<M>& session, bool of_results) const {
    const Slots slots(session);
    const std::uint32_t size = kIsUnrolled || call_.route.receives ? size_ : 0;
    const auto step = of_results ? size_ : static_cast<std::uint32_t>(call_.route.output_step);
    bool has_agreed = of_results;
    SYMMEM_NO_UNROLL
    for (std::uint32_t at = first_;; at += grid_bytes()) {
      // A thread with nothing to take goes the same way, to meet the others in agreed().
      const bool takes = session.heard_agreement && at < size;
      const Data own_data = takes && !of_results && sends(call_.rank) ? own(at) : Data{};
      const auto keep = [&](int first, const Data(&data)[Slots::kBatch], bool ok) {
        if (ok && takes && !of_results) slots.note_full_column();
        if (!has_agreed) ok = has_agreed = session.agreed(ok);
        if (!ok || !takes) return ok;
        SYMMEM_UNROLL
        for (int i = 0; i < Slots::kBatch; ++i) {
          if (slots.is_peer(first + i) && sends(first + i)) store((first + i) * step, at, data[i]);
        }
        return true;
      };
      const std::uint32_t column = slots.column(of_results ? 1 : 0, takes ? at : 0);
      if (takes && !of_results) send_held(slots, column);
      if (!slots.receive_column(
              column, [&](int rank) { return takes && sends(rank); }, own_data, keep)) {
        return false;
      }
      if (!takes) return true;
      if (!of_results && sends(call_.rank)) store(call_.rank * step, at, own_data);
      if (kIsUnrolled) return true;
    }
  }

  /// Narrowed before the choice: ptxas 12.9 and 13.0 keep only 16 bits of one narrowed after.
  static SYMMEM_INLINE std::uint32_t shard_bytes(const Call& call) {
    const auto piece = static_cast<std::uint32_t>(call.common.piece_bytes);
    const auto whole = static_cast<std::uint32_t>(call.bytes);
    return piece < whole ? piece : whole;
  }

  /// Warps are dealt out in turn to the CommonPlan's blocks, so a block hears only from those of
  /// its number. Past any shard for a thread that only listens.
  static SYMMEM_INLINE std::uint32_t first_byte(const M& machine, const Call& call) {
    const auto thread = static_cast<std::uint32_t>(machine.thread());
    if (!kIsUnrolled &&
        (machine.thread() >= machine.workers() || machine.block() >= call.common.blocks)) {
      return ~std::uint32_t{0};
    }
    const std::uint32_t warp = thread / M::kWarp * call.common.blocks + machine.block();
    return (warp * M::kWarp + thread % M::kWarp) * sizeof(Data);
  }
  [[nodiscard]] SYMMEM_INLINE std::uint32_t grid_bytes() const {
    return static_cast<std::uint32_t>(call_.common.blocks * machine_.workers()) * sizeof(Data);
  }

  [[nodiscard]] SYMMEM_INLINE bool sends(int rank) const {
    return kIsUnrolled || call_.route.sender == kEveryRank || call_.route.sender == rank;
  }

  /// What is left of a shard that starts at `shard`. A two-shot's last slices may be short or
  /// empty.
  [[nodiscard]] SYMMEM_INLINE std::uint32_t left(std::uint32_t shard, std::uint32_t at) const {
    if (!is_two_shot_) return size_ - at;
    return shard + at < end_ ? end_ - (shard + at) : 0;
  }

  [[nodiscard]] SYMMEM_INLINE Data load(int receiver, std::uint32_t at) const {
    const std::uint32_t shard = receiver * step_;
    if (is_two_shot_ && shard + at >= end_) return {};
    return machine_.template load<kWords, kIsUnrolled>(call_.input + (shard + at), left(shard, at));
  }

  SYMMEM_INLINE void store(std::uint32_t shard, std::uint32_t at, const Data& data) const {
    if (is_two_shot_ && shard + at >= end_) return;
    machine_.template store<kWords, kIsUnrolled>(call_.output + (shard + at), data,
                                                 left(shard, at));
  }

  [[nodiscard]] SYMMEM_INLINE Data own(std::uint32_t at) const {
    return kIsUnrolled ? own_ : load(call_.rank, at);
  }

  const M& machine_;
  const Call& call_;
  bool is_two_shot_;
  /// Of a shard, from one receiver's to the next in the input, and of the input.
  std::uint32_t size_;
  std::uint32_t step_;
  std::uint32_t end_;
  /// This thread's first byte in every shard, and this rank's own data there.
  std::uint32_t first_;
  Data own_ = {};
  Data dealt_[kDealt] = {};
};

}  // namespace symmem::detail
