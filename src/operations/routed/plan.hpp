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
  /// Whether it is a reduce or a broadcast of an array.
  bool has_two_shot = false;
};

inline bool has_unrolled_size(const Geometry& geometry) {
  const auto ranks = static_cast<unsigned>(geometry.world_size);
  return std::has_single_bit(ranks) && ranks > 1 && ranks <= kMostUnrolledRanks;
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

/// A two-shot through the staging area.
inline Plan plan_staged_two_shot(const Protocol* protocol, const Geometry& geometry,
                                 std::size_t bytes, bool is_rooted, const Options& options) {
  const int owners = owner_count(geometry.world_size, is_rooted);
  std::size_t round_bytes = geometry.layout.staging_bytes;
  if (geometry.on_gpu && !geometry.layout.has_links) {
    // Together the ranks use two areas' worth, which stays in the GPU's cache.
    round_bytes = std::min(round_bytes, 2 * round_bytes / geometry.world_size);
  } else if (geometry.on_gpu) {
    round_bytes = round_bytes / kPipelineAreas / geometry.world_size * owners;
    // The owners' links are idle during the first round, and the root's during the last.
    if (is_rooted) round_bytes = std::min(round_bytes, std::max(bytes / 8, 2 * kMiB));
  }
  Plan plan = spread({Algorithm::staged, protocol}, geometry, options, bytes, owners, round_bytes);
  plan.has_two_shots = true;
  return plan;
}

/// A store through the switch changes no bits, so it needs no asking. It spares a broadcast its
/// second shot. In an all-gather it replaces loads, but also sends a rank its own shard, which
/// costs little only among many.
inline bool gains_from_multicast_stores(const Geometry& geometry, RouteKind kind) {
  return !kind.reduces && geometry.world_size >= (kind.is_rooted ? 3 : 8);
}

/// For `copy_engine`, the plan is that of reducing what its area holds at a time.
inline Plan plan_route(const Geometry& geometry, const Workload& work, RouteKind kind,
                       const Options& options) {
  const auto over = [&](Algorithm algorithm, const Protocol* reducing, const Protocol* moving,
                        std::size_t round_bytes) {
    const int owners =
        algorithm == Algorithm::two_shot ? owner_count(geometry.world_size, true) : 1;
    const Plan plan{algorithm, kind.reduces ? reducing : moving};
    if (geometry.on_gpu || geometry.most_blocks == 1 || kind.reduces || kind.is_rooted) {
      return spread(plan, geometry, options, work.bytes, owners, round_bytes);
    }
    // A thread fetches its part of each peer's shard, and the misses in its cache are what takes
    // time.
    Geometry finer = geometry;
    finer.grain_bytes = divide_up(geometry.grain_bytes, std::max(geometry.world_size - 1, 1));
    return spread(plan, finer, options, work.bytes, owners, round_bytes);
  };
  const auto ranks = static_cast<std::size_t>(geometry.world_size);
  const std::size_t slots = kind.is_shared ? 1 : ranks;
  // Otherwise the root's link would carry the data once for each peer.
  const bool spreads_load = kind.has_two_shot && geometry.on_gpu && ranks > 2;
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
    if (spreads_load && geometry.layout.has_links) {
      return plan_staged_two_shot(
          kind.reduces ? &protocols::reduce_staged : &protocols::move_staged, geometry, work.bytes,
          true, options);
    }
    std::size_t round_bytes =
        geometry.layout.staging_bytes / 2 / (geometry.layout.has_links ? ranks : slots);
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
  const auto choose = [&] {
    if (options.algorithm == Algorithm::multicast &&
        (work.multicast_input || work.multicast_output)) {
      return Algorithm::multicast;
    }
    const bool can_pull =
        work.symmetric_input && !work.overwrites_input && (work.symmetric_output || !spreads_load);
    if (suits(can_pull && !is_one_way ? &Thresholds::packet_if_symmetric
                                      : &Thresholds::packet_otherwise)) {
      return Algorithm::packet;
    }
    if (work.multicast_output && gains_from_multicast_stores(geometry, kind)) {
      return Algorithm::multicast;
    }
    if (!can_pull) return Algorithm::staged;
    return spreads_load ? Algorithm::two_shot : Algorithm::one_shot;
  };
  const Algorithm algorithm = is_open(options) ? choose() : options.algorithm;
  switch (algorithm) {
    case Algorithm::multicast:
      return direct(algorithm, &protocols::reduce_multicast, &protocols::move_multicast);
    case Algorithm::two_shot:
      if (!kind.has_two_shot) break;
      require_symmetric(work.symmetric_input, algorithm, "input");
      require_symmetric(work.symmetric_output, algorithm, "output");
      return direct(algorithm, &protocols::reduce_two_shot, &protocols::move_two_shot);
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
