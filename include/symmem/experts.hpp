#pragma once

#include <cstddef>
#include <cstdint>

#include <symmem/array_ref.hpp>
#include <symmem/buffer.hpp>
#include <symmem/export.hpp>
#include <symmem/group.hpp>
#include <symmem/types.hpp>

// Exchanges for mixtures of experts, whose counts stay in the memory of the group's device.
//
// Matrices have packed rows, and may have different numbers of them on each rank. Splits are int64
// and count rows. A table of splits and offsets holds n sizes, then the n first rows. Rows of the
// output that receive nothing keep their contents. A negative split, or rows that pass the end of
// an input or output, fail the group on every rank before any row is written.
namespace symmem {

/// `in_splits[r]` rows, packed in rank order, go to rank r. They arrive packed in rank order.
SYMMEM_API Algorithm all_to_all_vdev(const Group& group, const ConstMatrixRef& input,
                                     const MatrixRef& output, ConstArrayRef in_splits,
                                     ArrayRef out_splits_offsets, const Options& options = {});

/// With E experts a rank, `in_splits[r * E + e]` rows go to expert e of rank r. They arrive by
/// expert, then sender, and the table is indexed `e * W + sender`. Each expert's rows are rounded
/// up to a multiple of `major_align`, and an empty expert takes that many, as in PyTorch.
SYMMEM_API Algorithm all_to_all_vdev_2d(const Group& group, const ConstMatrixRef& input,
                                        const MatrixRef& output, ConstArrayRef in_splits,
                                        ArrayRef out_splits_offsets, std::size_t major_align = 1,
                                        const Options& options = {});

/// The inverse of all_to_all_vdev_2d: given its output and table, it restores the packed input.
SYMMEM_API Algorithm all_to_all_vdev_2d_offset(const Group& group, const ConstMatrixRef& input,
                                               const MatrixRef& output,
                                               ConstArrayRef in_splits_offsets,
                                               ArrayRef out_splits_offsets,
                                               const Options& options = {});

struct ExpertOptions {
  /// On all ranks together, a multiple of W. Rank r has the r-th run of them.
  std::size_t experts = 0;
  std::size_t top_k = 0;
  std::size_t hidden = 0;
  /// The most that one rank dispatches in a call.
  std::size_t max_tokens = 0;
  /// The widest type of the rows that dispatch() and combine() will be given.
  DataType type = DataType::bfloat16;
  std::size_t major_align = 1;
};

/// Sends tokens to their experts and brings the results back. It remembers one dispatch, or
/// the caller keeps the routing of each. Copies refer to the same exchange.
class SYMMEM_API ExpertExchange {
 public:
  /// Collective. Reserves symmetric memory for `max_tokens * top_k` rows.
  ExpertExchange(const Group& group, const ExpertOptions& shape, const Options& options = {});

  /// `expert_ids` holds `top_k` int32 or int64 per token. The output is laid out as by
  /// all_to_all_vdev_2d, each sender's rows for an expert in token order.
  void dispatch(const ConstMatrixRef& tokens, ConstArrayRef expert_ids, const MatrixRef& output,
                const Options& options = {}) const;

  /// The table of the last dispatch's output, on the group's device.
  [[nodiscard]] Buffer<std::int64_t> splits_offsets() const { return splits_offsets_; }

  /// `results` is laid out as the last dispatch's output. Each of its tokens gets the sum of its
  /// experts' rows times its `top_k` float32 weights, taken in that order in float32.
  void combine(const ConstMatrixRef& results, ConstArrayRef weights, const MatrixRef& output,
               const Options& options = {}) const;

  // The same two with the routing in the caller's int64 arrays, which dispatch() fills: the table,
  // and for each token and each of its experts, the row in which it was sent.

  void dispatch(const ConstMatrixRef& tokens, ConstArrayRef expert_ids, const MatrixRef& output,
                ArrayRef splits_offsets, ArrayRef positions, const Options& options = {}) const;
  void combine(const ConstMatrixRef& results, ConstArrayRef weights, const MatrixRef& output,
               ConstArrayRef splits_offsets, ConstArrayRef positions,
               const Options& options = {}) const;

 private:
  [[nodiscard]] Buffer<std::int64_t> positions_for(std::size_t tokens) const;

  Group group_;
  ExpertOptions shape_;
  Buffer<std::byte> sorted_;
  Buffer<std::int64_t> splits_offsets_;
  Buffer<std::int64_t> routing_;
};

}  // namespace symmem
