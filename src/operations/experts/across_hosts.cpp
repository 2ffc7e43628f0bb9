// The calls with a fixed capacity, across hosts: the first half fills the outbox, each rank's part
// of which flows into that rank's workspace, and the second half finds all there.

#include <vector>

#include "group/hosts/shards.hpp"
#include "operations/experts/exchange.hpp"

namespace symmem::detail::moe {
namespace {

/// An array with a part of `bytes` for each rank.
struct Parts {
  std::size_t at;
  std::size_t bytes;
};

std::vector<Parts> list_arrays(const ExpertWork& work, Operation operation, int blocks) {
  const bool dispatches = operation == Operation::dispatch;
  const std::size_t words =
      sizeof(std::int32_t) * work.capacity * (dispatches ? work.top_k.value : 1);
  std::vector<Parts> arrays = {{notes_of(work, dispatches ? Topic::tokens : Topic::results),
                                work.most_blocks * sizeof(Note)},
                               {work.routes_at, words}};
  if (work.weights_at != 0) arrays.push_back({work.weights_at, words});
  if (dispatches && work.order == Order::by_expert) {
    arrays.push_back({work.places_at, words});
    arrays.push_back({work.counts_at, sizeof(std::uint32_t) * blocks * work.experts});
  }
  for (const Cargo& cargo : std::span(work.cargo).first(work.cargo_count)) {
    arrays.push_back({cargo.at, std::size_t{cargo.row_bytes} * work.capacity});
  }
  return arrays;
}

void empty_outbox(HostsCall& hosts, const ExpertWork& work, const std::vector<Parts>& arrays) {
  const auto parts_of = [&](Direction direction, int peer) {
    const std::byte* base = direction == Direction::send ? work.outbox : work.workspace;
    std::vector<Rows> parts;
    parts.reserve(arrays.size());
    for (const auto& [at, bytes] : arrays) parts.push_back({base + at + peer * bytes, bytes});
    return parts;
  };
  // Every rank's shards have one length, which is found among this rank's.
  ShardTable::between_all(hosts.topology(), 0, parts_of).move(hosts);
}

}  // namespace

void launch_across_hosts(CollectiveCall& call, ExpertWork& work, const SignatureFields& fields,
                         const Plan& plan) {
  const Phase asked = work.phase;
  const auto launch = [&](Phase phase) {
    work.phase = phase;
    launch_half(call, fields, plan);
  };
  call.across_hosts(fields, [&](HostsCall& hosts) {
    if (asked != Phase::receive) launch(Phase::send);
    if (asked == Phase::send) return;
    empty_outbox(hosts, work, list_arrays(work, call.work.operation, plan.blocks));
    launch(Phase::receive);
  });
}

}  // namespace symmem::detail::moe
