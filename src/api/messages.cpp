#include <optional>

#include <symmem/collectives.hpp>

#include "api/collective_call.hpp"
#include "api/hosts/operations.hpp"

namespace symmem {
namespace {

using detail::CollectiveCall;
using detail::Operand;
using detail::Operation;

detail::Signature signature_of(const ConstArrayRef& message) {
  return detail::pack({.operation = Operation::send, .type = message.type, .count = message.count});
}

/// For peers on this host.
void launch_pair(CollectiveCall& call, const detail::MessagePair& pair) {
  call.work.type = DataType::uint8;
  call.work.op = ReduceOp::sum;
  call.work.input = static_cast<const std::byte*>(pair.input.data);
  call.work.output = static_cast<std::byte*>(const_cast<void*>(pair.output.data));
  call.work.bytes = pair.input.count * size_of(pair.input.type);
  call.work.signature = signature_of(pair.input);
  call.work.messages = {pair.to.value_or(-1), pair.from.value_or(-1),
                        pair.output.count * size_of(pair.output.type), signature_of(pair.output)};
  call.launch_messages(
      {Algorithm::staged, detail::Protocol::send_receive,
       detail::blocks_for(call.geometry(), call.work.layout.pipe_count, call.options())});
}

void exchange(const Group& group, Operation operation, const detail::MessagePair& pair,
              const Options& options) {
  CollectiveCall::run(group, operation, options, [&](CollectiveCall& call) {
    if (pair.to) detail::check_rank(*pair.to, call.ranks(), "rank");
    if (pair.from) detail::check_rank(*pair.from, call.ranks(), "rank");
    const Operand sent = call.locate(pair.input, "input");
    const Operand received = call.locate(pair.output, "output");
    detail::check_same_or_apart(sent, "input", received, "output");
    if (!call.spans_hosts()) return launch_pair(call, pair);
    Buffer<std::byte> kept;
    const detail::MessagePair rest = detail::pass_messages_across_hosts(call, pair, kept);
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
