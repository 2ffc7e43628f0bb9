#pragma once

#include "exec/plan.hpp"
#include "operations/all_to_all_v/protocol.hpp"

namespace symmem::detail {

/// The half that moves the rows. It knows no sizes.
inline Plan plan_split_moves(const Geometry& geometry, bool symmetric_input,
                             const Options& options) {
  const Algorithm algorithm = !is_open(options) ? options.algorithm
                              : symmetric_input ? Algorithm::one_shot
                                                : Algorithm::staged;
  const int blocks = blocks_for(geometry, kAlways, options);
  const Plan staged{
      Algorithm::staged, &protocols::move_splits_staged, blocks,
      round_down_to_lines(geometry.layout.staging_bytes / 2 / geometry.world_size / blocks)};
  if (algorithm == Algorithm::staged) return staged;
  if (algorithm != Algorithm::one_shot) reject_algorithm(algorithm);
  require_symmetric(symmetric_input, algorithm, "input");
  return Plan{algorithm, &protocols::move_splits_direct, blocks}.or_else(staged);
}

}  // namespace symmem::detail
