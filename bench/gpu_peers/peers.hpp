#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

struct CUstream_st;

// The kernels that serving engines use, launched on one rank's operands. Their sources come from
// the engines' wheels, and take minutes to compile; so nothing behind this header includes symmem.
namespace peers {

/// SGLang's norm is compiled for one length of row. All elements are bfloat16.
inline constexpr int kHidden = 8192;

/// Where a buffer is on each rank.
using Addresses = std::vector<std::byte*>;

struct Rank {
  int number = 0;
  /// 2, 4 or 8.
  int ranks = 0;
  /// How many ranks run on this one's GPU. Their blocks wait for each other, so all must fit on it.
  int sharers = 1;
  CUstream_st* stream = nullptr;
  /// Collective. Memory that all ranks reach, with these contents and then zeros, for as long as
  /// the variants are used.
  std::function<Addresses(std::size_t bytes, const std::vector<std::byte>& contents)> allocate = {};
};

struct Reduction {
  int tokens = 0;
  Addresses inputs = {};
  void* output = nullptr;
};

struct Norm {
  int tokens = 0;
  const void* input = nullptr;
  const void* residual = nullptr;
  const void* weight = nullptr;
  void* output = nullptr;
  void* residual_output = nullptr;
  float epsilon = 0;
};

/// Dispatch and combine. With experts that copy their rows, each token comes back multiplied by the
/// number of ranks that it went to.
struct RoundTrip {
  static constexpr int kHidden = 7168;
  static constexpr int kExperts = 256;
  static constexpr int kTopK = 8;

  int tokens = 0;
  const void* input = nullptr;
  const std::int32_t* expert_ids = nullptr;
  const float* weights = nullptr;
  void* output = nullptr;
};

/// A peer's kernel at one setting.
struct Variant {
  std::string setting = {};
  std::function<void()> enqueue = {};
  /// What is checked, if that is more than what is timed: a round trip with its experts.
  std::function<void()> enqueue_whole = {};
  /// Whether it leaves its result in the input.
  bool is_in_place = false;
};
using Variants = std::vector<Variant>;

// Each is collective, runs in the rank's CUDA context, and gives the settings that fit the GPU.
Variants sglang_all_reduce(const Rank& rank, const Reduction& job);
Variants vllm_all_reduce(const Rank& rank, const Reduction& job);
Variants sglang_norm(const Rank& rank, const Norm& job);
Variants flashinfer_norm(const Rank& rank, const Norm& job);
Variants flashinfer_round_trip(const Rank& rank, const RoundTrip& job);

}  // namespace peers
