#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include <symmem/array_ref.hpp>
#include <symmem/export.hpp>
#include <symmem/group.hpp>
#include <symmem/types.hpp>

// Every rank makes the same calls in the same order on a lane. On the host a call blocks; on a GPU
// it is enqueued on `options.stream`, and may be captured in a graph. Each returns the algorithm
// that ran; on a GPU, the one that this rank planned. Below, W is the number of ranks, and shards
// lie in rank order.
//
// An output does not overlap the input, except in place: where this rank's own shard is the same
// memory in both.
namespace symmem {

/// Combines all ranks' inputs, in rank order, into every rank's output.
SYMMEM_API Algorithm all_reduce(const Group& group, const ConstArrayRef& input,
                                const ArrayRef& output, ReduceOp op = ReduceOp::sum,
                                const Options& options = {});

/// The same, into the root's output alone. The others' is ignored, and may be empty.
SYMMEM_API Algorithm reduce(const Group& group, ConstArrayRef input, ArrayRef output, int root,
                            ReduceOp op = ReduceOp::sum, const Options& options = {});

/// The input has W shards, and rank r gets the reduction of all ranks' shard r.
SYMMEM_API Algorithm reduce_scatter(const Group& group, ConstArrayRef input, ArrayRef output,
                                    ReduceOp op = ReduceOp::sum, const Options& options = {});

/// Shard r of every output is rank r's input.
SYMMEM_API Algorithm all_gather(const Group& group, ConstDataRef input, DataRef output,
                                const Options& options = {});

/// The same, into the root's output alone. The others' is ignored, and may be empty.
SYMMEM_API Algorithm gather(const Group& group, ConstDataRef input, DataRef output, int root,
                            const Options& options = {});

/// Rank r's output is shard r of the root's input. The others' input may be empty, so it is read in
/// place only if the options ask for one_shot.
SYMMEM_API Algorithm scatter(const Group& group, ConstDataRef input, DataRef output, int root,
                             const Options& options = {});

SYMMEM_API Algorithm broadcast(const Group& group, DataRef data, int root,
                               const Options& options = {});

/// Shard s of rank r's output is shard r of rank s's input.
SYMMEM_API Algorithm all_to_all(const Group& group, ConstDataRef input, DataRef output,
                                const Options& options = {});

/// The same with packed shards of the given numbers of elements, by rank. What one rank sends must
/// be what the other expects. Not in place. For counts on the device, see experts.hpp.
SYMMEM_API Algorithm all_to_all(const Group& group, ConstArrayRef input,
                                std::span<const std::size_t> send_counts, ArrayRef output,
                                std::span<const std::size_t> receive_counts,
                                const Options& options = {});

/// all_gather and reduce_scatter with packed shards of the given numbers of elements, by rank. All
/// ranks give the same counts. all_gather_v is not in place unless they are even.
SYMMEM_API Algorithm all_gather_v(const Group& group, ConstArrayRef input, ArrayRef output,
                                  std::span<const std::size_t> counts, const Options& options = {});
SYMMEM_API Algorithm reduce_scatter_v(const Group& group, ConstArrayRef input, ArrayRef output,
                                      std::span<const std::size_t> counts,
                                      ReduceOp op = ReduceOp::sum, const Options& options = {});

/// Completes once every rank has entered it; what they wrote before is then visible.
SYMMEM_API Algorithm barrier(const Group& group, const Options& options = {});

// Matrices. A shard is one of W equal parts along an axis.

SYMMEM_API Algorithm all_gather(const Group& group, const ConstMatrixRef& input,
                                const MatrixRef& output, Axis axis, const Options& options = {});

SYMMEM_API Algorithm reduce_scatter(const Group& group, const ConstMatrixRef& input,
                                    const MatrixRef& output, Axis axis, ReduceOp op = ReduceOp::sum,
                                    const Options& options = {});

/// The input is cut along `scatter_axis`, and the output along `gather_axis`.
SYMMEM_API Algorithm all_to_all(const Group& group, const ConstMatrixRef& input,
                                const MatrixRef& output, Axis scatter_axis, Axis gather_axis,
                                const Options& options = {});

/// Cuts the input along `axis` into shards that end at `ends`, and reduces shard i onto `roots[i]`.
/// `outputs` are this rank's shards, in order.
SYMMEM_API Algorithm reduce_scatter(const Group& group, const ConstMatrixRef& input, Axis axis,
                                    std::span<const std::size_t> ends, std::span<const int> roots,
                                    std::span<const MatrixRef> outputs, ReduceOp op = ReduceOp::sum,
                                    const Options& options = {});

/// Reduces a tile into the root's output. The others' is ignored, and may be empty.
SYMMEM_API Algorithm tile_reduce(const Group& group, const ConstMatrixRef& input,
                                 const MatrixRef& output, int root, ReduceOp op = ReduceOp::sum,
                                 const Options& options = {});

/// Reduces `inputs[i]` onto `roots[i]`; `outputs` are this rank's tiles, in order. Consecutive
/// tiles of one shape with different roots are reduced at the same time.
SYMMEM_API Algorithm tile_reduce(const Group& group, std::span<const ConstMatrixRef> inputs,
                                 std::span<const int> roots, std::span<const MatrixRef> outputs,
                                 ReduceOp op = ReduceOp::sum, const Options& options = {});

// Between two ranks. Messages from one rank to another on a lane arrive in order, and each must
// have the type and count that its receiver expects. A send may wait for its receive.

SYMMEM_API void send(const Group& group, ConstDataRef input, int to, const Options& options = {});
SYMMEM_API void receive(const Group& group, DataRef output, int from, const Options& options = {});
/// Both at once, so that a ring of them cannot deadlock.
SYMMEM_API void send_receive(const Group& group, ConstDataRef input, int to, DataRef output,
                             int from, const Options& options = {});

// Local.

/// A copy between host memory, the group's device and peers' views, in stream order. It lets one
/// program fill and read buffers on any backend.
SYMMEM_API void copy(const Group& group, ConstDataRef source, DataRef destination,
                     const Options& options = {});

/// Stores `value` after all of the stream's earlier writes, without a kernel. The word may be a
/// peer's.
SYMMEM_API void write_value(const Group& group, std::uint32_t* word, std::uint32_t value,
                            const Options& options = {});

}  // namespace symmem
