#pragma once

#include <cstddef>

#include "protocol/collective.hpp"
#include "protocol/multicast.hpp"

// All-reduce, reduce and broadcast in two shots. The data is cut into slices, whose owners take
// them from the senders and pass the results on. `kReduces` is false for a broadcast.
namespace symmem::detail {

/// A root owns no slice, so that its link carries the data only once.
SYMMEM_INLINE int owner_count(int ranks, bool is_rooted) {
  return is_rooted && ranks > 1 ? ranks - 1 : ranks;
}

template <bool kReduces>
class Slices {
 public:
  SYMMEM_INLINE explicit Slices(const Call& call)
      : call_(call),
        root_(kReduces ? call.route.receiver : call.route.sender),
        count_(owner_count(call.world_size, root_ != kEveryRank)),
        skipped_(count_ < call.world_size ? root_ : call.world_size) {}

  [[nodiscard]] SYMMEM_INLINE int count() const { return count_; }
  [[nodiscard]] SYMMEM_INLINE bool is_owner(int rank) const { return rank != skipped_; }
  [[nodiscard]] SYMMEM_INLINE int slice_of(int rank) const { return rank - (rank > skipped_); }

  /// Passes the owner's slice from `source(sender)` to `destination(receiver)`.
  template <class Group, class Source, class Destination>
  SYMMEM_INLINE void pass_on(const Group& group, Source source, Destination destination,
                             std::size_t bytes, Reuse reuse) const {
    if constexpr (kReduces) {
      const bool to_all = root_ == kEveryRank;
      group.reduce(
          source, call_.world_size, [&](int rank) { return destination(to_all ? rank : root_); },
          to_all ? call_.world_size : 1, bytes, reuse);
    } else {
      group.fan_out(
          source(root_), [&](int slice) { return destination(slice + (slice >= skipped_)); },
          count_, bytes, reuse);
    }
  }

