// FlashInfer's fused all-reduce, residual and RMSNorm, which vLLM and SGLang call.

#include <array>
#include <flashinfer/comm/trtllm_allreduce_fusion.cuh>

#include "launch.cuh"

namespace peers {
namespace {

namespace fusion = flashinfer::trtllm_allreduce_fusion;
using Element = __nv_bfloat16;
constexpr auto kPattern = fusion::AllReduceFusionPattern::kARResidualRMSNorm;

/// The table of each rank's two-shot buffer, barrier flags and three one-shot buffers, and of this
/// rank's counters.
void** make_workspace(const Rank& rank, int tokens) {
  const int one_shot_bytes = rank.ranks * tokens * kRowBytes;
  const std::vector<float> not_yet(3 * one_shot_bytes / sizeof(float), -0.0F);
  Addresses table;
  for (const Addresses& part :
       {rank.allocate(2 * tokens * kRowBytes, {}),
        rank.allocate(rank.ranks * fusion::details::kBarrierFlagCount * sizeof(int), {}),
        rank.allocate(0, bytes_of(not_yet))}) {
    table.insert(table.end(), part.begin(), part.end());
  }
  table.push_back(rank.allocate(0, bytes_of<int>({0, 0, 0, one_shot_bytes, 0}))[rank.number]);
  return reinterpret_cast<void**>(rank.allocate(0, bytes_of(table))[rank.number]);
}

/// FlashInfer's rule, on this rank's share of the GPU: a cluster for each row, of fewer and wider
/// blocks where they would outnumber the multiprocessors.
template <class Kernel>
Shape shape_for(const Rank& rank, Kernel kernel, int rows, int multiprocessors) {
  int cluster = 8;
  const auto in_clusters_of = [](int blocks) {
    return Shape{dim3(), kRowVectors / blocks, dim3(blocks)};
  };
  while (cluster > 1 && rows * cluster > multiprocessors &&
         most_blocks(rank, kernel, in_clusters_of(cluster / 2)) > 0) {
    cluster /= 2;
  }
  Shape shape = in_clusters_of(cluster);
  shape.grid.x = std::min(
      {rows * cluster, multiprocessors / cluster * cluster, most_blocks(rank, kernel, shape)});
  return shape;
}

template <int kRanks>
Variants norm(const Rank& rank, const Norm& job) {
  const fusion::AllReduceFusionParams<Element> params = {
      .nranks = kRanks,
      .rank = rank.number,
      .size = job.tokens * kHidden,
      .hidden_dim = kHidden,
      .workspace = make_workspace(rank, job.tokens),
      .allreduce_in = const_cast<void*>(job.input),
      .residual_in = const_cast<void*>(job.residual),
      .residual_out = job.residual_output,
      .norm_out = job.output,
      .rms_gamma = const_cast<void*>(job.weight),
      .rms_eps = job.epsilon,
      .pattern = kPattern};
  std::array<int, kRanks> firsts = {};
  std::array<int, kRanks> counts = {};
  for (int peer = 0; peer < kRanks; ++peer) {
    firsts[peer] = peer == 0 ? 0 : firsts[peer - 1] + counts[peer - 1];
    counts[peer] = job.tokens / kRanks + (peer < job.tokens % kRanks ? 1 : 0);
  }

  const auto one_shot =
      fusion::allreduce_fusion_kernel_oneshot_lamport<kPattern, Element, kRanks, false, true>;
  const auto two_shot =
      fusion::allreduce_fusion_kernel_twoshot_sync<kPattern, Element, kRanks, false>;
  Variants variants;
  for (const int share : {multiprocessors(), multiprocessors() / rank.sharers}) {
    offer(variants, rank, "oneshot", one_shot, shape_for(rank, one_shot, job.tokens, share),
          params);
    // FlashInfer asks for more tokens than ranks here.
    if (job.tokens <= kRanks) continue;
    offer(variants, rank, "twoshot", two_shot, shape_for(rank, two_shot, counts[0], share), params,
          firsts, counts);
  }
  return variants;
}

}  // namespace

Variants flashinfer_norm(const Rank& rank, const Norm& job) {
  return with_rank_count(rank, [&]<int kRanks>() { return norm<kRanks>(rank, job); });
}

}  // namespace peers
