#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "operations/rms_norm/rows.hpp"
#include "protocol/ll_shards.hpp"

// The all-reduce's packets, with rows as their epilogue. Both classes have the two halves that
// run_with_payload() takes.
namespace symmem::detail {

/// In the CPU's cache lines, where the ranks' rows have addresses.
template <class M, class Rows>
struct LineRows {
  const Rows& rows;

  SYMMEM_INLINE void send(const Session<M>& session) const { M::Mailbox::send_shards(session); }

  SYMMEM_INLINE bool receive(const Session<M>& session) const {
    if (!session.agreed()) return false;
    for (std::size_t row = 0; row < rows.norm.rows; ++row) {
      const auto source = [&](int rank) {
        return M::Mailbox::shard_from(session, rank) + rows.offset_of(row);
      };
      rows.template normalize_sum<typename Rows::T>(row, source, session.call.world_size,
                                                    [] { return true; }, {0, rows.norm.rows});
    }
    return true;
  }
};

enum class Shots : std::uint8_t { as_planned, one, two };

/// In a one-shot, the thread that normalises a pack also sends and sums it, and rows are padded to
/// whole packs. A two-shot has such rows anyway. It is the all-reduce's, but that the sums stay in
/// float32, and go to this rank too.
///
/// With kShots given it is for run_unrolled(), and for kRanks alone.
template <class M, class Rows, Shots kShots = Shots::as_planned, int kRanks = kAnyRanks>
class PacketRows {
 public:
  /// Comes before the Session, as LLShards does.
  SYMMEM_INLINE explicit PacketRows(const Rows& rows)
      : rows_(rows), call_(rows.call), slices_(rows.machine, rows.call) {
    if (kSimple && !has_two_shots()) {
      rows.for_each_held([&](std::uint32_t column, int index) {
        first_[index % Rows::kHeld] = load(rows.first_row, column);
      });
    }
    if (kHasOneRow) operands_ = rows.load_operands(rows.first_row);
  }

  SYMMEM_INLINE void send(const Session<M>& session) const {
    if (has_two_shots()) return slices_.send(session);
    if (!session.failed_before()) send_rows(Slots(session));
  }

  SYMMEM_INLINE bool receive(const Session<M>& session) const {
    const Slots slots(session);
    bool ok = session.heard_agreement;
    const auto normalize = [&](std::uint32_t row, bool has_sums) {
      const auto sum_at = [&](std::uint32_t column, int index, FloatPack& sum) {
        if (ok && rows_.has_pack(index)) {
          // A thread that has a second pack has a first.
          if (kShots == Shots::one && index == 0) send_rows(slots);
          ok = has_sums ? take_sums(session, row, column, sum)
                        : add_ranks(slots, row, column, own(row, column, index), sum);
        }
        return ok;
      };
      return rows_.normalize(row, kHasOneRow ? operands_ : rows_.load_operands(row), sum_at,
                             [&] { return session.agreed(ok); });
    };
    if (has_two_shots()) ok = slices_.sum(session, [&] { return WideSum{call_}; });
    if (!kSimple && rows_.first_row >= rows_.norm.rows) return session.agreed(ok);
    if (kHasOneRow || (kSimple && !has_two_shots()))
      return normalize(rows_.first_row, kShots == Shots::two);
    return for_each_row(
        [&](std::uint32_t row) { return normalize(row, kSimple || has_two_shots()); });
  }

 private:
  using T = typename Rows::T;
  using Data = Marked::Data;
  static constexpr bool kSimple = Rows::kSimple;
  static constexpr int kPerPacket = sizeof(Data) / sizeof(T);
  /// Of a pack of T.
  static constexpr int kPackets = FloatPack::kSize / kPerPacket;

  static constexpr bool kHasOneRow =
      kShots == Shots::one || (kShots == Shots::two && Rows::kHeld == 1);
  using Slots = LLSlots<M, Marked, kRanks>;

  [[nodiscard]] SYMMEM_INLINE bool has_two_shots() const {
    return kShots == Shots::as_planned ? is_two_shot(call_) : kShots == Shots::two;
  }

  struct Pack {
    Data packets[kPackets];
  };

  static SYMMEM_INLINE void add(const Data& data, float* sums) {
    T values[kPerPacket];
    memcpy(values, &data, sizeof(data));
    SYMMEM_UNROLL
    for (int i = 0; i < kPerPacket; ++i) sums[i] += widen(values[i]);
  }