 private:
  const Call& call_;
  int root_;
  int count_;
  int skipped_;
};

/// On the operands where they lie. Only its owner touches a slice, so it works in place.
template <bool kReduces, class M>
SYMMEM_INLINE bool two_shot_in_place(Session<M>& session) {
  const Call& call = session.call;
  const Slices<kReduces> slices(call);
  const int slice = session.machine.block() * slices.count() + slices.slice_of(call.rank);
  const Piece piece(call, slice * call.piece_bytes);
  slices.pass_on(
      session.machine,
      [&](int rank) -> const std::byte* { return session.inputs()[rank] + piece.begin; },
      [&](int rank) { return session.outputs()[rank] + piece.begin; },
      slices.is_owner(call.rank) ? piece.bytes : 0,
      kReduces&& call.input == call.output ? Reuse::soon : Reuse::later);
  return session.barrier() && session.nobody_withdrew();
}

/// For two_shot_by_pushing().
inline constexpr int kPipelineAreas = 4;

/// Through the staging area, between GPUs, where only stores cross a link. In each step one round
/// is dealt out, the round before is passed on, and the one before that is collected, so that a
/// root and the owners use their links at once.
///
/// Slices and results each alternate between two areas. One is read in the step after it was
/// written, and written again in the next, with a barrier between any two steps.
template <bool kReduces, class M>
SYMMEM_INLINE bool two_shot_by_pushing(Session<M>& session) {
  const M& machine = session.machine;
  const Call& call = session.call;
  const Slices<kReduces> slices(call);
  const std::size_t piece_bytes = call.common.piece_bytes;
  const std::size_t stretch = slices.count() * piece_bytes;
  const std::size_t round_bytes = call.common.blocks * stretch;
  const int peers = call.world_size - 1;
  const bool is_owner = slices.is_owner(call.rank);
  const auto slot = [&](int rank, int area, int writer) {
    const int index = (area * call.common.blocks + machine.block()) * call.world_size + writer;
    return session.lanes[rank] + call.layout.staging + index * piece_bytes;
  };
  // A round before the first starts far past the end, and is empty too.
  std::size_t start = machine.block() * stretch;
  const auto piece_of = [&](int owner, std::size_t rounds_ago) {
    const std::size_t first = start - rounds_ago * round_bytes;
    return Piece(first + slices.slice_of(owner) * piece_bytes, piece_bytes, call.bytes);
  };
  int side = 0;
  const auto deal = [&](const auto& group, int owner) {
    if (!slices.is_owner(owner) || (!kReduces && is_owner)) return;
    const Piece piece = piece_of(owner, 0);
    group.copy(call.input + piece.begin, slot(owner, side, call.rank), piece.bytes, Reuse::soon);
  };
  // In a part for each rank, so that a part of a sum loads as much as a copy does.
  const std::size_t part_bytes = (piece_bytes / kLinePair + peers) / call.world_size * kLinePair;
  const auto pass_on = [&](const auto& group, int number) {
    const Piece own = piece_of(call.rank, 1);
    const Piece part(number * part_bytes, part_bytes, own.bytes);
    if (!is_owner || part.bytes == 0) return;
    slices.pass_on(
        group,
        [&](int rank) -> const std::byte* {
          return (rank == call.rank ? call.input + own.begin : slot(call.rank, side ^ 1, rank)) +
                 part.begin;
        },
        [&](int rank) {
          return (rank == call.rank ? call.output + own.begin : slot(rank, 2 + side, call.rank)) +
                 part.begin;
        },
        part.bytes, Reuse::soon);
  };
  const auto collect = [&](const auto& group, int owner) {
    if (!slices.is_owner(owner) || !(kReduces ? call.route.receives : is_owner)) return;
    const Piece piece = piece_of(owner, 2);
    group.copy(slot(call.rank, 3 - side, owner), call.output + piece.begin, piece.bytes,
               Reuse::later);
  };
  for (;; side ^= 1, start += round_bytes) {
    machine.share_out(3 * peers + 1, piece_bytes, [&](const auto& group, std::size_t number) {
      const auto item = static_cast<int>(number);
      if (item < peers) return deal(group, peer_at(call, item + 1));
      if (item <= 2 * peers) return pass_on(group, item - peers);
      collect(group, peer_at(call, item - 2 * peers));
    });
    if (start >= call.bytes + round_bytes) return true;
    if (!session.barrier()) return false;
  }
}

/// An all-reduce through the staging area, in one memory. A rank's area mirrors a chunk: the peers'
/// slices hold its input, and its own slice its result. Each is overwritten only after a barrier
/// that its readers reach once they are done, so one area is enough.
///
/// Between private caches the result replaces the peers' inputs instead. A line then changes hands
/// twice a round, and no writer has to take it from its readers first, which halves the time.
template <class M>
SYMMEM_INLINE bool two_shot_in_one_memory(Session<M>& session) {
  const M& machine = session.machine;
  const Call& call = session.call;
  const CommonPlan& plan = call.common;
  const std::size_t stretch = call.world_size * plan.piece_bytes;
  const auto staged = [&](int rank, int owner) {
    return session.lanes[rank] + call.layout.staging + machine.block() * stretch +
           owner * plan.piece_bytes;
  };
  for (std::size_t round = 0; round < call.bytes; round += plan.blocks * stretch) {
    const std::size_t start = stretch_start(machine, plan.blocks, stretch, round, call.bytes);
    const auto piece_of = [&](int owner) {
      return Piece(start + owner * plan.piece_bytes, plan.piece_bytes, call.bytes);
    };
    const auto for_peers = [&](auto work) {
      machine.share_out(call.world_size - 1, plan.piece_bytes,
                        [&](const auto& group, std::size_t step) {
                          const int owner = peer_at(call, static_cast<int>(step) + 1);
                          work(group, owner, piece_of(owner));
                        });
    };
    for_peers([&](const auto& group, int owner, const Piece& piece) {
      group.copy(call.input + piece.begin, staged(call.rank, owner), piece.bytes, Reuse::soon);
    });
    if (!session.barrier()) return false;

    const Piece own = piece_of(call.rank);
    machine.reduce(
        [&](int rank) -> const std::byte* {
          return rank == call.rank ? call.input + own.begin : staged(rank, call.rank);
        },
        call.world_size,
        [&](int which) {
          if (which == (M::kPrivateCaches ? call.rank : 1)) return call.output + own.begin;
          return staged(M::kPrivateCaches ? which : call.rank, call.rank);
        },
        M::kPrivateCaches ? call.world_size : 2, own.bytes, Reuse::soon);
    if (!session.barrier()) return false;

    const bool is_cached = M::kPrivateCaches && call.input == call.output;
    for_peers([&](const auto& group, int owner, const Piece& piece) {
      group.copy(staged(M::kPrivateCaches ? call.rank : owner, owner), call.output + piece.begin,
                 piece.bytes, is_cached ? Reuse::soon : Reuse::later);
    });
  }
  return true;
}

/// An all-reduce through the staging area, which mirrors a chunk, and the switch. A slice's last
/// vector may take in bytes past the end, which nobody keeps.
template <class M>
SYMMEM_INLINE bool two_shot_in_switch(Session<M>& session) {
  const M& machine = session.machine;
  const Call& call = session.call;
  const CommonPlan& plan = call.common;
  const std::size_t stretch = call.world_size * plan.piece_bytes;
  const std::size_t mirror = call.layout.staging + machine.block() * stretch;
  for (std::size_t start = machine.block() * stretch; start < call.bytes;
       start += plan.blocks * stretch) {
    const Piece chunk(start, stretch, call.bytes);
    machine.copy(call.input + start, call.lane + mirror, chunk.bytes, Reuse::soon);
    if (!session.barrier()) return false;
    const Piece own(call.rank * plan.piece_bytes, plan.piece_bytes,
                    (chunk.bytes + sizeof(Packet) - 1) & -sizeof(Packet));
    std::byte* slice = call.multicast_lane + mirror + own.begin;
    if (!through_switch(session,
                        [&] { machine.multicast_sum(call.type, slice, slice, own.bytes, true); })) {
      return false;
    }
    machine.copy(call.lane + mirror, call.output + start, chunk.bytes, Reuse::later);
    machine.sync();  // The next chunk replaces what other threads have read.
  }
  return true;
}

}  // namespace symmem::detail
