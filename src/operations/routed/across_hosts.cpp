#include "operations/routed/across_hosts.hpp"

#include <set>

#include "group/hosts/flows.hpp"
#include "support/digest.hpp"

namespace symmem::detail {
namespace {

/// The array is every sender's input, side by side unless they are reduced.
std::optional<SmallCall> small_route(const CollectiveCall& call, const RoutedRequest& request,
                                     const SignatureFields& fields) {
  if (!request.is_flat) return std::nullopt;
  const Hosts& hosts = *call.group().hosts;
  const auto rank = static_cast<std::uint32_t>(call.rank());
  const bool sends = request.only_sender.value_or(rank) == call.rank();
  const bool receives = request.only_receiver.value_or(rank) == call.rank() &&
                        !(sends && request.operation == Operation::broadcast);
  if (request.op) {
    ArrayRef output = request.output.array;
    output.count = receives ? fields.count : 0;
    output.type = fields.type;
    return small_reduction(hosts, request.input.array, output, *request.op,
                           request.input_axis ? rank * fields.count : 0);
  }
  const auto given = static_cast<std::uint32_t>(request.input_axis ? call.ranks() : 1);
  const auto taken = static_cast<std::uint32_t>(request.output_axis ? call.ranks() : 1);
  const std::size_t most = (hosts.letter_bytes - Letter::kPayloadAt) / given / taken;
  if (fields.count * size_of(fields.type) > most) return std::nullopt;
  const auto shard = static_cast<std::uint32_t>(fields.count * size_of(fields.type));
  const Parcel parcel{.bytes = taken * given * shard,
                      .given_at = request.output_axis ? rank * given * shard : 0,
                      .given_bytes = sends ? given * shard : 0,
                      .taken_at = request.input_axis ? rank * shard : 0,
                      .taken_bytes = receives ? shard : 0,
                      .taken_parts = taken,
                      .taken_pitch = given * shard};
  return SmallCall{parcel, DataType::uint8, ReduceOp::bit_or, request.input.array.data,
                   request.output.array.data};
}

}  // namespace

Algorithm route_across_hosts(CollectiveCall& call, const RoutedRequest& request,
                             SignatureFields fields, const Shards& input, const Shards& output) {
  if (const std::optional<SmallCall> small = small_route(call, request, fields)) {
    return call.across_hosts(
        fields, [](HostsCall&) {}, &*small);
  }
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

Algorithm gather_unevenly_across_hosts(CollectiveCall& call, const ConstArrayRef& input,
                                       const ArrayRef& output,
                                       std::span<const std::size_t> counts) {
  const std::size_t size = size_of(input.type);
  SignatureFields fields{.type = input.type, .shape = 1};
  Hierarchical plan{{}, input.type, input.type, std::nullopt, true};
  for (const std::size_t count : counts) {
    plan.shards.push_back(
        {static_cast<int>(plan.shards.size()), count, Rows::flat(input.data, count * size),
         Rows::flat(static_cast<std::byte*>(output.data) + fields.count * size, count * size)});
    fields.count += count;
    fields.shape = digest_of(fields.shape, count);
  }
  return call.across_hosts(fields, [&](HostsCall& hosts) { run_hierarchical(hosts, plan); });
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
