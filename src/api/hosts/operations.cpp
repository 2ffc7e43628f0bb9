#include "api/hosts/operations.hpp"

#include <set>

#include <symmem/collectives.hpp>

#include "api/collective_call.hpp"
#include "support/digest.hpp"

namespace symmem::detail {

Algorithm barrier_across_hosts(CollectiveCall& call, const SignatureFields& fields) {
  return call.across_hosts(fields, [](HostsCall&) {});
}

Algorithm all_reduce_across_hosts(CollectiveCall& call, ConstArrayRef input, ArrayRef output,
                                  ReduceOp op) {
  return call.across_hosts({.type = input.type, .op = op, .count = input.count},
                           [&](HostsCall& hosts) { relay_all_reduce(hosts, input, output, op); });
}

Algorithm route_across_hosts(CollectiveCall& call, const RoutedRequest& request,
                             SignatureFields fields, const Blocks& input, const Blocks& output) {
  const auto ranks = static_cast<int>(call.ranks());
  const auto sends = [&](int rank) { return request.only_sender.value_or(rank) == rank; };
  const auto receives = [&](int rank) { return request.only_receiver.value_or(rank) == rank; };
  return call.across_hosts(fields, [&](HostsCall& hosts) {
    if (request.operation == Operation::broadcast) {
      return relay_broadcast(hosts, request.output.array, fields.root);
    }
    if (request.op || request.operation == Operation::all_gather) {
      Relay relay{{}, fields.type, fields.type, request.op, !request.op};
      for (int rank = 0; rank < ranks; ++rank) {
        if (receives(rank)) relay.blocks.push_back({rank, fields.count, input[rank], output[rank]});
      }
      return run_relay(hosts, relay);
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
                                    std::span<const Relay::Block> tiles) {
  fields.shape = 1;
  for (const Relay::Block& tile : tiles) {
    fields.shape = digest_of(fields.shape, tile.owner, tile.count, tile.input.row_bytes);
  }
  return call.across_hosts(fields, [&](HostsCall& hosts) {
    Relay relay{{}, fields.type, fields.type, fields.op, false};
    std::set<int> owners;
    for (const Relay::Block& tile : tiles) {
      if (!owners.insert(tile.owner).second) {
        run_relay(hosts, relay);
        relay.blocks.clear();
        owners = {tile.owner};
      }
      relay.blocks.push_back(tile);
    }
    run_relay(hosts, relay);
  });
}

// The sums stay in float32, and each rank then norms them alone.
Algorithm norm_across_hosts(CollectiveCall& call, ConstArrayRef input, ArrayRef output,
                            const RmsNorm& norm) {
  const SignatureFields fields{
      .type = input.type, .count = input.count, .shape = digest_of(1, norm.weight.count)};
  return call.across_hosts(fields, [&](HostsCall& hosts) {
    if (input.count == 0) return;
    const Group& solo = hosts.solo();
    Stream stream = hosts.options().stream;
    const auto widened = [&](const ConstArrayRef& array, std::size_t count) {
      const Buffer<float> wide = solo.allocate<float>(count, stream);
      hosts.convert(static_cast<const std::byte*>(array.data), array.type,
                    wide.as<std::byte>().data(), {DataType::float32, 1}, array.count);
      return wide;
    };
    const auto round_into = [&](const ArrayRef& array, const Buffer<float>& wide) {
      hosts.convert(wide.as<std::byte>().data(), DataType::float32,
                    static_cast<std::byte*>(array.data), {input.type, 1}, array.count);
    };
    const Buffer<float> sums = solo.allocate<float>(input.count, stream);
    relay_all_reduce(hosts, input, sums, ReduceOp::sum);

    const Buffer<float> weight = widened(norm.weight, norm.weight.count);
    const Buffer<float> residual = widened(norm.residual, input.count);
    RmsNorm wide = norm;
    wide.weight = weight;
    if (norm.residual.count != 0) wide.residual = residual;
    if (norm.residual_output.count != 0) wide.residual_output = residual;
    all_reduce_rms_norm(solo, sums, sums, wide, {.stream = stream});
    round_into(output, sums);
    round_into(norm.residual_output, residual);
  });
}

MessagePair pass_messages_across_hosts(CollectiveCall& call, MessagePair pair,
                                       Buffer<std::byte>& kept) {
  MessagePair rest = pair;
  call.across_hosts([&](HostsCall& hosts) {
    const Topology& topology = hosts.topology();
    const auto statement_of = [&](const ConstArrayRef& array) {
      return hosts.state({.operation = Operation::send, .type = array.type, .count = array.count});
    };
    const auto rows_of = [](const ConstArrayRef& array) {
      return Rows::flat(array.data, array.count * size_of(array.type));
    };
    const Statement sent = statement_of(pair.input);
    const Statement expected = statement_of(pair.output);
    Statement arrived = expected;
    std::vector<Flow> statements;
    std::vector<Flow> data;
    const auto add = [&](Direction direction, std::optional<int>& peer, const Statement& statement,
                         const ConstArrayRef& array) {
      if (!peer) return;
      if (topology.is_near(*peer)) {
        peer = topology.place_of(*peer);
        return;
      }
      statements.push_back({direction, *peer, {Rows::flat(&statement, sizeof(statement))}});
      data.push_back({direction, *peer, {rows_of(array)}});
      peer.reset();
    };
    add(Direction::send, rest.to, sent, pair.input);
    add(Direction::receive, rest.from, arrived, pair.output);

    const Rows input = rows_of(pair.input);
    if (rest.to && !data.empty() && input.bytes != 0 && input.data == pair.output.data) {
      kept = hosts.solo().allocate<std::byte>(input.bytes, hosts.options().stream);
      hosts.copy(input.data, kept.data(), input.bytes);
      rest.input.data = kept.data();
    }
    pass_flows(hosts, statements, 1);
    if (const auto error = compare_statements(topology, expected, arrived)) throw Error(*error);
    pass_flows(hosts, data, 1);
  });
  if (!rest.to) rest.input = {};
  if (!rest.from) rest.output = {};
  return rest;
}

void conclude_across_hosts(GroupState& group, Duration timeout, std::string_view step,
                           const std::optional<Error>& failure) {
  std::optional<Error> verdict;
  try {
    // The vote would wait for the same rank all over again.
    if (failure && failure->code() >= ErrorCode::timeout && failure->code() <= ErrorCode::aborted) {
      throw Error(*failure);
    }
    HostsCall call(group, set_up_options(group, timeout), Traffic::collective);
    std::uint64_t unused = 0;
    verdict = call.vote(call.state({}, step), failure, unused);
  } catch (const Error& error) {
    group.supervisor->fail(error);
    group.supervisor->check("");
  }
  if (verdict) throw Error(*verdict);
}

}  // namespace symmem::detail