  /// One packet's sums. Those of a narrow type fill two packets, which go to separate regions, so
  /// that a warp's stores are whole lines. There they lie in the input's order.
  struct WideSum {
    const Call& call;
    FloatPack sums = Rows::nothing();

    SYMMEM_INLINE void add(int, const Data& data) { PacketRows::add(data, sums.values); }
    SYMMEM_INLINE void publish(const auto& slots, std::uint32_t at) const {
      at += call.rank * static_cast<std::uint32_t>(call.common.piece_bytes);
      if (at >= static_cast<std::uint32_t>(call.bytes)) return;
      SYMMEM_UNROLL
      for (int half = 0; half < 2 / kPackets; ++half) {
        Data data;
        memcpy(&data, sums.values + half * FloatPack::kSize / 2, sizeof(data));
        slots.send_to_peers(slots.region(1 + half) + at, data);
        slots.send(0, slots.region(1 + half) + at, data);
      }
    }
    SYMMEM_INLINE void keep(std::uint32_t) const {}
  };

  SYMMEM_INLINE bool take_sums(const Session<M>& session, std::uint32_t row, std::uint32_t column,
                               FloatPack& sum) const {
    const LLSlots<M, Marked, kAnyRanks> slots(session);
    const std::uint32_t at = position(row, column, 0);
    // Slices are whole packs.
    const auto owner = [&](int) {
      return static_cast<int>(at / static_cast<std::uint32_t>(call_.common.piece_bytes));
    };
    Data halves[2];
    const bool ok = slots.receive(
        slots.region(1) + at, kPackets == 2 ? sizeof(Data) : slots.region(2) - slots.region(1),
        [](int) { return true; }, owner, {}, halves);
    sum = bits_as<FloatPack>(halves);
    return ok;
  }

  SYMMEM_INLINE bool add_ranks(const Slots& slots, std::uint32_t row, std::uint32_t column,
                               const Pack& pack, FloatPack& sum) const {
    bool ok = true;
    SYMMEM_UNROLL
    for (int i = 0; i < kPackets; ++i) {
      ok = ok && slots.receive_in_order(
                     slots.column(0, position(row, column, i)), pack.packets[i],
                     [&](int, const Data& data) { add(data, sum.values + i * kPerPacket); });
    }
    return ok;
  }

  SYMMEM_INLINE void send_rows(const Slots& slots) const {
    for_each_row([&](std::uint32_t row) {
      rows_.for_each_pack([&](std::uint32_t column, int index) {
        const Pack pack = own(row, column, index);
        SYMMEM_UNROLL
        for (int i = 0; i < kPackets; ++i) {
          slots.send_to_peers(slots.own_slot(slots.column(0, position(row, column, i))),
                              pack.packets[i]);
        }
      });
      return !kSimple;
    });
  }

  template <class Visit>
  SYMMEM_INLINE bool for_each_row(Visit visit) const {
    SYMMEM_NO_UNROLL
    for (std::uint32_t row = rows_.first_row;
         kHasOneRow || row < static_cast<std::uint32_t>(rows_.norm.rows);
         row += rows_.machine.blocks()) {
      if (!visit(row)) return false;
    }
    return true;
  }

  /// Of one of a pack's packets, in the padded rows.
  [[nodiscard]] SYMMEM_INLINE std::uint32_t position(std::uint32_t row, std::uint32_t column,
                                                     int packet) const {
    const std::uint32_t columns = rows_.norm.columns;
    const std::uint32_t padded =
        kSimple ? columns : (columns + FloatPack::kSize - 1) & -FloatPack::kSize;
    return (row * padded + column) * sizeof(T) + packet * sizeof(Data);
  }

  [[nodiscard]] SYMMEM_INLINE Pack load(std::uint32_t row, std::uint32_t column) const {
    return bits_as<Pack>(rows_.load(call_.input + rows_.offset_of(row), column));
  }
  [[nodiscard]] SYMMEM_INLINE Pack own(std::uint32_t row, std::uint32_t column, int index) const {
    return kSimple ? first_[index % Rows::kHeld] : load(row, column);
  }

  const Rows& rows_;
  const Call& call_;
  /// Only those of a two-shot load their input early.
  LLShards<M, Marked, kShots == Shots::two ? kRanks : kAnyRanks> slices_;
  typename Rows::Operands operands_ = {};
  Pack first_[Rows::kHeld] = {};
};

template <class M, class Rows>
using MailboxRows =
    std::conditional_t<M::Mailbox::kFlagsPayloads, PacketRows<M, Rows>, LineRows<M, Rows>>;

}  // namespace symmem::detail
