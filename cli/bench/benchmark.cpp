#include "cli/bench/benchmark.hpp"

#include <algorithm>
#include <memory>

#include <symmem/collectives.hpp>

#include "cli/bench/host_timing.hpp"
#include "cli/bench/shard_workload.hpp"

namespace symmem::cli {

Benchmark::Benchmark(const BenchRequest& request, const Placement& placement, const Group& group,
                     const HostGroup& host_group)
    : placement_(placement), group_(group), host_group_(host_group), context_(group) {
  const std::size_t capacity = std::max(std::ranges::max(request.sizes), size_of(request.type));
  first_ = allocate(request.buffers, capacity);
  second_ = allocate(request.buffers, capacity);
  if (selftest::has_graphs(group)) {
    graph_timer_.emplace(context_, host_group, schedule_for(request, placement, 0));
  }
  if (request.late) {
    late_timer_.emplace(context_, host_group, placement, graph_timer_ ? &*graph_timer_ : nullptr,
                        *request.late);
  }
}

Measurement Benchmark::measure(const BenchRequest& request, std::size_t bytes) {
  const Operation& operation = *request.operation;
  const auto make =
      operation.takes_tokens() ? operation.token_workload : make_workload<ShardWorkload>;
  const std::unique_ptr<const Workload> workload =
      make({request, context_, bytes, first_, request.in_place ? first_ : second_});
  Ran algorithm;
  const auto call = [&] { algorithm = workload->call(); };
  // No cache of a GPU flatters an unchanged input.
  const auto rewritten = group_.device().is_cuda() ? std::span<std::byte>() : workload->input();

  Measurement result = {.bytes = workload->bytes(),
                        .bus_factor = operation.bus_factor(group_.size())};
  workload->prepare();
  if (graph_timer_) graph_timer_->reschedule(schedule_for(request, placement_, bytes));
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

std::optional<double> Benchmark::measure_link(const BenchRequest& request) {
  if (windows_.empty() || selftest::spans_hosts(group_)) return std::nullopt;
  const std::span<std::byte> next = windows_.back().peer((group_.rank() + 1) % group_.size());
  const auto call = [&] {
    context_.runtime().copy(first_, next.data(), next.size(), context_.stream());
  };
  if (graph_timer_) graph_timer_->reschedule(schedule_for(request, placement_, next.size()));
  const bench::Timing timing =
      graph_timer_ ? graph_timer_->time(call) : bench::time_on_host(host_group_, {}, call);
  return static_cast<double>(next.size()) / timing.seconds_per_call / 1e9;
}

std::byte* Benchmark::allocate(Buffers kind, std::size_t bytes) {
  if (kind == Buffers::ordinary) return context_.allocate(bytes).data();
  const Buffer<std::byte> buffer = group_.allocate<std::byte>(bytes);
  windows_.push_back(group_.rendezvous(buffer, context_.options()));
  return buffer.data();
}

double Benchmark::time_device_copy(std::size_t bytes) {
  const ArrayRef source(first_, bytes, DataType::uint8);
  const ArrayRef destination(second_, bytes, DataType::uint8);
  const auto enqueue = [&] { copy(group_, source, destination, context_.options()); };
  return graph_timer_.value().time(enqueue).seconds_per_call;
}

}  // namespace symmem::cli
