#include "cli/bench/benchmark.hpp"

#include <algorithm>

#include <symmem/collectives.hpp>

#include "cli/bench/host_timing.hpp"
#include "cli/bench/workload.hpp"

namespace symmem::cli {

Benchmark::Benchmark(const BenchRequest& request, const Placement& placement, const Group& group,
                     const HostGroup& host_group)
    : request_(request), group_(group), host_group_(host_group), context_(group) {
  const std::size_t capacity = std::max(std::ranges::max(request.sizes), size_of(request.type));
  first_ = allocate(capacity);
  second_ = allocate(capacity);
  if (selftest::has_graphs(group)) {
    graph_timer_.emplace(context_, host_group,
                         placement.is_time_sliced() ? kTimeSlicedRanks : kConcurrentRanks);
  }
}

Measurement Benchmark::measure(std::size_t bytes) {
  const Operation& operation = *request_.operation;
  const Workload workload(request_, context_, bytes, first_, request_.in_place ? first_ : second_);
  const Operands operands = workload.operands();
  std::optional<Algorithm> algorithm;
  const auto call = [&] { algorithm = operation.call(group_, operands); };

  Measurement result = {.bytes = workload.bytes(),
                        .bus_factor = operation.bus_factor(group_.size())};
  if (graph_timer_) {
    workload.prepare();
    if (operands.input.count > 0) result.copy_us = time_device_copy(operands.input) * 1e6;
    result.timing = graph_timer_->time(call);
  } else if (group_.device().is_cuda()) {
    // Across hosts a call is complete when it returns, and no cache flatters an unchanged input.
    workload.prepare();
    result.timing = bench::time_on_host(host_group_, {}, call);
  } else {
    result.timing = bench::time_on_host(host_group_, workload.input(), call);
  }
  result.algorithm = algorithm ? to_string(*algorithm) : "none";
  if (!operation.moves_data()) return result;

  const std::size_t wrong = workload.check(host_group_, call);
  wrong_here_ += wrong;
  result.wrong = host_group_.total(wrong);
  return result;
}

std::byte* Benchmark::allocate(std::size_t bytes) {
  if (request_.buffers == Buffers::ordinary) return context_.allocate(bytes).data();
  const auto& buffer = symmetric_buffers_.emplace_back(group_.allocate<std::byte>(bytes));
  group_.rendezvous(buffer, context_.options());
  return buffer.data();
}

double Benchmark::time_device_copy(ConstArrayRef source) {
  const ArrayRef destination(second_, source.count, source.type);
  const auto enqueue = [&] { copy(group_, source, destination, context_.options()); };
  return graph_timer_.value().time(enqueue).seconds_per_call;
}

}  // namespace symmem::cli
