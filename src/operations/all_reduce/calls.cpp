
#include <symmem/collectives.hpp>

#include "group/collective_call.hpp"
#include "group/hosts/shards.hpp"
#include "operations/all_reduce/plan.hpp"

namespace symmem {

namespace {

using namespace detail;

[[gnu::cold, gnu::noinline]] Algorithm all_reduce_across_hosts(CollectiveCall& call,
                                                               ConstArrayRef input, ArrayRef output,
                                                               ReduceOp op) {
  const Hosts& hosts = *call.group().hosts;
  SignatureFields fields{.type = input.type, .op = op, .count = input.count};
  if (const std::optional<SmallCall> small = small_reduction(hosts, input, output, op)) {
    return call.across_hosts(fields, nullptr, &*small);
  }
  const Algorithm asked = call.options().algorithm;
  const bool is_engines = (asked == Algorithm::automatic ? call.group().options.sum_algorithm
                                                         : asked) == Algorithm::engine &&
                          hosts.stream_engine != nullptr && is_model_float(input.type) &&
                          (op == ReduceOp::sum || op == ReduceOp::avg);
  if (is_engines) fields.algorithm = Algorithm::engine;
  return call.across_hosts(fields, [&](HostsCall& steps) {
    if (is_engines) return all_reduce_by_engine(steps, input, output, op);
    ShardTable::of_reduction(steps.topology(), input, output, op).move(steps);
  });
}

}  // namespace

// In one piece, since every nanosecond counts.
[[gnu::flatten]] Algorithm all_reduce(const Group& group, const ConstArrayRef& input,
                                      const ArrayRef& output, ReduceOp op, const Options& options) {
  return CollectiveCall::run(group, Operation::all_reduce, options, [&](CollectiveCall& call) {
    const Operand from = call.locate(input, "input");
    const Operand to = call.locate(output, "output");
    check_type(output.type, input.type, "output");
    check_count(output.count, input.count, "output");
    check_operator(op, input.type);
    check_same_or_apart(from, "input", to, "output");
    if (call.spans_hosts()) return all_reduce_across_hosts(call, input, output, op);

    const bool sums_floats = op == ReduceOp::sum && is_model_float(input.type);
    const Workload workload{
        .bytes = from.bytes,
        .symmetric_input = from.is_symmetric,
        .symmetric_output = to.is_symmetric,
        .multicast_input = sums_floats && from.suits_switch(from.bytes),
        .multicast_output = to.suits_switch(to.bytes),
        .overwrites_input = from.data == to.data,
        .sums_floats = sums_floats,
        .is_aligned_among_all = are_aligned_for_packets(from.data, to.data),
        .prefers_switch = sums_floats && is_open(options) &&
                          call.group().options.sum_algorithm == Algorithm::multicast &&
                          call.has_multicast()};
    const Plan plan = plan_all_reduce(call.geometry(), workload, options);
    call.work.input = from.data;
    call.work.output = to.data;
    call.work.multicast_input = from.multicast;
    call.work.multicast_output = workload.multicast_output ? to.multicast : nullptr;
    call.work.bytes = from.bytes;
    call.work.route = Route::among_all(from.bytes, workload.overwrites_input);
    const bool writes_peers = plan.algorithm == Algorithm::multicast
                                  ? workload.multicast_output
                                  : plan.algorithm == Algorithm::two_shot;
    return call.launch(
        {.type = input.type,
         .op = op,
         .count = input.count,
         .overwrites_input = plan.algorithm == Algorithm::one_shot && workload.overwrites_input,
         .input = from.location,
         .output = writes_peers ? to.location : kOrdinaryMemory},
        plan);
  });
}

}  // namespace symmem
