// The two collectives whose every nanosecond counts.

#include <symmem/collectives.hpp>

#include "api/collective_call.hpp"
#include "api/hosts/operations.hpp"

namespace symmem {

using detail::CollectiveCall;
using detail::Operand;
using detail::Operation;

[[gnu::flatten]] Algorithm all_reduce(const Group& group, const ConstArrayRef& input,
                                      const ArrayRef& output, ReduceOp op, const Options& options) {
  return CollectiveCall::run(group, Operation::all_reduce, options, [&](CollectiveCall& call) {
    const Operand from = call.locate(input, "input");
    const Operand to = call.locate(output, "output");
    detail::check_type(output.type, input.type, "output");
    detail::check_count(output.count, input.count, "output");
    detail::check_operator(op, input.type);
    detail::check_same_or_apart(from, "input", to, "output");
    if (call.spans_hosts()) return detail::all_reduce_across_hosts(call, input, output, op);

    const bool switch_can_sum = op == ReduceOp::sum && detail::is_model_float(input.type);
    const detail::Workload workload{
        .bytes = from.bytes,
        .symmetric_input = from.is_symmetric,
        .symmetric_output = to.is_symmetric,
        .multicast_input = switch_can_sum && from.suits_switch(from.bytes),
        .multicast_output = to.suits_switch(to.bytes),
        .overwrites_input = from.data == to.data};
    const detail::Plan plan = detail::plan_all_reduce(call.geometry(), workload, options);
    const bool uses_switch = plan.algorithm == Algorithm::multicast;
    call.work.input = uses_switch ? from.multicast : from.data;
    call.work.output = uses_switch && workload.multicast_output ? to.multicast : to.data;
    call.work.bytes = from.bytes;
    call.work.route = {.input_step = 0,
                       .output_step = 0,
                       .sender = detail::kEveryRank,
                       .receiver = detail::kEveryRank,
                       .receives = true,
                       .is_shared = true,
                       .overwrites_input = workload.overwrites_input,
                       .row_bytes = from.bytes,
                       .input_pitch = 0,
                       .output_pitch = 0};
    call.remote.inputs = from.peers;
    call.remote.outputs = to.peers;
    return call.launch({.type = input.type,
                        .op = op,
                        .count = input.count,
                        .input = from.location,
                        .output = to.location},
                       plan);
  });
}

Algorithm barrier(const Group& group, const Options& options) {
  return CollectiveCall::run(group, Operation::barrier, options, [&](CollectiveCall& call) {
    if (call.spans_hosts()) return detail::barrier_across_hosts(call, {});
    const bool uses_switch = options.algorithm == Algorithm::multicast && call.has_multicast();
    return call.launch(
        {}, {uses_switch ? Algorithm::multicast : Algorithm::packet, detail::Protocol::meet});
  });
}

}  // namespace symmem
