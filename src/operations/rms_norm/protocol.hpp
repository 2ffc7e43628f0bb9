#pragma once

#include <cstddef>
#include <cstdint>

#include "operations/rms_norm/rows.hpp"
#include "protocol/collective.hpp"

// All-reduce, residual and RMS norm. The protocols differ only in how a row's float32 sums reach
// its block, so the bits are the same for all.
namespace symmem::detail {

/// Every rank receives every row through the mailbox.
template <class Rows>
struct PacketRows {
  using T = typename Rows::T;
  const Rows& rows;

  template <class M>
  SYMMEM_INLINE void send(const Session<M>& session) const {
    for (std::size_t row = rows.first_row(); row < rows.norm.rows;
         row += session.machine.blocks()) {
      rows.for_each_pack([&](std::uint32_t column) {
        M::Mailbox::send(session, slot(row, column), own(row, column));
      });
    }
  }

  template <class M>
  SYMMEM_INLINE bool receive(const Session<M>& session) const {
    if (rows.norm.rows == 0) return session.agreed();
    bool ok = session.heard_agreement;
    for (std::size_t row = rows.first_row(); row < rows.norm.rows;
         row += session.machine.blocks()) {
      const auto sum_at = [&](std::uint32_t column, FloatPack& sum) {
        ok = ok && M::Mailbox::receive(session, slot(row, column), own(row, column),
                                       [&](int, const Words<sizeof(T)>& words) {
                                         sum = sum + FloatPack::from<T>(words);
                                       });
        return ok;
      };
      const auto may_write = [&] { return session.agreed(ok); };
      if (!rows.normalize(row, sum_at, may_write)) return false;
    }
    return true;
  }

  [[nodiscard]] SYMMEM_INLINE PayloadSlot slot(std::size_t row, std::uint32_t column) const {
    const std::uint32_t padded = (rows.norm.columns + FloatPack::kSize - 1) & -FloatPack::kSize;
    const std::uint32_t row_bytes = padded * sizeof(T);
    return {static_cast<std::uint32_t>(row) * row_bytes + column, padded};
  }

