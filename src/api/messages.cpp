#include <optional>

#include <symmem/collectives.hpp>

#include "api/collective_call.hpp"

namespace symmem {
namespace {

using detail::CollectiveCall;
using detail::Operand;
using detail::Operation;

detail::Signature signature_of(const ConstArrayRef& message) {
  return detail::pack({.operation = Operation::send, .type = message.type, .count = message.count});
}

void exchange(const Group& group, Operation operation, const ConstArrayRef& input,
              std::optional<int> to, const ConstArrayRef& output, std::optional<int> from,
              const Options& options) {
  CollectiveCall::run(group, operation, options, [&](CollectiveCall& call) {
    if (to) detail::check_rank(*to, call.ranks(), "rank");
    if (from) detail::check_rank(*from, call.ranks(), "rank");
    const Operand sent = call.locate(input, "input");
    const Operand received = call.locate(output, "output");
    detail::check_same_or_apart(sent, "input", received, "output");
    call.work.type = DataType::uint8;
    call.work.op = ReduceOp::sum;
    call.work.input = sent.data;
    call.work.output = received.data;
    call.work.bytes = sent.bytes;
    call.work.signature = signature_of(input);
    call.work.messages = {to.value_or(-1), from.value_or(-1), received.bytes, signature_of(output)};
    call.launch_messages(
        {Algorithm::staged, detail::Protocol::send_receive,
         detail::blocks_for(call.geometry(), call.work.layout.pipe_count, options)});
  });
}

}  // namespace

void send(const Group& group, ConstDataRef input, int to, const Options& options) {
  exchange(group, Operation::send, input, to, {}, std::nullopt, options);
}

void receive(const Group& group, DataRef output, int from, const Options& options) {
  exchange(group, Operation::receive, {}, std::nullopt, output, from, options);
}

void send_receive(const Group& group, ConstDataRef input, int to, DataRef output, int from,
                  const Options& options) {
  exchange(group, Operation::send_receive, input, to, output, from, options);
}

}  // namespace symmem
