#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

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
  /// Whether one rank alone sends, or receives.
  bool is_rooted = false;
};

inline bool has_unrolled_size(const Geometry& geometry) {
  const auto ranks = static_cast<unsigned>(geometry.world_size);
  return std::has_single_bit(ranks) && (ranks & kAllUnrolledRanks) != 0;
}

inline Plan plan_routed_packets(const Geometry& geometry, const Workload& work, bool reduces,
                                bool is_shared, Payload payload, const Options& options) {
  Plan plan = plan_packets(reduces ? &protocols::reduce_packet : &protocols::move_packet, geometry,
                           work.bytes, options, payload);
  const std::size_t data_bytes = payload.is_marked ? sizeof(Marked::Data) : sizeof(Flagged::Data);
  const bool suits_unrolling = geometry.on_gpu && work.is_aligned_among_all &&
                               work.bytes % data_bytes == 0 && has_unrolled_size(geometry) &&

                               plan.piece_bytes <= data_bytes * plan.blocks * plan.workers;
  const bool deals = !is_shared || plan.piece_bytes < work.bytes;
  if (suits_unrolling && work.sums_floats) {
    plan.protocol = deals ? &protocols::sum_dealt_packet : &protocols::sum_shared_packet;
  } else if (suits_unrolling && !reduces && !deals) {
    plan.protocol = &protocols::move_shared_packet;
  }
  return plan;
}

inline bool are_aligned_for_packets(const std::byte* input, const std::byte* output) {
  const auto bits =
      reinterpret_cast<std::uintptr_t>(input) | reinterpret_cast<std::uintptr_t>(output);
  return bits % sizeof(Packet) == 0;
}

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
  // Senders and receivers are then different cores, and work at the same time only if the data
  // comes in several rounds, or in packets, which no barrier follows.
  const bool is_one_way = kind.is_rooted && !geometry.on_gpu;
  const Payload payload{work.sums_floats};
  const auto suits = [&](Threshold threshold) {
    return kind.is_flat && suits_packets(geometry, work.bytes, threshold, payload) &&
           work.bytes * slots <= most_packet_bytes(geometry, payload);
  };
  const auto packets = [&] {
    return plan_routed_packets(geometry, work, kind.reduces, kind.is_shared, payload, options);
  };
  const auto staged = [&] {
    std::size_t round_bytes = geometry.layout.staging_bytes / 2 / slots;
    if (is_one_way) {
      const std::size_t of_thread = std::max(32 * kKiB, work.bytes / 8 / geometry.cpu_threads);
      round_bytes = std::min(round_bytes, of_thread * geometry.most_blocks);
    }
    return over(Algorithm::staged, &protocols::reduce_staged, &protocols::move_staged, round_bytes);
  };
  const auto direct = [&](Algorithm algorithm, const Protocol* reducing, const Protocol* moving) {
    return over(algorithm, reducing, moving, kAlways)
        .or_else(suits(&Thresholds::packet_otherwise) ? packets() : staged());
  };
  if (options.algorithm == Algorithm::multicast &&
      (work.multicast_input || work.multicast_output)) {
    return direct(Algorithm::multicast, &protocols::multicast_reduce, &protocols::multicast_gather);
  }
  Algorithm algorithm = options.algorithm;
  if (is_open(options)) {
    const bool can_pull = work.symmetric_input && !work.overwrites_input;
    algorithm = suits(can_pull && !is_one_way ? &Thresholds::packet_if_symmetric
                                              : &Thresholds::packet_otherwise)
                    ? Algorithm::packet
                : can_pull ? Algorithm::one_shot
                           : Algorithm::staged;
  }
  switch (algorithm) {
    case Algorithm::packet:
      if (!kind.is_flat) break;
      require_fits_mailbox(geometry, work.bytes * slots, payload);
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
