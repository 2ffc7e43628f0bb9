#pragma once

#include <cstddef>
#include <cstdint>

#include "operations/all_to_all_v/planning.hpp"
#include "operations/all_to_all_v/tables.hpp"
#include "protocol/collective.hpp"

// The second half of an exchange of Splits: it moves the rows as the lane's SplitTables say.
namespace symmem::detail {

/// Takes the chunks from `first` to `last` as one stream of bytes, and calls
/// `work(group, chunk, bytes into the chunk, bytes into the piece, bytes)` for each part of the
/// piece.
template <class M, class Work>
SYMMEM_INLINE void for_each_part(const M& machine, const std::int64_t* before, int first, int last,
                                 std::size_t row_bytes, const Piece& wanted, Work work) {
  const std::int64_t origin = before[first];
  const auto start_of = [&](int chunk) { return (before[chunk] - origin) * row_bytes; };
  const Piece piece(wanted.begin, wanted.bytes, start_of(last));
  if (piece.bytes == 0) return;
  const auto chunk_at = [&](std::size_t byte) {
    int low = first;
    for (int high = last; high - low > 1;) {
      const int middle = (low + high) / 2;
      (start_of(middle) <= byte ? low : high) = middle;
    }
    return low;
  };
  const std::size_t end = piece.begin + piece.bytes;
  const int lowest = chunk_at(piece.begin);
  const std::size_t chunks = chunk_at(end - 1) + 1 - lowest;
  // Sizes are uneven, so groups are made for longer chunks than the mean.
  machine.share_out(chunks, 4 * piece.bytes / chunks, [&](const auto& group, std::size_t item) {
    const int chunk = lowest + static_cast<int>(item);
    const std::size_t start = start_of(chunk) < piece.begin ? piece.begin : start_of(chunk);
    const std::size_t bytes = Piece(start, end - start, start_of(chunk + 1)).bytes;
    if (bytes != 0) work(group, chunk, start - start_of(chunk), start - piece.begin, bytes);
  });
}

/// A block's even share of `bytes`.
template <class M>
SYMMEM_INLINE std::size_t share_of(const M& machine, std::size_t bytes) {
  const std::size_t unit = machine.blocks() * kLinePair;
  return (bytes + unit - 1) / unit * kLinePair;
}

/// What one rank sends another is one stream, and all streams advance together.
template <class M>
SYMMEM_INLINE bool move_splits_through_staging(Session<M>& session) {
  const M& machine = session.machine;
  const Call& call = session.call;
  const Splits& splits = call.as<Tokens>().splits;
  const SplitTables& tables = tables_in(call, call.lane);
  const std::size_t longest = tables.longest * splits.row_bytes;
  const std::size_t share = share_of(machine, longest);
  const auto for_stream = [&](const std::int64_t* before, int peer, const Piece& piece, auto work) {
    for_each_part(machine, before, peer * splits.chunks, (peer + 1) * splits.chunks,
                  splits.row_bytes, piece, work);
  };
  const auto pack = [&](const Piece& piece, auto slot) {
    for (int step = 1; step < call.world_size; ++step) {
      const int peer = peer_at(call, step);
      for_stream(
          tables.send_before, peer, piece,
          [&](const auto& group, int chunk, std::size_t skip, std::size_t at, std::size_t bytes) {
            group.copy(call.input + tables.send_start[chunk] * splits.row_bytes + skip,
                       slot(call.rank, peer) + at, bytes, Reuse::soon);
          });
    }
  };
  const auto unpack = [&](const Piece& piece, auto slot) {
    for (int step = 0; step < call.world_size; ++step) {
      const int peer = peer_at(call, step);
      for_stream(
          tables.receive_before, peer, piece,
          [&](const auto& group, int chunk, std::size_t skip, std::size_t at, std::size_t bytes) {
            group.copy(step == 0 ? call.input + tables.source_start[chunk] * splits.row_bytes + skip
                                 : slot(peer, call.rank) + at,
                       call.output + tables.receive_start[chunk] * splits.row_bytes + skip, bytes,
                       Reuse::later);
          });
    }
  };
  return stream_through_staging(session, longest,
                                share < call.common.piece_bytes ? share : call.common.piece_bytes,
                                pack, unpack);
}

template <class M>
SYMMEM_INLINE bool move_splits_staged(const M& machine, const Call& call, const Remote& remote) {
  return run_collective(machine, call, remote,
                        [](auto& session) { return move_splits_through_staging(session); });
}

template <class M>
SYMMEM_INLINE bool move_splits_direct(const M& machine, const Call& call, const Remote& remote) {
  const auto direct = [&](Session<M>& session) {
    const Splits& splits = call.as<Tokens>().splits;
    const SplitTables& tables = tables_in(call, call.lane);
    const int count = splits.chunks * call.world_size;
    const std::size_t total = tables.receive_before[count] * splits.row_bytes;
    const std::size_t share = share_of(machine, total);
    for_each_part(
        machine, tables.receive_before, 0, count, splits.row_bytes,
        Piece(machine.block() * share, share, total),
        [&](const auto& group, int chunk, std::size_t skip, std::size_t, std::size_t bytes) {
          const std::byte* input = session.inputs()[chunk / splits.chunks];
          group.copy(input + tables.source_start[chunk] * splits.row_bytes + skip,
                     call.output + tables.receive_start[chunk] * splits.row_bytes + skip, bytes,
                     Reuse::later);
        });
    return session.barrier(Announces::end_of_reads);
  };
  return run_direct<Exchange::inputs>(machine, call, remote, direct, [](auto& session) {
    session.machine.note_fallback();
    return session.agreed() && move_splits_through_staging(session);
  });
}

// clang-format off
#define SYMMEM_PROTOCOLS_all_to_all_v(X) \
  X(plan_splits, kBulkThreads, moving) \
  X(move_splits_direct, kBulkThreads, moving) \
  X(move_splits_staged, kBulkThreads, moving)
// clang-format on
SYMMEM_PROTOCOLS_all_to_all_v(SYMMEM_DECLARE_PROTOCOL)

}  // namespace symmem::detail
