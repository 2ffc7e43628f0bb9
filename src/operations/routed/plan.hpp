#pragma once

#include "exec/limits.hpp"
#include "exec/plan.hpp"
#include "operations/barrier/protocol.hpp"
#include "operations/routed/protocol.hpp"
#include "protocol/common.hpp"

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
  const auto ranks = static_cast<std::size_t>(geometry.world_size);
  const std::size_t slots = kind.is_shared ? 1 : ranks;
  const Thresholds& row = geometry.thresholds;
  const auto suits_packets = [&](std::size_t threshold) {
    return kind.is_flat && work.bytes <= threshold &&
           work.bytes * slots <= geometry.layout.payload_bytes;
  };
  const auto packets = [&] {
    return plan_packets(kind.reduces ? &protocols::reduce_packet : &protocols::move_packet,
                        geometry, work.bytes, options);
  };
  const auto staged = [&] {
    return over(Algorithm::staged, &protocols::reduce_staged, &protocols::move_staged,
                geometry.layout.staging_bytes / 2 / slots);
  };
  const auto direct = [&](Algorithm algorithm, const Protocol* reducing, const Protocol* moving) {
    return over(algorithm, reducing, moving, kAlways)
        .or_else(suits_packets(row.packet_otherwise) ? packets() : staged());
  };
  if (options.algorithm == Algorithm::multicast &&
      (work.multicast_input || work.multicast_output)) {
    return direct(Algorithm::multicast, &protocols::multicast_reduce, &protocols::multicast_gather);
  }
  Algorithm algorithm = options.algorithm;
  if (is_open(options)) {
    const bool can_pull = work.symmetric_input && !work.overwrites_input;
    algorithm = suits_packets(can_pull ? row.packet_if_symmetric : row.packet_otherwise)
                    ? Algorithm::packet
                : can_pull ? Algorithm::one_shot
                           : Algorithm::staged;
  }
  switch (algorithm) {
    case Algorithm::packet:
      if (!kind.is_flat) break;
      require_fits_mailbox(geometry, work.bytes * slots);
      return packets();
    case Algorithm::copy_engine:
      if (!kind.has_copy_engine_form) break;
      require_symmetric(work.symmetric_input, algorithm, "input");
      if (geometry.on_gpu) {
        return over(algorithm, &protocols::fold_arrays, nullptr, kCopyEngineBytes / ranks);
      }
      [[fallthrough]];
    case Algorithm::one_shot:
      if (work.overwrites_input) break;
      require_symmetric(work.symmetric_input, algorithm, "input");
      return direct(Algorithm::one_shot, &protocols::reduce_direct, &protocols::move_direct);
    case Algorithm::staged: return staged();
    default: break;
  }
  reject_algorithm(algorithm);
}

}  // namespace symmem::detail
