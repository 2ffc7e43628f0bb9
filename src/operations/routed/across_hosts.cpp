#include "operations/routed/across_hosts.hpp"

#include <set>

#include "group/hosts/flows.hpp"
#include "support/digest.hpp"

namespace symmem::detail {

Algorithm route_across_hosts(CollectiveCall& call, const RoutedRequest& request,
                             SignatureFields fields, const Shards& input, const Shards& output) {
  const auto ranks = static_cast<int>(call.ranks());
  const auto sends = [&](int rank) { return request.only_sender.value_or(rank) == rank; };
  const auto receives = [&](int rank) { return request.only_receiver.value_or(rank) == rank; };
  return call.across_hosts(fields, [&](HostsCall& hosts) {
    if (request.operation == Operation::broadcast) {
      return hierarchical_broadcast(hosts, request.output.array, fields.root);
    }
    if (request.op || request.operation == Operation::all_gather) {
      Hierarchical plan{{}, fields.type, fields.type, request.op, !request.op};
      for (int rank = 0; rank < ranks; ++rank) {
        if (receives(rank)) plan.shards.push_back({rank, fields.count, input[rank], output[rank]});
      }
      return run_hierarchical(hosts, plan);
    }
    std::vector<Flow> flows;
    for (int step = 0; step < ranks; ++step) {
      const int peer = (call.rank() + step) % ranks;
      if (sends(call.rank()) && receives(peer)) {
        flows.push_back({Direction::send, peer, {input[peer]}});
      }
      if (receives(call.rank()) && sends(peer)) {
        flows.push_back({Direction::receive, peer, {output[peer]}});
      }
    }
    exchange_flows(hosts, flows, fields.count * size_of(fields.type));
  });
}

Algorithm reduce_tiles_across_hosts(CollectiveCall& call, SignatureFields fields,
                                    std::span<const Hierarchical::Shard> tiles) {
  fields.shape = 1;
  for (const Hierarchical::Shard& tile : tiles) {
    fields.shape = digest_of(fields.shape, tile.owner, tile.count, tile.input.row_bytes);
  }
  return call.across_hosts(fields, [&](HostsCall& hosts) {
    Hierarchical plan{{}, fields.type, fields.type, fields.op, false};
    std::set<int> owners;
    for (const Hierarchical::Shard& tile : tiles) {
      if (!owners.insert(tile.owner).second) {
        run_hierarchical(hosts, plan);
        plan.shards.clear();
        owners = {tile.owner};
      }
      plan.shards.push_back(tile);
    }
    run_hierarchical(hosts, plan);
  });
}

}  // namespace symmem::detail