  [[nodiscard]] SYMMEM_INLINE auto own(std::size_t row, std::uint32_t column) const {
    return rows.load(rows.call.input + rows.offset_of(row), column);
  }
};

template <class M>
SYMMEM_INLINE bool norm_packet(const M& machine, const Call& call, const Remote& remote) {
  return with_rows(machine, call, [&]<class Rows>(const Rows& rows) {
    const PacketRows<Rows> packets{rows};
    return run_with_payload(
        machine, call, remote, [&](auto& session) { packets.send(session); },
        [&](auto& session) { return packets.receive(session); });
  });
}

/// Every rank sums one slice of a row's columns for all: of the inputs where they lie, or staged.
template <bool kStaged, class M, class Rows>
SYMMEM_INLINE bool normalize_in_slices(Session<M>& session, const Rows& rows) {
  using T = typename Rows::T;
  const M& machine = session.machine;
  const Call& call = session.call;
  const std::uint32_t columns = rows.norm.columns;
  const std::uint32_t unit = call.world_size * FloatPack::kSize;
  const std::uint32_t slice = (columns + unit - 1) / unit * FloatPack::kSize;
  const std::size_t staged = rows.scratch(RowScratch::staged_input);
  // A peer may still read one row's sums while this rank writes the next's.
  int sums = RowScratch::even_sums;
  for (std::size_t row = machine.block(); row < rows.norm.rows; row += machine.blocks()) {
    if constexpr (kStaged) {
      rows.for_each_pack([&](std::uint32_t column) {
        machine.template store<sizeof(T), true>(call.lane + staged + column * sizeof(T),
                                                rows.load(call.input + rows.offset_of(row), column),
                                                sizeof(FloatPack));
      });
      if (!session.barrier()) return false;
    }
    const auto source = [&](int rank) {
      return kStaged ? session.lanes[rank] + staged : session.inputs()[rank] + rows.offset_of(row);
    };
    const auto sum_of = [&](int owner, std::uint32_t column) {
      return session.lanes[owner] + rows.scratch(sums) + column * sizeof(float);
    };
    const Piece own(std::size_t{slice} * call.rank, slice, columns);
    for (auto column = static_cast<std::uint32_t>(own.begin) + rows.first_column();
         column < own.begin + own.bytes; column += machine.threads() * FloatPack::kSize) {
      machine.template store<4, true>(sum_of(call.rank, column),
                                      bits_as<Words<4>>(rows.sum_over_ranks(source, column)),
                                      sizeof(FloatPack));
    }
    if (!session.barrier()) return false;
    const auto sum_at = [&](std::uint32_t column, FloatPack& sum) {
      const std::byte* from = sum_of(static_cast<int>(column / slice), column);
      sum = bits_as<FloatPack>(machine.template load<4, true>(from, sizeof(FloatPack)));
      return true;
    };
    rows.normalize(row, sum_at, [] { return true; });
    sums = RowScratch::even_sums + RowScratch::odd_sums - sums;
  }
  return kStaged || rows.norm.rows == 0 || session.nobody_withdrew();
}

template <class M>
SYMMEM_INLINE bool norm_staged(const M& machine, const Call& call, const Remote& remote) {
  return with_rows(machine, call, [&](const auto& rows) {
    return run_collective(machine, call, remote,
                          [&](auto& session) { return normalize_in_slices<true>(session, rows); });
  });
}

/// Runs `direct(session, rows)`, or else falls back, in the rows' general form alone to save code.
template <class M, class Direct>
SYMMEM_INLINE bool run_direct_rows(const M& machine, const Call& call, const Remote& remote,
                                   Direct direct) {
  return machine.with_float([&]<class T>(T) {
    using General = RowNormalizer<T, M, false>;
    const General rows{machine, call};
    const PacketRows<General> packets{rows};
    start_rows(machine, call);
    return run_direct<Exchange::inputs>(
        machine, call, remote,
        [&](auto& session) {
          return with_started_rows<T>(machine, call,
                                      [&](const auto& own) { return direct(session, own); });
        },
        [&](auto& session) {
          return fall_back(
              session, [&](auto& own) { packets.send(own); },
              [&](auto& own) { return packets.receive(own); },
              [&](auto& own) { return normalize_in_slices<true>(own, rows); });
        });
  });
}

/// Every rank reads all inputs where they lie.
template <class M>
SYMMEM_INLINE bool norm_one_shot(const M& machine, const Call& call, const Remote& remote) {
  return run_direct_rows(machine, call, remote, [&](Session<M>& session, const auto& rows) {
    const Norm& norm = rows.norm;
    if (norm.rows == 0) return true;
    for (std::size_t row = rows.first_row(); row < norm.rows; row += machine.blocks()) {
      const auto source = [&](int rank) { return session.inputs()[rank] + rows.offset_of(row); };
      const auto sum_at = [&](std::uint32_t column, FloatPack& sum) {
        sum = rows.sum_over_ranks(source, column);
        return true;
      };
      const auto may_write = [&] {
        if (norm.overwrites_input) return session.barrier(Announces::end_of_reads);
        if (row + machine.blocks() >= norm.rows) session.arrive(Announces::end_of_reads);
        return true;
      };
      if (!rows.normalize(row, sum_at, may_write)) return false;
    }
    return norm.overwrites_input || session.await_peers();
  });
}

template <class M>
SYMMEM_INLINE bool norm_two_shot(const M& machine, const Call& call, const Remote& remote) {
  return run_direct_rows(machine, call, remote, [](Session<M>& session, const auto& rows) {
    return normalize_in_slices<false>(session, rows);
  });
}

// clang-format off
#define SYMMEM_PROTOCOLS_rms_norm(X) \
  X(norm_packet, kRowThreads, floating) \
  X(norm_staged, kRowThreads, floating) \
  X(norm_one_shot, kRowThreads, floating) \
  X(norm_two_shot, kRowThreads, floating)
// clang-format on
SYMMEM_PROTOCOLS_rms_norm(SYMMEM_DECLARE_PROTOCOL)

}  // namespace symmem::detail
