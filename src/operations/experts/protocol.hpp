#pragma once

#include "operations/experts/combine.hpp"
#include "operations/experts/dispatch.hpp"
#include "operations/experts/local_steps.hpp"
#include "operations/experts/sorting.hpp"

namespace symmem::detail {

using moe::combine_packed;
using moe::combine_ranks;
using moe::dispatch_by_rank;
using moe::dispatch_sorted;

// clang-format off
#define SYMMEM_PROTOCOLS_experts(X)           \
  X(dispatch_by_rank, kBulkThreads, moving)   \
  X(dispatch_sorted, kBulkThreads, moving)    \
  X(combine_ranks, kBulkThreads, floating)    \
  X(combine_packed, kBulkThreads, floating)   \
  X(sort_tokens, kBulkThreads, moving)        \
  X(weigh_tokens, kBulkThreads, floating)
// clang-format on
SYMMEM_PROTOCOLS_experts(SYMMEM_DECLARE_PROTOCOL)

}  // namespace symmem::detail
