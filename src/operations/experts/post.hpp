#pragma once

#include <cstddef>
#include <cstdint>

#include "operations/experts/work.hpp"
#include "protocol/collective.hpp"

namespace symmem::detail::moe {

/// A token of some rank, as a job of the block that it belongs to.
struct Slot {
  int rank;
  int token;
};

/// One block's part in one call of an expert exchange: where it writes and reads, its flags, and
/// the order of its two halves.
template <class M>
class ExpertPost {
 public:
  /// Relaxed: the exchange's previous call wrote it, and has ended.
  SYMMEM_INLINE ExpertPost(const M& on, const Call& planned, const Remote& remote)
      : machine(on),
        call(planned),
        remote_(remote),
        position_(machine.load_relaxed(&progress()[machine.block()].position)) {
    // What the Session starts with, which comes after the first look-ups.
    machine.prefetch(call.lane);
    machine.prefetch(reinterpret_cast<const std::byte*>(call.watch.fault_flags));
  }

  const M& machine;
  const Call& call;
  const ExpertWork& work = call.as<ExpertWork>();

  /// Where this rank writes for a receiver, and which part of each array there.
  [[nodiscard]] SYMMEM_INLINE std::byte* base_of(int receiver) const {
    return work.outbox != nullptr ? work.outbox : remote_.outputs[receiver];
  }
  [[nodiscard]] SYMMEM_INLINE int part_of(int receiver) const {
    return work.outbox != nullptr ? receiver : work.rank;
  }

  // An array at `at` has `count` elements for each sender.

  template <class T>
  [[nodiscard]] SYMMEM_INLINE T* to(int receiver, std::size_t at, int count) const {
    return reinterpret_cast<T*>(base_of(receiver) + at) + part_of(receiver) * count;
  }
  template <class T>
  [[nodiscard]] SYMMEM_INLINE const T* from(int sender, std::size_t at, int count) const {
    return reinterpret_cast<const T*>(work.workspace + at) + sender * count;
  }

  // The same for an array that each of a team's blocks has for itself.

  template <class T>
  [[nodiscard]] SYMMEM_INLINE T* routing_to(int receiver, std::size_t at, int count) const {
    return to<T>(receiver, at, count) + member() * work.ranks.value * count;
  }
  template <class T>
  [[nodiscard]] SYMMEM_INLINE const T* routing_from(int sender, std::size_t at, int count) const {
    return from<T>(member() * work.ranks.value + sender, at, count);
  }

  [[nodiscard]] SYMMEM_INLINE int team() const { return machine.block() >> work.slice_bits; }
  [[nodiscard]] SYMMEM_INLINE int member() const {
    return machine.block() - (team() << work.slice_bits);
  }
  [[nodiscard]] SYMMEM_INLINE Slice slice_of(const Cargo& cargo) const {
    constexpr std::uint32_t kLine = kLinePair;
    const std::uint32_t bytes = (((cargo.row_bytes - 1) / kLine >> work.slice_bits) + 1) * kLine;
    const auto within = [&](std::uint32_t at) {
      return at < cargo.row_bytes ? at : cargo.row_bytes;
    };
    return {within(member() * bytes), within((member() + 1) * bytes), cargo.is_aligned};
  }

  [[nodiscard]] SYMMEM_INLINE int row_of(Slot slot) const {
    return slot.rank * work.capacity + slot.token;
  }
  [[nodiscard]] SYMMEM_INLINE const std::byte* row_from(Slot slot, const Cargo& cargo) const {
    return row_at(work.workspace + cargo.at, row_of(slot), cargo);
  }
  /// A rank's room for entries: a token has one for each choice.
  [[nodiscard]] SYMMEM_INLINE int most_entries() const { return work.capacity * work.top_k.value; }

  /// How many of the first `tokens` are this block's, and which.
  [[nodiscard]] SYMMEM_INLINE int own_tokens(int tokens) const {
    return work.teams.divide(tokens + work.teams.value - 1 - team());
  }
  [[nodiscard]] SYMMEM_INLINE int token_of(int job) const {
    return job * work.teams.value + team();
  }
  [[nodiscard]] SYMMEM_INLINE int entry_of(int own) const {
    return token_of(work.top_k.divide(own)) * work.top_k.value + work.top_k.remainder(own);
  }
  /// For jobs that go through all ranks' tokens. Ranks start with different peers.
  [[nodiscard]] SYMMEM_INLINE Slot slot_of(int job) const {
    const int rank = work.rank + work.ranks.remainder(job);
    return {rank < work.ranks.value ? rank : rank - work.ranks.value,
            token_of(work.ranks.divide(job))};
  }

  /// After hear().
  [[nodiscard]] SYMMEM_INLINE const Note& note_from(int sender, Topic topic) const {
    return from<Note>(sender, notes_of(work, topic), work.most_blocks)[machine.block()];
  }
  [[nodiscard]] SYMMEM_INLINE int most_tokens(Topic topic) const {
    // Looking at a few tokens too many is quicker than finding out.
    if (own_tokens(work.capacity) * work.ranks.value * work.top_k.value <= machine.threads()) {
      return work.capacity;
    }
    std::int64_t most = 0;
    for (int sender = 0; sender < work.ranks.value; ++sender) {
      const std::int64_t tokens = note_from(sender, topic).tokens;
      if (tokens > most) most = tokens;
    }
    return static_cast<int>(most);
  }

