#pragma once

#include <symmem/array_ref.hpp>
#include <symmem/export.hpp>
#include <symmem/group.hpp>
#include <symmem/types.hpp>

// Every rank makes the same calls in the same order on a lane. On the host a call blocks; on a GPU
// it enqueues one kernel on `options.stream`, and may be captured in a graph.
namespace symmem {

/// Combines all ranks' inputs in rank order into every rank's output, which is either the input
/// itself or does not overlap it. Returns the algorithm that ran.
SYMMEM_API Algorithm all_reduce(const Group& group, ConstArrayRef input, ArrayRef output,
                                ReduceOp op = ReduceOp::sum, const Options& options = {});

/// Completes once every rank has entered it; what they wrote before is then visible.
SYMMEM_API void barrier(const Group& group, const Options& options = {});

/// A local copy between host memory, the group's device and peers' views, in stream order. It lets
/// one program fill and read buffers on any backend.
SYMMEM_API void copy(const Group& group, ConstArrayRef source, ArrayRef destination,
                     const Options& options = {});

}  // namespace symmem
