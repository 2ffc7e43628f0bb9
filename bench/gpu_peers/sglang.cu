// SGLang's custom all-reduce and its two fused norms, as they run in a captured graph.

#include <distributed/custom_all_reduce.cuh>
#include <distributed/custom_all_reduce_rmsnorm.cuh>
#include <distributed/fused_all_reduce/push/residual_rms_norm.cuh>

#include "launch.cuh"

namespace peers {
namespace {

namespace distributed = sglang::device::distributed;
namespace push = distributed::push;
using sglang::bf16_t;

/// Two phases of a slot for each sender. A two-shot's slot holds two shares of the rows.
template <int kRanks>
distributed::PushWorkSpace<kRanks> make_push_workspace(const Rank& rank, int tokens) {
  const auto slot_bytes = static_cast<std::uint32_t>((tokens + 1) * kRowBytes);
  const Addresses slots = rank.allocate(2 * kRanks * slot_bytes, {});
  std::byte* counter = rank.allocate(sizeof(distributed::EpochCounter), {})[rank.number];
  distributed::PushWorkSpace<kRanks> workspace = {
      .counter = reinterpret_cast<distributed::EpochCounter*>(counter), .slot_bytes = slot_bytes};
  for (int peer = 0; peer < kRanks; ++peer) {
    workspace.workspaces[peer] = reinterpret_cast<std::uint8_t*>(slots[peer]);
  }
  return workspace;
}

/// SGLang's rule: the narrowest block that gives each vector a thread.
Shape shape_on(int blocks, int vectors) {
  int threads = 128;
  while (threads < 1024 && blocks * threads < vectors) threads *= 2;
  return {dim3(blocks), threads};
}

/// SGLang's own grid, this rank's share of it, and as many narrow blocks as have work. Up to
/// `busy_threads` of a grid wait for every peer.
template <class Params>
void offer_grids(Variants& variants, const Rank& rank, const char* name, void (*kernel)(Params),
                 int vectors, int busy_threads, const Params& params) {
  Shape narrow = {.threads = 128, .lets_next_in_early = busy_threads < vectors};
  narrow.grid.x = std::min(blocks_for(vectors, narrow.threads), most_blocks(rank, kernel, narrow));
  for (Shape shape : {shape_on(multiprocessors(), vectors),
                      shape_on(multiprocessors() / rank.sharers, vectors), narrow}) {
    shape.lets_next_in_early = shape.blocks() * shape.threads > busy_threads;
    offer(variants, rank, name, kernel, shape, params);
  }
}

template <int kRanks>
Variants all_reduce(const Rank& rank, const Reduction& job) {
  const int vectors = job.tokens * kRowVectors;
  Variants variants;
  const sglang::AllReducePushParams<kRanks> pushed = {
      .input = job.inputs[rank.number],
      .output = job.output,
      .num_vecs = static_cast<std::uint32_t>(vectors),
      .rank = static_cast<std::uint32_t>(rank.number),
      .ws = make_push_workspace<kRanks>(rank, job.tokens)};
  offer_grids(variants, rank, "1shot_push",
              sglang::all_reduce_1shot_push_kernel<bf16_t, kRanks, true>, vectors, vectors, pushed);
  offer_grids(variants, rank, "2shot_push",
              sglang::all_reduce_2shot_push_kernel<bf16_t, kRanks, true>, vectors, 0, pushed);

  // In a graph the pulling kernels read the callers' own inputs, through a table.
  const int blocks = multiprocessors() / rank.sharers;
  const Addresses semaphores = rank.allocate(blocks * sizeof(distributed::Semaphore), {});
  const std::byte* table = rank.allocate(0, bytes_of(job.inputs))[rank.number];
  sglang::AllReducePullParams<kRanks> pulled = {
      .output = job.output,
      .num_vecs = pushed.num_vecs,
      .rank = pushed.rank,
      .graph_params = reinterpret_cast<void* const*>(table)};
  for (int peer = 0; peer < kRanks; ++peer) {
    pulled.ws.semaphores[peer] = reinterpret_cast<distributed::Semaphore*>(semaphores[peer]);
  }
  using Vector = sglang::device::AlignedVector<sglang::packed_t<bf16_t>, 4>;
  using Access = sglang::LoadStoreImpl<Vector, kRanks, true>;
  offer(variants, rank, "1shot_pull",
        sglang::all_reduce_1shot_pull_kernel<Access, bf16_t, kRanks, true>,
        shape_on(blocks, vectors), pulled);
  if (offer(variants, rank, "2shot_pull",
            sglang::all_reduce_2shot_pull_kernel<Access, bf16_t, kRanks, true>,
            shape_on(blocks, vectors / kRanks), pulled)) {
    variants.back().is_in_place = true;
  }
  return variants;
}

using Epilogue = push::ResidualRMSNorm<kHidden>;

template <int kRanks, int kCluster>
void offer_clusters(Variants& variants, const Rank& rank, int tokens,
                    const push::PushParams<kRanks, push::Load, Epilogue>& params) {
  const Shape shape = {dim3(tokens, kCluster), kRowVectors / kCluster, dim3(1, kCluster)};
  offer(variants, rank, "1shot in clusters",
        push::fused_all_reduce_1shot<kRanks, kHidden, kCluster, true, false, false, 1, push::Load,
                                     Epilogue>,
        shape, params);
  offer(variants, rank, "2shot in clusters",
        push::fused_all_reduce_2shot<kRanks, kHidden, kCluster, true, false, false, 0, push::Load,
                                     Epilogue>,
        shape, params);
}

template <int kRanks>
Variants norm(const Rank& rank, const Norm& job) {
  const auto workspace = make_push_workspace<kRanks>(rank, job.tokens);
  const auto number = static_cast<std::uint32_t>(rank.number);
  Variants variants;
  const push::PushParams<kRanks, push::Load, Epilogue> clustered = {
      .prologue = {static_cast<const bf16_t*>(job.input)},
      .epilogue = {.out = static_cast<bf16_t*>(job.output),
                   .residual = static_cast<const bf16_t*>(job.residual),
                   .residual_out = static_cast<bf16_t*>(job.residual_output),
                   .norm_weight = static_cast<const bf16_t*>(job.weight),
                   .eps = job.epsilon},
      .ws = workspace,
      .rank = number};
  offer_clusters<kRanks, 8>(variants, rank, job.tokens, clustered);
  offer_clusters<kRanks, 4>(variants, rank, job.tokens, clustered);
  offer_clusters<kRanks, 1>(variants, rank, job.tokens, clustered);

  // These loop over the rows, so they fit where a cluster for each row does not.
  const int vectors = job.tokens * kRowVectors;
  std::byte* partials = rank.allocate(vectors / 32 * sizeof(std::uint64_t), {})[rank.number];
  const sglang::AllReduceRMSNormParams<kRanks> looping = {
      .input = job.input,
      .residual = job.residual,
      .weight = job.weight,
      .output = job.output,
      .residual_out = job.residual_output,
      .num_rows = static_cast<std::uint32_t>(job.tokens),
      .row_vecs = kRowVectors,
      .rows_per_rank = static_cast<std::uint32_t>(blocks_for(job.tokens, kRanks)),
      .rank = number,
      .eps = job.epsilon,
      .inv_hidden = 1.0F / kHidden,
      .partials = reinterpret_cast<std::uint64_t*>(partials),
      .ws = workspace};
  Shape share = shape_on(multiprocessors() / rank.sharers, vectors);
  share.lets_next_in_early = share.blocks() * share.threads > vectors;
  offer(variants, rank, "1shot_push",
        sglang::all_reduce_rmsnorm_1shot_push_kernel<bf16_t, kRanks, true>, share, looping);
  const auto two_shot = sglang::all_reduce_rmsnorm_2shot_push_kernel<bf16_t, kRanks, 256, 4, true>;
  Shape shape = {.threads = 256, .lets_next_in_early = true};
  shape.grid.x = std::min(multiprocessors(), most_blocks(rank, two_shot, shape));
  offer(variants, rank, "2shot_push", two_shot, shape, looping);
  return variants;
}

}  // namespace

Variants sglang_all_reduce(const Rank& rank, const Reduction& job) {
  return with_rank_count(rank, [&]<int kRanks>() { return all_reduce<kRanks>(rank, job); });
}

Variants sglang_norm(const Rank& rank, const Norm& job) {
  return with_rank_count(rank, [&]<int kRanks>() { return norm<kRanks>(rank, job); });
}

}  // namespace peers
