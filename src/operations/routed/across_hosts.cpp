#include "operations/routed/across_hosts.hpp"

#include <algorithm>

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
    return call.across_hosts(fields, nullptr, &*small);
  }
  const Topology& topology = call.group().topology;
  const auto goes = [&](int from, int to) {
    return request.only_sender.value_or(from) == from && request.only_receiver.value_or(to) == to;
  };
  ShardTable table{fields.type, fields.type, request.op, !request.op};
  if (request.operation == Operation::broadcast) {
    table = ShardTable::of_broadcast(topology, request.output.array, fields.root);
  } else if (request.op || request.operation == Operation::all_gather) {
    for (int rank = 0; rank < topology.size(); ++rank) {
      if (!goes(call.rank(), rank)) continue;
      table.shards.push_back({rank, rank, fields.count, input[rank], output[rank]});
    }
  } else {
    table = ShardTable::between_all(topology, input.first.bytes, [&](Direction way, int peer) {
      if (way == Direction::send)
        return goes(call.rank(), peer) ? input[peer] : std::vector<Rows>();
      return goes(peer, call.rank()) ? output[peer] : std::vector<Rows>();
    });
  }
  return call.across_hosts(fields, [&](HostsCall& hosts) { table.move(hosts); });
}

Algorithm gather_unevenly_across_hosts(CollectiveCall& call, const ConstArrayRef& input,
                                       const ArrayRef& output,
                                       std::span<const std::size_t> counts) {
  const std::size_t size = size_of(input.type);
  SignatureFields fields{.type = input.type, .shape = 1};
  ShardTable table{.input_type = input.type, .spreads = true};
  for (const std::size_t count : counts) {
    const auto rank = static_cast<int>(table.shards.size());
    const std::byte* place = static_cast<std::byte*>(output.data) + fields.count * size;
    table.shards.push_back(
        {rank, rank, count, {{input.data, count * size}}, {{place, count * size}}});
    fields.count += count;
    fields.shape = digest_of(fields.shape, count);
  }
  return call.across_hosts(fields, [&](HostsCall& hosts) { table.move(hosts); });
}

Algorithm reduce_tiles_across_hosts(CollectiveCall& call, SignatureFields fields,
                                    std::span<const Shard> tiles) {
  fields.shape = 1;
  for (const Shard& tile : tiles) {
    fields.shape = digest_of(fields.shape, tile.owner, tile.count, tile.input[0].row_bytes);
  }
  return call.across_hosts(fields, [&](HostsCall& hosts) {
    ShardTable table{fields.type, fields.type, fields.op};
    for (const Shard& tile : tiles) {
      if (std::ranges::count(table.shards, tile.owner, &Shard::owner) != 0) {
        table.move(hosts);
        table.shards.clear();
      }
      table.shards.push_back(tile);
    }
    table.move(hosts);
  });
}

}  // namespace symmem::detail
