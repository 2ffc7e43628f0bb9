#pragma once

#include <span>

#include "cli/requests.hpp"

namespace symmem::cli {

/// Whether to go on with plain buffers on GPUs for which NCCL has no symmetric memory.
enum class NcclWindows : bool { required, if_offered };

[[nodiscard]] bool nccl_has(const Operation& operation);

/// Times NCCL's own float32 operations as `bench` times ours. Returns the exit status, or ends the
/// process with it. The ranks must be on GPUs, and the first request's sizes the largest.
int bench_nccl(const RanksRequest& ranks, std::span<const BenchRequest> requests,
               NcclWindows windows);

}  // namespace symmem::cli
