// FlashInfer's one-sided exchange for experts, through its own launchers. This is its protocol with
// fences; the one with sentinels needs compute capability 10.

#include <cpp/common/logger.cpp>
#include <cpp/common/stringUtils.cpp>
#include <cpp/common/tllmException.cpp>
#include <tensorrt_llm/kernels/moe/communication/moeAlltoAllKernels.cu>

#include "launch.cuh"

namespace peers {

namespace moe = tensorrt_llm::kernels::moe_comm;

Variants flashinfer_round_trip(const Rank& rank, const RoundTrip& job) {
  constexpr int kTopK = RoundTrip::kTopK;
  constexpr int kTokenBytes = RoundTrip::kHidden * 2;
  // Each block of the combine waits for the peers' first. One of the next kernel may be there too.
  const auto waiting = moe::moeA2ACombineKernel<__nv_bfloat16, kTopK, false, false>;
  if (job.tokens + 1 > most_blocks(rank, waiting, {.threads = 256})) return {};

  const auto own_ints = [&](int count) {
    return reinterpret_cast<int*>(rank.allocate(count * sizeof(int), {})[rank.number]);
  };
  moe::MoeA2ADispatchParams there = {.ep_size = rank.ranks,
                                     .ep_rank = rank.number,
                                     .num_experts = RoundTrip::kExperts,
                                     .local_num_tokens = job.tokens,
                                     .max_tokens_per_rank = job.tokens,
                                     .top_k = kTopK,
                                     .token_selected_experts = job.expert_ids,
                                     .num_payloads = 3,
                                     .payloads = {{job.input, 2, RoundTrip::kHidden},
                                                  {job.expert_ids, 4, kTopK},
                                                  {job.weights, 4, kTopK}},
                                     .flag_val = reinterpret_cast<std::uint32_t*>(own_ints(1)),
                                     .local_token_counter = own_ints(1),
                                     .send_counters = own_ints(rank.ranks),
                                     .topk_target_ranks = own_ints(job.tokens * kTopK),
                                     .topk_target_indices = own_ints(job.tokens * kTopK),
                                     .stream = rank.stream};
  moe::MoeA2ACombineParams back = {.ep_size = rank.ranks,
                                   .ep_rank = rank.number,
                                   .local_num_tokens = job.tokens,
                                   .max_tokens_per_rank = job.tokens,
                                   .top_k = kTopK,
                                   .source_stride_per_token = kTokenBytes,
                                   .workspace_stride_per_token = kTokenBytes,
                                   .wire_bytes_per_token = kTokenBytes,
                                   .reduce_stride_per_token = kTokenBytes,
                                   .output_data = job.output,
                                   .elements_per_token = RoundTrip::kHidden,
                                   .dtype = tensorrt_llm::DataType::kBF16,
                                   .flag_val = there.flag_val,
                                   .topk_target_ranks = there.topk_target_ranks,
                                   .topk_target_indices = there.topk_target_indices,
                                   .stream = rank.stream};

  const Addresses counters = rank.allocate(0, bytes_of(std::vector<int>(2 * rank.ranks, -1)));
  const Addresses dispatched = rank.allocate(rank.ranks * sizeof(std::uint32_t), {});
  const Addresses computed = rank.allocate(rank.ranks * sizeof(std::uint32_t), {});
  const int rows = rank.ranks * job.tokens;
  const Addresses results = rank.allocate(std::size_t{kTokenBytes} * rows, {});
  for (int payload = 0; payload < there.num_payloads; ++payload) {
    const auto& row = there.payloads[payload];
    const std::size_t row_bytes = row.element_size * row.elements_per_token;
    const Addresses received = rank.allocate(row_bytes * rows, {});
    for (int peer = 0; peer < rank.ranks; ++peer)
      there.recv_buffers[peer][payload] = received[peer];
  }
  for (int peer = 0; peer < rank.ranks; ++peer) {
    there.recv_counters[peer] = reinterpret_cast<int*>(counters[peer]);
    there.completion_flags[peer] = reinterpret_cast<std::uint32_t*>(dispatched[peer]);
    back.completion_flags[peer] = reinterpret_cast<std::uint32_t*>(computed[peer]);
    back.combine_input_buffers[peer] = reinterpret_cast<std::uint8_t*>(results[peer]);
  }
  back.recv_counters = there.recv_counters[rank.number];
  back.source_payload = there.recv_buffers[rank.number][0];

  Variants variants;
  for (const bool overlaps : {true, false}) {
    there.enable_pdl = back.enable_pdl = overlaps;
    // Its fastest form has experts that write into its workspace. Here its copy stands in for them.
    const auto copying = [&](int copied_rows) {
      auto staging = back;
      staging.prepare_num_tokens = copied_rows;
      // A block for each row, let in early, would leave no room for the peers' dispatch.
      if (copied_rows > 0) staging.enable_pdl = false;
      return [there, staging, back] {
        moe::moe_a2a_prepare_dispatch_launch(there);
        moe::moe_a2a_dispatch_launch(there);
        moe::moe_a2a_prepare_combine_launch(staging);
        moe::moe_a2a_combine_launch(back);
      };
    };
    variants.push_back({overlaps ? "with PDL" : "without PDL", copying(0), copying(rows)});
  }
  return variants;
}

}  // namespace peers
