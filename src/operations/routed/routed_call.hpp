#pragma once

#include <optional>

#include <symmem/array_ref.hpp>
#include <symmem/group.hpp>

#include "protocol/call.hpp"

namespace symmem::detail {

/// A collective in which senders give each receiver one shard, as the caller describes it.
struct RoutedRequest {
  Operation operation;
  ConstMatrixRef input;
  MatrixRef output;
  /// How each is cut into a shard per rank, if it is.
  std::optional<Axis> input_axis = {};
  std::optional<Axis> output_axis = {};
  /// Set if the receiver reduces its shards.
  std::optional<ReduceOp> op = {};
  /// At most one of these is set.
  std::optional<int> only_sender = {};
  std::optional<int> only_receiver = {};
  /// Whether the caller gave arrays, so that every rank's shards are contiguous.
  bool is_flat = false;
};

Algorithm run_routed(const Group& group, const RoutedRequest& request, const Options& options);

}  // namespace symmem::detail
