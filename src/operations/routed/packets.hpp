#pragma once

#include <cstdint>
#include <type_traits>

#include "protocol/collective.hpp"
#include "protocol/ll_shards.hpp"

// A Route's shards through the mailbox, in one exchange. `kReduces` says whether a receiver reduces
// its shards, or lays them side by side.
namespace symmem::detail {

SYMMEM_INLINE int sender_count(const Call& call) {
  if (!call.route.receives) return 0;
  return call.route.sender == kEveryRank ? call.world_size : 1;
}

SYMMEM_INLINE int sender_at(const Call& call, int step) {
  return call.route.sender == kEveryRank ? peer_at(call, step) : call.route.sender;
}

SYMMEM_INLINE std::byte* output_for(const Call& call, int sender) {
  return call.output + static_cast<std::size_t>(sender) * call.route.output_step;
}

/// The two halves, in the CPU's cache lines.
template <class M, bool kReduces>
struct LineShards {
  SYMMEM_INLINE LineShards(const M&, const Call&) {}

  SYMMEM_INLINE void send(const Session<M>& session) const { M::Mailbox::send_shards(session); }

  SYMMEM_INLINE bool receive(const Session<M>& session) const {
    if (kReduces) return M::Mailbox::reduce_shards(session);
    const Call& call = session.call;
    bool ok = session.agreed();
    for (int step = 0; ok && step < sender_count(call); ++step) {
      const int sender = sender_at(call, step);
      ok = M::Mailbox::move_shard(session, sender, output_for(call, sender));
    }
    return ok;
  }
};

/// The same as packets.
template <class M, bool kReduces, class Form, int kRanks = kAnyRanks, bool kDeals = true>
struct PacketShards : LLShards<M, Form, kRanks, kDeals> {
  using LLShards<M, Form, kRanks, kDeals>::LLShards;

  SYMMEM_INLINE bool receive(const Session<M>& session) const {
    if constexpr (kReduces) {
      return this->reduce(session);
    } else {
      return this->move(session);
    }
  }
};

/// Calls `work(form)`. Sums of floats are marked, and all else is flagged.
template <bool kReduces, class M, class Work>
SYMMEM_INLINE bool with_form(const M& machine, Work work) {
  if constexpr (kReduces) {
    return machine.with_form(work);
  } else {
    return work(Flagged{});
  }
}

template <class Shards, class M>
SYMMEM_INLINE bool run_shards(const M& machine, const Call& call, const Remote& remote) {
  const Shards shards(machine, call);
  return run_with_payload(
      machine, call, remote, [&](const Session<M>& session) { shards.send(session); },
      [&](const Session<M>& session) { return shards.receive(session); });
}

template <bool kReduces, class M>
SYMMEM_INLINE bool run_packets(const M& machine, const Call& call, const Remote& remote) {
  if constexpr (!M::Mailbox::kFlagsPayloads) {
    return run_shards<LineShards<M, kReduces>>(machine, call, remote);
  } else {
    return with_form<kReduces>(machine, [&]<class Form>(Form) {
      return run_shards<PacketShards<M, kReduces, Form>>(machine, call, remote);
    });
  }
}

/// For calls that suit LLShards' code without loops: see plan_routed_packets(). They have kernels
/// of their own, whose registers nothing else claims.
template <bool kReduces, bool kDeals, class M>
SYMMEM_INLINE bool run_unrolled_packets(const M& machine, const Call& call, const Remote& remote) {
  if constexpr (!M::Mailbox::kFlagsPayloads) {
    return run_packets<kReduces>(machine, call, remote);
  } else {
    return with_form<kReduces>(machine, [&]<class Form>(Form) {
      if constexpr (M::kUnrolledRanks != 0) {
        if (can_unroll(machine, call, LLShards<M, Form>::covers_shard(machine, call))) {
          return run_unrolled(machine, call, remote, [&]<int kRanks>(Ranks<kRanks>, auto run) {
            machine.await_predecessor();
            return run(PacketShards<M, kReduces, Form, kRanks, kDeals>(machine, call));
          });
        }
      }
      return run_shards<PacketShards<M, kReduces, Form>>(machine, call, remote);
    });
  }
}

/// fall_back() for a route, with that staged form.
template <bool kReduces, class M, class Staged>
SYMMEM_INLINE bool fall_back_on_route(Session<M>& session, Staged staged) {
  const auto with = [&](auto shards) {
    return fall_back(
        session, [&](auto& own) { shards.send(own); },
        [&](auto& own) { return shards.receive(own); }, staged);
  };
  if constexpr (!M::Mailbox::kFlagsPayloads) {
    return with(LineShards<M, kReduces>(session.machine, session.call));
  } else {
    return with_form<kReduces>(session.machine, [&]<class Form>(Form) {
      return with(PacketShards<M, kReduces, Form>(session.machine, session.call));
    });
  }
}

}  // namespace symmem::detail