  /// Announces what the block has sent. Unless every thread found its part sound, all ranks fail
  /// with the error that `explain()` finds.
  template <class Explain>
  SYMMEM_INLINE void announce(Topic topic, bool is_sound, Explain explain) const {
    is_sound = machine.sync_all(is_sound);
    SYMMEM_NO_UNROLL
    for (int peer = machine.thread(); peer < work.ranks.value; peer += machine.threads()) {
      Note& note = to<Note>(peer, notes_of(work, topic), work.most_blocks)[machine.block()];
      note.tokens = work.tokens;
      note.room = work.room;
      if (!is_sound) [[unlikely]]
        note.error = explain();
      // Release: covers the whole block's accesses, which the sync has gathered.
      machine.store_release(&note.flag, 2 * epoch() + (is_sound ? 0 : 1));
    }
  }

  /// This thread's share of the wait for all ranks' announcements.
  [[nodiscard]] SYMMEM_INLINE bool hear(const Session<M>& session, Topic topic) const {
    bool ok = true;
    SYMMEM_NO_UNROLL
    for (int peer = machine.thread(); ok && peer < work.ranks.value; peer += machine.threads()) {
      const Note& note = note_from(peer, topic);
      std::uint64_t flag = 0;
      const auto has_come = [&] {
        flag = machine.load_acquire(&note.flag);  // Acquire: pairs with the release in announce().
        return flag / 2 == epoch();
      };
      // Across hosts this rank has fetched the notes itself.
      ok = session.wait(work.outbox == nullptr ? peer : call.rank, has_come);
      if (ok && flag % 2 != 0) [[unlikely]] {
        report_count_error(machine, call, peer, note.error);
        ok = false;
      }
    }
    return ok;
  }

  /// Runs the halves that the call's Phase asks for. `sent` is the Stage after the first, which
  /// announces the `topic`.
  ///
  /// A rank that has received a combine knows that all have started it, and so are done with the
  /// dispatch before; and likewise the other way round. So while the two alternate, a rank sends at
  /// once, and compares signatures while its rows travel. Otherwise the signatures come first.
  template <class Send, class Receive>
  SYMMEM_INLINE bool run(Stage sent, Topic topic, Send send, Receive receive) const {
    const auto received = static_cast<Stage>(static_cast<int>(sent) + 1);
    const auto may_send_at_once = [&] { return stage() != received && !is_half_done(); };
    if (work.phase == Phase::send) [[unlikely]] {
      const auto is_healthy = [&] { return device::detail::may_publish(machine, call.watch); };
      if (machine.read_once(is_healthy) && may_send_at_once()) {
        send();
        advance(sent);
        return true;
      }
    }
    const auto first = [&](const Session<M>& session) {
      const bool has_failed = machine.read_once([&] { return session.failed_before(); });
      if (work.phase == Phase::both && !has_failed && may_send_at_once()) send();
    };
    const auto then = [&](const Session<M>& session) {
      const bool receives = work.phase != Phase::send;
      if (stage() == received && work.phase != Phase::receive) [[unlikely]] {
        if (!session.agreed()) return false;
        send();
      }
      // The first threads wait for the flags while the last still wait for the signatures.
      const bool ok = session.heard_agreement && !session.failed_before() && is_in_order(sent) &&
                      (!receives || hear(session, topic));
      if (!session.agreed(ok)) return false;
      // The block has heard from its counterparts, or waits for none.
      machine.let_successor_start();
      advance(receives ? received : sent);
      return !receives || receive(session);
    };
    return run_with_payload<Exchange::barrier>(machine, call, remote_, first, then);
  }

 private:
  [[nodiscard]] SYMMEM_INLINE BlockProgress* progress() const {
    return reinterpret_cast<BlockProgress*>(work.workspace);
  }

  [[nodiscard]] SYMMEM_INLINE Stage stage() const {
    return static_cast<Stage>(position_ % (1 << BlockProgress::kStageBits));
  }
  [[nodiscard]] SYMMEM_INLINE std::uint64_t epoch() const {
    return (position_ >> BlockProgress::kStageBits) + (work.phase == Phase::receive ? 0 : 1);
  }
  [[nodiscard]] SYMMEM_INLINE bool is_half_done() const {
    return stage() == Stage::dispatch_sent || stage() == Stage::combine_sent;
  }

  /// Reports it if not. Graphs can be replayed in any order, so the host cannot tell.
  [[nodiscard]] SYMMEM_INLINE bool is_in_order(Stage sent) const {
    const bool receives = work.phase == Phase::receive;
    if (receives ? stage() == sent && progress()[machine.block()].digest == work.digest
                 : !is_half_done()) [[likely]] {
      return true;
    }
    report_count_error(
        machine, call, work.rank,
        {receives ? CountError::Kind::not_sent : CountError::Kind::not_received, 0, 0, 0});
    return false;
  }

  /// Also for the blocks that this grid lacks. All threads have read it: they have met since.
  SYMMEM_INLINE void advance(Stage reached) const {
    const int from_last = machine.threads() - 1 - machine.thread();
    SYMMEM_NO_UNROLL
    for (int block = from_last * machine.blocks() + machine.block(); block < work.most_blocks;
         block += machine.threads() * machine.blocks()) {
      machine.store_relaxed(&progress()[block].position,
                            epoch() << BlockProgress::kStageBits | static_cast<int>(reached));
      progress()[block].digest = work.digest;
    }
  }

  const Remote& remote_;
  std::uint64_t position_;
};

}  // namespace symmem::detail::moe
