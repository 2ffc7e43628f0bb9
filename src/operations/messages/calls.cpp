#include <optional>

#include <symmem/collectives.hpp>

#include "group/collective_call.hpp"
#include "group/hosts/flows.hpp"
#include "operations/messages/protocol.hpp"

namespace symmem {
namespace {

using namespace detail;

/// The two halves of a send_receive; a half is absent if it has no rank.
struct MessagePair {
  ConstArrayRef input;
  std::optional<int> to;
  ConstArrayRef output;
  std::optional<int> from;
};

/// Completes the halves whose peers are on other hosts, and returns the rest, with places for
/// ranks. Its input may now be a copy, which `kept` then holds.
[[gnu::cold]] MessagePair pass_messages_across_hosts(CollectiveCall& call, MessagePair pair,
                                                     Buffer<std::byte>& kept) {
  MessagePair rest = pair;
  call.across_hosts([&](HostsCall& hosts) {
    const Topology& topology = hosts.topology();
    const auto signature_of_message = [&](const ConstArrayRef& array) {
      return hosts.state({.operation = Operation::send, .type = array.type, .count = array.count});
    };
    const auto rows_of = [](const ConstArrayRef& array) {
      return Rows::flat(array.data, array.count * size_of(array.type));
    };
    const RankSignature sent = signature_of_message(pair.input);
    const RankSignature expected = signature_of_message(pair.output);
    RankSignature arrived = expected;
    std::vector<Flow> signatures;
    std::vector<Flow> data;
    const auto add = [&](Direction direction, std::optional<int>& peer,
                         const RankSignature& signature, const ConstArrayRef& array) {
      if (!peer) return;
      if (topology.is_near(*peer)) {
        peer = topology.place_of(*peer);
        return;
      }
      signatures.push_back({direction, *peer, {Rows::flat(&signature, sizeof(signature))}});
      data.push_back({direction, *peer, {rows_of(array)}});
      peer.reset();
    };
    add(Direction::send, rest.to, sent, pair.input);
    add(Direction::receive, rest.from, arrived, pair.output);

    const Rows input = rows_of(pair.input);
    if (rest.to && !data.empty() && input.bytes != 0 && input.data == pair.output.data) {
      kept = hosts.self_group().allocate<std::byte>(input.bytes, hosts.options().stream);
      hosts.copy(input.data, kept.data(), input.bytes);
      rest.input.data = kept.data();
    }
    pass_flows(hosts, signatures, 1);
    if (const auto error = compare_signatures(topology, expected, arrived)) throw Error(*error);
    pass_flows(hosts, data, 1);
  });
  if (!rest.to) rest.input = {};
  if (!rest.from) rest.output = {};
  return rest;
}

Signature signature_of(const ConstArrayRef& message) {
  return pack({.operation = Operation::send, .type = message.type, .count = message.count});
}

/// For peers on this host.
void launch_pair(CollectiveCall& call, const MessagePair& pair) {
  call.work.type = DataType::uint8;
  call.work.op = ReduceOp::sum;
  call.work.input = static_cast<const std::byte*>(pair.input.data);
  call.work.output = static_cast<std::byte*>(const_cast<void*>(pair.output.data));
  call.work.bytes = pair.input.count * size_of(pair.input.type);
  call.work.signature = signature_of(pair.input);
  call.work.set(Messages{pair.to.value_or(-1), pair.from.value_or(-1),
                         pair.output.count * size_of(pair.output.type), signature_of(pair.output)});
  call.launch_for_pair(pair.from.value_or(pair.to.value_or(-1)),
                       pair.from ? pair.output.count * size_of(pair.output.type) : call.work.bytes,
                       {Algorithm::staged, &protocols::send_receive,
                        blocks_for(call.geometry(), call.work.layout.fifo_count, call.options())});
}

void exchange(const Group& group, Operation operation, const MessagePair& pair,
              const Options& options) {
  CollectiveCall::run(group, operation, options, [&](CollectiveCall& call) {
    if (pair.to) check_rank(*pair.to, call.ranks(), "rank");
    if (pair.from) check_rank(*pair.from, call.ranks(), "rank");
    const Operand sent = call.locate(pair.input, "input");
    const Operand received = call.locate(pair.output, "output");
    check_same_or_apart(sent, "input", received, "output");
    if (!call.spans_hosts()) return launch_pair(call, pair);
    Buffer<std::byte> kept;
    const MessagePair rest = pass_messages_across_hosts(call, pair, kept);
    if (rest.to || rest.from) launch_pair(call, rest);
  });
}

}  // namespace

void send(const Group& group, ConstDataRef input, int to, const Options& options) {
  exchange(group, Operation::send, {input, to, {}, std::nullopt}, options);
}

void receive(const Group& group, DataRef output, int from, const Options& options) {
  exchange(group, Operation::receive, {{}, std::nullopt, output, from}, options);
}

void send_receive(const Group& group, ConstDataRef input, int to, DataRef output, int from,
                  const Options& options) {
  exchange(group, Operation::send_receive, {input, to, output, from}, options);
}

}  // namespace symmem
