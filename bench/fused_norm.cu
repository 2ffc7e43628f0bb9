// The residual and RMSNorm that a model would run after a separate all-reduce. It reads everything
// once, 16 bytes at a time, keeps the row in registers, and synchronises its block once.

#include <cuda_bf16.h>

#include "fused_norm.hpp"

namespace symmem::bench {
namespace {

constexpr int kWarp = 32;
constexpr int kWarps = kNormThreads / kWarp;
constexpr int kPairs = 4;
constexpr int kVectorsPerRow = kHidden / (2 * kPairs);
constexpr int kVectorsPerThread = kVectorsPerRow / kNormThreads;

union Vector {
  uint4 bits;
  __nv_bfloat162_raw pairs[kPairs];

  __device__ float2 get(int pair) const { return __bfloat1622float2(pairs[pair]); }
  __device__ void set(int pair, float2 value) { pairs[pair] = __float22bfloat162_rn(value); }
};

__device__ Vector load(const BFloat16* elements, unsigned index) {
  return {reinterpret_cast<const uint4*>(elements)[index]};
}

__device__ void store(BFloat16* elements, unsigned index, Vector value) {
  reinterpret_cast<uint4*>(elements)[index] = value.bits;
}

__device__ float warp_sum(float value) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(~0U, value, distance);
  }
  return value;
}

__device__ float block_sum(float value) {
  __shared__ float by_warp[kWarps];
  const unsigned lane = threadIdx.x % kWarp;
  value = warp_sum(value);
  if (lane == 0) by_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  return warp_sum(lane < kWarps ? by_warp[lane] : 0);
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kNormThreads) plain_norm(PlainNorm job) {
  // As the library's kernels do, it is set up while the one before it drains.
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  const unsigned first = blockIdx.x * kVectorsPerRow + threadIdx.x;
  Vector input[kVectorsPerThread];
  Vector residual[kVectorsPerThread];
  Vector weight[kVectorsPerThread];
#pragma unroll
  for (int i = 0; i < kVectorsPerThread; ++i) {
    input[i] = load(job.input, first + i * kNormThreads);
    residual[i] = load(job.residual, first + i * kNormThreads);
    weight[i] = load(job.weight, threadIdx.x + i * kNormThreads);
  }

  float2 row[kVectorsPerThread][kPairs];
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kVectorsPerThread; ++i) {
    Vector rounded;
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      const float2 a = input[i].get(pair);
      const float2 b = residual[i].get(pair);
      const float2 x = row[i][pair] = {a.x + b.x, a.y + b.y};
      squares = fmaf(x.x, x.x, fmaf(x.y, x.y, squares));
      rounded.set(pair, x);
    }
    store(job.residual_output, first + i * kNormThreads, rounded);
  }

  const float scale = rsqrtf(block_sum(squares) * (1.0F / kHidden) + job.epsilon);
#pragma unroll
  for (int i = 0; i < kVectorsPerThread; ++i) {
    Vector result;
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      const float2 w = weight[i].get(pair);
      result.set(pair, {row[i][pair].x * scale * w.x, row[i][pair].y * scale * w.y});
    }
    store(job.output, first + i * kNormThreads, result);
  }
}

}  // namespace symmem::bench
