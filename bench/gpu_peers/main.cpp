// Times symmem in turns with the kernels of serving engines, as graph replays on ranks that are
// threads, and checks every result. Our inputs are ordinary memory.

#include <algorithm>
#include <cstddef>
#include <iostream>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "bench/gpu_peers/example.hpp"
#include "bench/gpu_peers/race.hpp"
#include "bench/gpu_peers/round_trip.hpp"
#include "bench/program.hpp"
#include "cli/bench/shard_workload.hpp"
#include "operations/rms_norm/benchmark.hpp"
#include "runtime/cuda/gpu.hpp"

namespace symmem::bench {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kMostTokens = 1024;

/// What stays the same from one race to the next.
struct Track {
  cli::GraphTimer& timer;
  std::byte* input;
  std::byte* output;
};

Json race_all_reduce(Race& race, const Track& track, int tokens) {
  const auto trial = [&](std::byte* input, std::byte* output) {
    return race.make_trial("all_reduce", tokens, peers::kHidden, input, output);
  };
  const cli::ShardWorkload ours(trial(track.input, track.output));
  // In a graph the engines map their inputs on all ranks, at no cost to a call.
  const peers::Reduction job = {tokens, race.rank().allocate(ours.bytes(), {}), track.output};
  std::byte* mapped = job.inputs[race.rank().number];
  const cli::ShardWorkload apart(trial(mapped, track.output));
  const cli::ShardWorkload in_place(trial(mapped, mapped));

  cli::Ran algorithm;
  race.enter("symmem", {.enqueue = [&] { algorithm = ours.call(); }}, ours);
  race.enter("symmem", {"on a symmetric input", [&] { apart.call(); }}, apart);
  for (const auto& each : peers::sglang_all_reduce(race.rank(), job)) {
    race.enter("SGLang", each, each.is_in_place ? in_place : apart);
  }
  for (const auto& each : peers::vllm_all_reduce(race.rank(), job)) race.enter("vLLM", each, apart);
  const auto make_slots = [&](std::size_t packets) {
    return race.make_window(packets * sizeof(device::Packet)).as<device::Packet>().view();
  };
  for (const auto& each : peers::example_all_reduce(race.rank(), job, make_slots)) {
    race.enter("example", each, apart);
  }
  Json line = race.run(track.timer);
  line["algorithm"] = to_string(algorithm.value());
  return line;
}

Json race_norm(Race& race, const Track& track, int tokens) {
  const cli::NormWorkload work(
      race.make_trial("all_reduce_rms_norm", tokens, peers::kHidden, track.input, track.output));
  const peers::Norm job = {.tokens = tokens,
                           .input = track.input,
                           .residual = work.norm().residual.data,
                           .weight = work.norm().weight.data,
                           .output = track.output,
                           .residual_output = work.norm().residual_output.data,
                           .epsilon = work.norm().epsilon};

  cli::Ran algorithm;
  race.enter("symmem", {.enqueue = [&] { algorithm = work.call(); }}, work);
  for (const auto& each : peers::sglang_norm(race.rank(), job)) race.enter("SGLang", each, work);
  for (const auto& each : peers::flashinfer_norm(race.rank(), job)) {
    race.enter("FlashInfer", each, work);
  }
  Json line = race.run(track.timer);
  line["algorithm"] = to_string(algorithm.value());
  return line;
}

Json race_round_trip(Race& race, const Track& track, int tokens) {
  const RoundTripWorkload work(
      race.make_trial("moe_by_rank", tokens, peers::RoundTrip::kHidden, track.input, track.output));
  const auto exchange = [&] {
    work.dispatch();
    work.combine();
  };
  race.enter("symmem", {.enqueue = exchange, .enqueue_whole = [&] { work.call(); }}, work);
  for (const auto& each : peers::flashinfer_round_trip(race.rank(), work.job())) {
    race.enter("FlashInfer", each, work);
  }
  return race.run(track.timer);
}

struct Contest {
  std::string_view operation;
  Json (*race)(Race&, const Track&, int tokens);
};

constexpr Contest kContests[] = {{"all_reduce", race_all_reduce},
                                 {"all_reduce_rms_norm", race_norm},
                                 {"moe_by_rank", race_round_trip}};

Contest find_contest(const std::string& operation) {
  std::string names;
  for (const Contest& contest : kContests) {
    if (contest.operation == operation) return contest;
    names += detail::concat(names.empty() ? "" : ", ", contest.operation);
  }
  detail::reject("--operations: no peer has '", operation, "'; choose from ", names);
}

int measure_on_rank(const cli::Rank& rank, const cli::Placement& placement,
                    const std::vector<Contest>& contests, const std::vector<int>& token_counts) {
  const cli::HostGroup host_group(rank);
  selftest::RankContext context(rank.join(rank.options()));
  const detail::cu::ContextScope scope(detail::cu::Gpu::get(context.group().device().index()));
  const std::size_t capacity = std::ranges::max(token_counts) * sizeof(BFloat16) * peers::kHidden;
  std::byte* const input = context.allocate(capacity).data();
  std::byte* const output = context.allocate(capacity).data();
  cli::GraphTimer timer(context, host_group, cli::kConcurrentRanks);
  const int sharers = (placement.ranks + placement.gpus - 1) / placement.gpus;

  const auto is_wrong = [](const Json& result) { return result["wrong"] != 0; };
  int status = cli::kSuccess;
  for (const Contest& contest : contests) {
    for (const int tokens : token_counts) {
      Race race(context, host_group, sharers);
      Json line = {{"op", contest.operation}, {"tokens", tokens}};
      line.update(contest.race(race, {timer, input, output}, tokens));
      if (is_wrong(line) || std::ranges::any_of(line["peers"], is_wrong)) status = cli::kFailure;
      if (rank.number() == 0) std::cout << line << std::endl;
    }
  }
  host_group.barrier();
  return status;
}

int measure(const Flags& flags) {
  std::vector<Contest> contests;
  for (const std::string& name : flags.list("--operations", "all_reduce,all_reduce_rms_norm")) {
    contests.push_back(find_contest(name));
  }
  const std::vector<int> token_counts = flags.counts("--tokens", "1,2,4,8,16,32,64", kMostTokens);
  int status = cli::kSuccess;
  for (const int ranks : flags.counts("-n", "2,4,8", kMaxRanks)) {
    const cli::Placement placement =
        cli::place_ranks({.count = ranks, .backend = Backend::cuda, .kind = cli::RankKind::threads},
                         cli::RankKind::threads);
    status |= cli::run_on_ranks(placement, [&](const cli::Rank& rank) {
      return measure_on_rank(rank, placement, contests, token_counts);
    });
  }
  return status;
}

}  // namespace
}  // namespace symmem::bench

int main(int argc, char** argv) {
  return symmem::bench::run_program(
      {argv + 1, argv + argc}, {"-n", "--operations", "--tokens"},
      "bench_gpu_peers [-n RANKS,...] [--operations NAME,...] [--tokens COUNT,...]",
      symmem::bench::measure);
}
