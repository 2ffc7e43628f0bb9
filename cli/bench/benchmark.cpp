#include "cli/bench/benchmark.hpp"

#include <algorithm>
#include <memory>

#include <symmem/collectives.hpp>

#include "cli/bench/host_timing.hpp"
#include "cli/bench/shard_workload.hpp"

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
  if (request.late) {
    late_timer_.emplace(context_, host_group, graph_timer_ ? &*graph_timer_ : nullptr,
                        *request.late);
  }
}

Measurement Benchmark::measure(std::size_t bytes) {
  const Operation& operation = *request_.operation;
  const auto make =
      operation.takes_tokens() ? operation.token_workload : make_workload<ShardWorkload>;
  const std::unique_ptr<const Workload> workload =
      make({request_, context_, bytes, first_, request_.in_place ? first_ : second_});
  Ran algorithm;
  const auto call = [&] { algorithm = workload->call(); };
  // No cache of a GPU flatters an unchanged input.
  const auto rewritten = group_.device().is_cuda() ? std::span<std::byte>() : workload->input();

  Measurement result = {.bytes = workload->bytes(),
                        .bus_factor = operation.bus_factor(group_.size())};
  workload->prepare();
  if (graph_timer_ && !late_timer_ && result.bytes > 0) {
    result.copy_us = time_device_copy(workload->input().size()) * 1e6;
  }
  if (late_timer_) {
    const LateTiming late = late_timer_->time(rewritten, call);
    result.timing = late.timing;
    result.late_us = late.seconds_late * 1e6;
  } else if (graph_timer_) {
    result.timing = graph_timer_->time(call);
  } else {
    result.timing = bench::time_on_host(host_group_, rewritten, call);
  }
  result.algorithm = algorithm ? to_string(*algorithm) : "none";
  if (!operation.moves_data()) return result;

  const std::size_t wrong = workload->check(host_group_, call);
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

double Benchmark::time_device_copy(std::size_t bytes) {
  const ArrayRef source(first_, bytes, DataType::uint8);
  const ArrayRef destination(second_, bytes, DataType::uint8);
  const auto enqueue = [&] { copy(group_, source, destination, context_.options()); };
  return graph_timer_.value().time(enqueue).seconds_per_call;
}

}  // namespace symmem::cli
