// The calls with a fixed capacity, across hosts: the first half fills the outbox, each rank's part
// of which flows into that rank's workspace, and the second half finds all there.

#include <vector>

#include "group/hosts/flows.hpp"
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
  std::vector<Flow> flows;
  for (int step = 0; step < work.ranks.value; ++step) {
    const int peer = (work.rank + step) % work.ranks.value;
    for (const Direction direction : {Direction::send, Direction::receive}) {
      const std::byte* base = direction == Direction::send ? work.outbox : work.workspace;
      Flow& flow = flows.emplace_back(Flow{direction, peer, {}});
      for (const auto& [at, bytes] : arrays) {
        flow.parts.push_back(Rows::flat(base + at + peer * bytes, bytes));
      }
    }
  }
  std::size_t longest = 0;
  for (const Parts& array : arrays) longest += array.bytes;
  exchange_flows(hosts, flows, longest);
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
    // What has come from a host that failed meanwhile must not be used.
    hosts.finish();
    launch(Phase::receive);
  });
}

}  // namespace symmem::detail::moe
