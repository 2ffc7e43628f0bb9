#pragma once

#include <cstddef>
#include <cstdint>

#include "operations/rms_norm/cpu_rows.hpp"
#include "operations/rms_norm/packets.hpp"
#include "operations/rms_norm/rows.hpp"
#include "protocol/collective.hpp"

// The all-reduces, with the norm of rows as their epilogue. They differ only in how a row's float32
// sums reach its block, so the bits are the same for all.
namespace symmem::detail {

/// The staging area: a row for each block to keep, then two areas for each block's rounds.
struct RoundScratch {
  SYMMEM_INLINE RoundScratch(const Call& call, std::size_t block, std::size_t blocks) {
    const Norm& norm = call.as<Norm>();
    area = area_bytes(norm.rows_per_round * norm.columns, call.world_size);
    areas = call.layout.staging + blocks * wide_row_bytes(norm.columns) + 2 * area * block;
  }

  /// The size of an area, and the offset in a lane of the block's first.
  std::size_t area;
  std::size_t areas;

  /// Of a round's elements, what each rank sums: whole packs.
  static SYMMEM_INLINE std::uint32_t slice(std::uint32_t elements, int world_size) {
    const std::uint32_t unit = world_size * FloatPack::kSize;
    return (elements + unit - 1) / unit * FloatPack::kSize;
  }
  static SYMMEM_INLINE std::size_t area_bytes(std::uint32_t elements, int world_size) {
    return wide_row_bytes(std::size_t{slice(elements, world_size)} * world_size);
  }
  static SYMMEM_INLINE std::size_t block_bytes(std::uint32_t columns, std::uint32_t rows,
                                               int world_size) {
    return wide_row_bytes(columns) + 2 * area_bytes(rows * columns, world_size);
  }
};

SYMMEM_INLINE RowRun rows_of_block(std::size_t block, std::size_t blocks, const Norm& norm) {
  return {norm.rows * block / blocks, norm.rows * (block + 1) / blocks};
}

/// Up to this many ranks with private caches, reading every rank's rows costs less than a two-shot,
/// whose sums are twice as wide.
inline constexpr int kMostRanksForStagedRows = 4;

/// A one-shot through the staging area, some rows at a time. Rounds alternate between two places,
/// and a rank passes a round's barrier only when all have read the round before.
///
/// Two ranks swap places instead: each stages its next rows where it has read the other's. It owns
/// those lines by then, so a line changes hands once a round and not twice.
template <class M, class Rows>
SYMMEM_INLINE bool normalize_staged_rows(Session<M>& session, const Rows& rows) {
  using T = typename Rows::T;
  const Call& call = session.call;
  const Norm& norm = rows.norm;
  const RoundScratch scratch(call, session.machine.block(), call.common.blocks);
  const bool swaps = call.world_size == 2;
  const std::size_t most = norm.rows_per_round * sizeof(float) / sizeof(T);
  const RowRun own = rows_of_block(session.machine.block(), call.common.blocks, norm);
  // Like calls go on where the last one stopped.
  std::uint64_t round = session.epoch() * ((own.end - own.first + most - 1) / most);
  const auto staged = [&](int rank) {
    const auto side = static_cast<int>(round % 2);
    return swaps ? session.lanes[rank ^ side] + scratch.areas
                 : session.lanes[rank] + scratch.areas + side * scratch.area;
  };
  for (std::size_t first = own.first; first < own.end; first += most, ++round) {
    const RowRun run{first, first + Piece(first, most, own.end).bytes, swaps};
    const std::byte* input = call.input + rows.offset_of(first);
    if (call.world_size > 1) {
      session.machine.copy(input, staged(call.rank), rows.offset_of(run.end - first), Reuse::soon);
    }
    if (!session.barrier()) return false;
    for (std::size_t row = first; row < run.end; ++row) {
      const auto source = [&](int rank) -> const std::byte* {
        return (rank == call.rank ? input : staged(rank)) + rows.offset_of(row - first);
      };
      rows.template normalize_sum<T>(
          row, source, call.world_size, [] { return true; }, run);
    }
  }
  return true;
}

/// A two-shot, some rows at a time. Each rank sums its slice of them, from the inputs where they
/// lie or from what the peers have staged here, and writes the sums to every rank.
template <class M, class Rows>
SYMMEM_INLINE bool normalize_in_rounds(Session<M>& session, const Rows& rows, bool is_staged) {
  using T = typename Rows::T;
  const M& machine = session.machine;
  const Call& call = session.call;
  const Norm& norm = rows.norm;
  const std::size_t blocks = is_staged ? call.common.blocks : machine.blocks();
  const RoundScratch scratch(call, machine.block(), blocks);
  const std::size_t area = scratch.area;
  const std::size_t areas = scratch.areas;
  // Staged inputs and sums are each overwritten only after the other's barrier. With one barrier a
  // round, a peer may still read one round's sums while this rank writes the next's.
  std::size_t sums = 0;
  const RowRun run = rows_of_block(machine.block(), blocks, norm);
  for (std::size_t first = run.first; first < run.end; first += norm.rows_per_round) {
    const auto count = static_cast<std::uint32_t>(Piece(first, norm.rows_per_round, run.end).bytes);
    const std::uint32_t slice = RoundScratch::slice(count * norm.columns, call.world_size);
    const auto slice_of = [&](int owner) {
      return Piece(std::size_t{slice} * owner, slice, std::size_t{count} * norm.columns);
    };
    const auto staged = [&](int owner, int sender) {
      return session.lanes[owner] + areas + area + sender * slice * sizeof(T);
    };
    const std::size_t start = rows.offset_of(first);
    if (is_staged) {
      machine.share_out(
          call.world_size - 1, slice * sizeof(T), [&](const auto& group, std::size_t step) {
            const int owner = peer_at(call, static_cast<int>(step) + 1);
            const Piece theirs = slice_of(owner);
            group.copy(call.input + start + theirs.begin * sizeof(T), staged(owner, call.rank),
                       theirs.bytes * sizeof(T), Reuse::soon);
          });
      if (!session.barrier()) return false;
    }
    const Piece own = slice_of(call.rank);
    machine.sum_wide(
        [&](int rank) -> const std::byte* {
          if (is_staged && rank != call.rank) return staged(call.rank, rank);
          return (is_staged ? call.input : session.inputs()[rank]) + start + own.begin * sizeof(T);
        },
        call.world_size,
        [&](int step) {
          return session.lanes[peer_at(call, step)] + areas + sums + own.begin * sizeof(float);
        },
        own.bytes);
    session.arrive(Announces::writes);
    rows.prefetch(norm.residual, first, count);
    if (!session.await_peers()) return false;
    for (std::uint32_t row = 0; row < count; ++row) {
      const std::byte* from = call.lane + areas + sums + row * norm.columns * sizeof(float);
      rows.template normalize_sum<float>(
          first + row, [&](int) { return from; }, 1, [] { return true; }, {first, first + count});
    }
    if (!is_staged) sums = area - sums;
  }
  return is_staged || run.first == run.end || session.nobody_withdrew();
}

/// Every rank reads all inputs where they lie.
template <class M, class Rows>
SYMMEM_INLINE bool normalize_from_inputs(Session<M>& session, const Rows& rows) {
  const Norm& norm = rows.norm;
  const int blocks = session.machine.blocks();
  if (norm.rows == 0) return true;
  // A block with a cache of its own keeps to the rows that its thread is likely to have written.
  const RowRun run = M::kPrivateCaches ? rows_of_block(session.machine.block(), blocks, norm)
                                       : RowRun{rows.first_row, norm.rows};
  const int step = M::kPrivateCaches ? 1 : blocks;
  for (std::size_t row = run.first; row < run.end; row += step) {
    // A block has one row in flight, and would leave the memory idle half of the time. Each rank
    // fetches only its own, since a GPU does not cache a peer's memory.
    if (row + step < run.end) {
      rows.prefetch(session.call.input, row + step, 1);
      rows.prefetch(norm.residual, row + step, 1);
    }
    const auto source = [&](int rank) { return session.inputs()[rank] + rows.offset_of(row); };
    const auto may_write = [&] {
      if (norm.overwrites_input) return session.barrier(Announces::end_of_reads);
      if (row + step >= run.end) session.arrive(Announces::end_of_reads);
      return true;
    };
    if (!rows.template normalize_sum<typename Rows::T>(row, source, session.call.world_size,
                                                       may_write, run)) {
      return false;
    }
  }
  return norm.overwrites_input || session.await_peers();
}

template <class M>
SYMMEM_INLINE bool norm_packet(const M& machine, const Call& call, const Remote& remote) {
  // In a one-shot, the simple form sends only its packs of one row.
  const auto parts = static_cast<int>(call.as<Norm>().rows) << call.part_shift;
  const bool may_be_simple = is_two_shot(call) | (parts == machine.blocks());
  start_rows(machine, call);
  const auto run = [&]<class Rows>(const Rows& rows) {
    const MailboxRows<M, Rows> packets{rows};
    return run_with_payload(
        machine, call, remote, [&](const Session<M>& session) { packets.send(session); },
        [&](const Session<M>& session) { return packets.receive(session); });
  };
  return machine.with_float(
      [&]<class T>(T) { return with_normalizer<T>(machine, call, may_be_simple, run); });
}

/// The same for simple rows and the usual numbers of ranks: see plan_norm().
template <Shots kShots, class M>
SYMMEM_INLINE bool run_unrolled_rows(const M& machine, const Call& call, const Remote& remote) {
  if constexpr (!M::kSplitsRows) {
    return norm_packet(machine, call, remote);
  } else {
    start_rows(machine, call);
    return run_unrolled(machine, call, remote, [&]<int kRanks>(Ranks<kRanks>, auto run) {
      const auto run_on = [&]<class Rows>(const Rows& rows) {
        machine.await_predecessor();
        return run(PacketRows<M, Rows, kShots, kRanks>(rows));
      };
      return machine.with_float([&]<class T>(T) {
        return call.part_shift != 0 ? run_on(RowNormalizer<T, M, 1>{machine, call})
                                    : run_on(RowNormalizer<T, M, 2>{machine, call});
      });
    });
  }
}

template <class M>
SYMMEM_INLINE bool norm_shared_packet(const M& machine, const Call& call, const Remote& remote) {
  return run_unrolled_rows<Shots::one>(machine, call, remote);
}

template <class M>
SYMMEM_INLINE bool norm_dealt_packet(const M& machine, const Call& call, const Remote& remote) {
  return run_unrolled_rows<Shots::two>(machine, call, remote);
}

/// `one_shot`, `two_shot` and `staged`. They are one protocol, since the first two hold the code of
/// the third, to fall back on.
template <class M>
SYMMEM_INLINE bool norm_bulk(const M& machine, const Call& call, const Remote& remote) {
  start_rows(machine, call);
  const auto body = [&]<class T>(Session<M>& session, T) {
    Algorithm algorithm = call.algorithm;
    if (!session.planned_alike()) [[unlikely]] {
      using General = RowNormalizer<T, M, kAnyPacks>;
      const General rows{machine, call};
      const MailboxRows<M, General> packets{rows};
      bool is_staged = false;
      const bool ok = fall_back(
          session, [&](auto& own) { packets.send(own); },
          [&](auto& own) { return packets.receive(own); }, [&](auto&) { return is_staged = true; });
      if (!is_staged) return ok;
      algorithm = Algorithm::staged;
    }
    if (algorithm != Algorithm::one_shot) {
      return with_normalizer<T>(machine, call, true, [&](const auto& rows) {
        if constexpr (M::kPrivateCaches) {
          if (algorithm == Algorithm::staged && call.world_size <= kMostRanksForStagedRows) {
            return normalize_staged_rows(session, rows);
          }
        }
        return normalize_in_rounds(session, rows, algorithm == Algorithm::staged);
      });
    }
    std::uintptr_t bits = 0;
    SYMMEM_NO_UNROLL
    for (int rank = 0; rank < call.world_size; ++rank) {
      bits |= reinterpret_cast<std::uintptr_t>(session.inputs()[rank]);
    }
    return with_normalizer<T>(machine, call, bits % sizeof(Packet) == 0, [&](const auto& rows) {
      return normalize_from_inputs(session, rows);
    });
  };
  return run_with_payload<Exchange::inputs>(
      machine, call, remote, [](Session<M>&) {},
      [&](Session<M>& session) {
        return machine.with_float([&](auto type) { return body(session, type); });
      });
}

/// The epilogue alone, on float32 sums at Call::input. It meets no peer.
template <class M>
SYMMEM_INLINE bool norm_of_sums(const M& machine, const Call& call, const Remote&) {
  if (machine.read_once([&] { return device::has_failed(machine, call.watch); })) return false;
  return machine.with_float([&]<class T>(T) {
    const RowNormalizer<T, M, kAnyPacks> rows{machine, call};
    const RowRun own = rows_of_block(machine.block(), machine.blocks(), rows.norm);
    for (std::size_t row = own.first; row < own.end; ++row) {
      const std::byte* from = call.input + row * rows.norm.columns * sizeof(float);
      rows.template normalize_sum<float>(
          row, [&](int) { return from; }, 1, [] { return true; }, own);
    }
    return true;
  });
}

// clang-format off
#define SYMMEM_PROTOCOLS_rms_norm(X) \
  X(norm_packet, kBulkThreads, floating) \
  X(norm_shared_packet, kPacketThreads, floating) \
  X(norm_dealt_packet, kPacketThreads, floating) \
  X(norm_bulk, kBulkThreads, floating) \
  X(norm_of_sums, kBulkThreads, floating)
// clang-format on
SYMMEM_PROTOCOLS_rms_norm(SYMMEM_DECLARE_PROTOCOL)

}  // namespace symmem::detail
