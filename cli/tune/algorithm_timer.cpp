#include "cli/tune/algorithm_timer.hpp"

#include <algorithm>
#include <chrono>

#include <symmem/collectives.hpp>
#include <symmem/norm.hpp>

#include "cli/bench/host_timing.hpp"
#include "cli/bench/operations.hpp"
#include "cli/bench/shard_workload.hpp"
#include "exec/executor.hpp"
#include "exec/plan.hpp"
#include "group/group_access.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"

namespace symmem::cli {
namespace {

constexpr std::size_t kRounds = 7;
constexpr GraphSchedule kShortGraphs = {.calls_per_graph = 20};
/// A common hidden size.
constexpr std::size_t kNormColumns = 4096;
constexpr DataType kNormType = DataType::bfloat16;

}  // namespace

AlgorithmTimer::AlgorithmTimer(const Placement& placement, const Group& group,
                               const HostGroup& host_group)
    : group_(group),
      host_group_(host_group),
      context_(group),
      input_(allocate()),
      output_(allocate()),
      normalized_(context_.allocate(kLargestSize).data()),
      weight_(context_.allocate(kNormColumns * size_of(kNormType)).data()) {
  context_.fill(weight_, kNormColumns * size_of(kNormType), std::byte{0x3F});
  if (selftest::has_graphs(group)) {
    graph_timer_.emplace(context_, host_group,
                         placement.is_time_sliced() ? kTimeSlicedRanks : kShortGraphs);
  }
}

void AlgorithmTimer::run(const Candidates& candidates, Sample& sample) {
  const bool is_norm = candidates.call == Candidates::Call::norm;
  const BenchRequest request = {.operation = &find_operation("all_reduce"),
                                .type = is_norm ? kNormType : DataType::float32};
  const ShardWorkload workload({request, context_, sample.bytes, input_.of(candidates.input),
                                output_.of(candidates.output)});
  const Operands& operands = workload.operands();
  // Without a residual, the norm's residual output is what an all-reduce gives.
  const RmsNorm norm = {
      .weight = {weight_, std::min(operands.input.count, kNormColumns), kNormType},
      .residual_output = operands.output};
  const ArrayRef normalized(normalized_, operands.input.count, kNormType);
  const std::size_t mailbox =
      detail::most_packet_bytes(detail::GroupAccess::geometry(group_), {true, is_norm ? 2U : 1U});

  std::vector<std::byte> first_normalized;
  std::vector<Stopwatch> stopwatches(candidates.algorithms.size());
  for (std::size_t index = 0; index < stopwatches.size(); ++index) {
    Options options = operands.options;
    options.algorithm = candidates.algorithms[index];
    if (options.algorithm == Algorithm::packet && sample.bytes > mailbox) continue;
    const auto call = [&, options] {
      if (is_norm) {
        all_reduce_rms_norm(group_, operands.input, normalized, norm, options);
      } else {
        all_reduce(group_, operands.input, operands.output, ReduceOp::sum, options);
      }
    };

    if (is_norm) context_.fill(normalized_, sample.bytes, static_cast<std::byte>(index));
    std::size_t wrong = workload.check(host_group_, call);
    if (is_norm) {
      const std::vector<std::byte> bits = context_.download(normalized_, sample.bytes);
      if (first_normalized.empty()) first_normalized = bits;
      if (bits != first_normalized) ++wrong;
    }
    // The total comes through the library under test, so a rank also trusts what it saw itself.
    if (host_group_.total(wrong) + wrong > 0) {
      detail::fail(ErrorCode::system, to_string(options.algorithm), " gave a wrong result for ",
                   detail::format_size(sample.bytes),
                   ", so nothing was saved; 'symmem check' narrows the fault down");
    }
    stopwatches[index] = prepare(call, workload.input());
  }

  sample.seconds.resize(stopwatches.size());
  for (std::size_t round = 0; round < kRounds; ++round) {
    for (std::size_t index = 0; index < stopwatches.size(); ++index) {
      if (stopwatches[index]) sample.seconds[index].push_back(stopwatches[index]());
    }
  }
}

AlgorithmTimer::Memory AlgorithmTimer::allocate() {
  const Buffer<std::byte> symmetric = group_.allocate<std::byte>(kLargestSize);
  group_.rendezvous(symmetric, context_.options());
  return {symmetric, context_.allocate(kLargestSize).data()};
}

AlgorithmTimer::Stopwatch AlgorithmTimer::prepare(const std::function<void()>& call,
                                                  std::span<std::byte> input) {
  if (graph_timer_) {
    return [this, graph = graph_timer_->prepare(call)] { return graph_timer_->time_once(graph); };
  }
  const auto time_batch = [this, call, input](std::size_t calls) {
    host_group_.barrier();
    const auto start = std::chrono::steady_clock::now();
    for (std::size_t made = 0; made < calls; ++made) {
      bench::rewrite(input, made);
      call();
    }
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    return host_group_.slowest(elapsed.count()) / static_cast<double>(calls);
  };
  constexpr double kBatchSeconds = 0.002;
  std::size_t calls = 1;
  // The better of two, so that one preemption does not make the batches short.
  const auto warm_up = [&] { return std::min({time_batch(calls), time_batch(calls)}); };
  while (warm_up() * static_cast<double>(calls) < kBatchSeconds / 2) calls *= 3;
  return [=] { return time_batch(calls); };
}

}  // namespace symmem::cli
