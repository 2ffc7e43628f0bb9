// vLLM's custom all-reduce, in the copy that FlashInfer ships, on inputs that a graph has
// registered.

#include <flashinfer/comm/vllm_custom_all_reduce.cuh>

#include "launch.cuh"

namespace peers {
namespace {

template <int kRanks>
Variants all_reduce(const Rank& rank, const Reduction& job) {
  // The two-stage kernel keeps its sums behind the signals.
  const Addresses workspaces = rank.allocate(sizeof(vllm::Signal) + job.tokens * kRowBytes, {});
  vllm::RankSignals signals = {};
  for (int peer = 0; peer < kRanks; ++peer) {
    signals.signals[peer] = reinterpret_cast<vllm::Signal*>(workspaces[peer]);
  }
  std::byte* inputs = rank.allocate(sizeof(vllm::RankData), bytes_of(job.inputs))[rank.number];

  const int vectors = job.tokens * kRowVectors;
  Variants variants;
  for (const auto& [name, kernel] :
       {std::pair{"1stage", &vllm::cross_device_reduce_1stage<nv_bfloat16, kRanks>},
        std::pair{"2stage", &vllm::cross_device_reduce_2stage<nv_bfloat16, kRanks>}}) {
    Shape shape = {.threads = 512, .overlaps = false};
    shape.grid.x = std::min(
        {vllm::kMaxBlocks, blocks_for(vectors, shape.threads), most_blocks(rank, kernel, shape)});
    offer(variants, rank, name, kernel, shape, reinterpret_cast<vllm::RankData*>(inputs), signals,
          signals.signals[rank.number], static_cast<nv_bfloat16*>(job.output), rank.number,
          vectors);
  }
  return variants;
}

}  // namespace

Variants vllm_all_reduce(const Rank& rank, const Reduction& job) {
  return with_rank_count(rank, [&]<int kRanks>() { return all_reduce<kRanks>(rank, job); });
}

}  // namespace peers
