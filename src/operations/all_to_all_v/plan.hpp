#pragma once

#include "exec/plan.hpp"
#include "operations/all_to_all_v/protocol.hpp"

namespace symmem::detail {

/// The half that moves the rows. A GPU's host knows no sizes; the CPU's threads go by `bytes`.
inline Plan plan_split_moves(const Geometry& geometry, bool symmetric_input, const Options& options,
                             std::size_t bytes = 0) {
  const Algorithm algorithm = !is_open(options) ? options.algorithm
                              : symmetric_input ? Algorithm::one_shot
                                                : Algorithm::staged;
  const int blocks = blocks_for(geometry, kAlways, bytes, options);
  const int sharers = geometry.on_gpu ? blocks : geometry.most_blocks;
  const Plan staged{
      Algorithm::staged, &protocols::move_splits_staged, blocks,
      round_down_to_lines(geometry.layout.staging_bytes / 2 / geometry.world_size / sharers)};
  if (algorithm == Algorithm::staged) return staged;
  if (algorithm != Algorithm::one_shot) reject_algorithm(algorithm);
  require_symmetric(symmetric_input, algorithm, "input");
  return Plan{algorithm, &protocols::move_splits_direct, blocks}.or_else(staged);
}

}  // namespace symmem::detail
