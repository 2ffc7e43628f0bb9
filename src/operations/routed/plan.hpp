#pragma once

#include "exec/limits.hpp"
#include "exec/plan.hpp"
#include "operations/barrier/protocol.hpp"
#include "operations/routed/protocol.hpp"

namespace symmem::detail {

struct RouteKind {
  bool reduces;
  /// As in Route.
  bool is_shared;
  /// Whether shards are contiguous and adjacent on every rank.
  bool is_flat;
  bool has_copy_engine_form;
};

/// For `copy_engine`, the plan is that of reducing what its area holds at a time.
inline Plan plan_route(const Geometry& geometry, const Workload& work, RouteKind kind,
                       const Options& options) {
  const auto over = [&](Algorithm algorithm, const Protocol* reducing, const Protocol* moving,
                        std::size_t round_bytes) {
    return spread({algorithm, kind.reduces ? reducing : moving}, geometry, options, work.bytes, 1,
                  round_bytes);
  };
  if (options.algorithm == Algorithm::multicast &&
      (work.multicast_input || work.multicast_output)) {
    return over(Algorithm::multicast, &protocols::multicast_reduce, &protocols::multicast_gather,
                kAlways);
  }
  const auto ranks = static_cast<std::size_t>(geometry.world_size);
  const std::size_t slots = kind.is_shared ? 1 : ranks;
  Algorithm algorithm = options.algorithm;
  if (is_open(options)) {
    const Thresholds& row = geometry.thresholds;
    const bool can_pull = work.symmetric_input && !work.overwrites_input;
    const bool is_small =
        work.bytes <= (can_pull ? row.packet_if_symmetric : row.packet_otherwise) &&
        work.bytes * slots <= geometry.layout.payload_bytes;
    algorithm = kind.is_flat && is_small ? Algorithm::packet
                : can_pull               ? Algorithm::one_shot
                                         : Algorithm::staged;
  }
  const std::size_t staging = geometry.layout.staging_bytes;
  switch (algorithm) {
    case Algorithm::packet:
      if (!kind.is_flat) break;
      require_fits_mailbox(geometry, work.bytes * slots);
      return plan_packets(kind.reduces ? &protocols::reduce_packet : &protocols::move_packet,
                          geometry, work.bytes, options);
    case Algorithm::copy_engine:
      if (!kind.has_copy_engine_form) break;
      require_symmetric(work.symmetric_input, algorithm, "input");
      if (geometry.on_gpu) {
        return over(algorithm, &protocols::reduce_direct, &protocols::exchange_signatures,
                    kCopyEngineBytes / ranks);
      }
      [[fallthrough]];
    case Algorithm::one_shot:
      if (work.overwrites_input) break;
      require_symmetric(work.symmetric_input, algorithm, "input");
      return over(Algorithm::one_shot, &protocols::reduce_direct, &protocols::move_direct, kAlways);
    case Algorithm::staged:
      return over(algorithm, &protocols::reduce_staged, &protocols::move_staged,
                  staging / 2 / slots);
    default: break;
  }
  reject_algorithm(algorithm);
}

}  // namespace symmem::detail
