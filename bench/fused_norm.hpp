#pragma once

#include <symmem/types.hpp>

// What fused_norm.cpp passes to the kernel of fused_norm.cu.
namespace symmem::bench {

inline constexpr int kHidden = 8192;
inline constexpr int kNormThreads = 512;

/// Rows of kHidden elements, aligned to 16 bytes; one block takes each.
struct PlainNorm {
  const BFloat16* input;
  const BFloat16* residual;
  const BFloat16* weight;
  BFloat16* residual_output;
  BFloat16* output;
  float epsilon;
};

}  // namespace symmem::bench
