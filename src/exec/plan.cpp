#include "exec/plan.hpp"

#include <algorithm>
#include <bit>

#include "exec/limits.hpp"
#include "exec/thresholds.hpp"
#include "protocol/norm_rows.hpp"
#include "support/errors.hpp"
#include "support/rounding.hpp"
#include "support/text.hpp"

namespace symmem::detail {
namespace {

/// Where multicast cannot be had, asking for it leaves the choice open.
bool is_open(const Options& options) {
  return options.algorithm == Algorithm::automatic || options.algorithm == Algorithm::multicast;
}

std::size_t round_down_to_lines(std::size_t bytes) {
  return bytes / kLinePair * kLinePair;
}

/// Spreads `bytes` evenly over `owners` ranks' blocks, in as few rounds of `round_bytes` as can be.
Plan spread(Plan plan, const Geometry& geometry, const Options& options, std::size_t bytes,
            std::size_t owners, std::size_t round_bytes) {
  constexpr std::size_t kLeastBlockBytes = std::size_t{kBulkThreads} * 16;
  if (geometry.on_gpu) {
    plan.blocks = blocks_for(geometry, divide_up(bytes, owners * kLeastBlockBytes), options);
  }
  const std::size_t pieces = owners * plan.blocks;
  std::size_t rounds = 1;
  if (round_bytes != kAlways && bytes != 0) {
    rounds = divide_up(bytes, round_down_to_lines(round_bytes / pieces) * pieces);
  }
  plan.piece_bytes = round_up(divide_up(bytes, rounds * pieces), kLinePair);
  return plan;
}

void require_symmetric(bool is_symmetric, Algorithm algorithm, const char* operand) {
  if (is_symmetric) return;
  reject(to_string(algorithm), " needs a symmetric ", operand,
         "; rendezvous it first, or use staged or auto");
}

void require_fits_mailbox(const Geometry& geometry, std::size_t bytes) {
  if (bytes <= geometry.layout.payload_bytes) return;
  reject("packet takes at most ", format_size(geometry.layout.payload_bytes), ", not ",
         format_size(bytes), "; use staged or auto");
}

[[noreturn]] void reject_algorithm(Algorithm algorithm) {
  if (algorithm > Algorithm::copy_engine)
    reject(static_cast<int>(algorithm), " is not an Algorithm");
  reject(to_string(algorithm), " cannot do this operation on these operands; use staged or auto");
}

Plan plan_packets(Protocol protocol, const Geometry& geometry, std::size_t bytes,
                  const Options& options) {
  const std::size_t blocks = divide_up(bytes, kPacketWorkers * sizeof(std::uint64_t));
  return {Algorithm::packet, protocol, blocks_for(geometry, blocks, options)};
}

Algorithm choose_all_reduce(const Thresholds& row, const Workload& work) {
  if (work.symmetric_input && work.symmetric_output) {
    if (work.bytes <= row.packet_if_symmetric) return Algorithm::packet;
    return work.bytes <= row.one_shot_if_symmetric ? Algorithm::one_shot : Algorithm::two_shot;
  }
  if (work.bytes <= (work.symmetric_input ? row.packet_if_symmetric : row.packet_otherwise)) {
    return Algorithm::packet;
  }
  return work.symmetric_input && work.bytes <= row.one_shot_otherwise ? Algorithm::one_shot
                                                                      : Algorithm::staged;
}

Algorithm choose_norm(const Thresholds& row, const Workload& work) {
  if (work.bytes <= (work.symmetric_input ? row.norm_packet : row.packet_otherwise))
    return Algorithm::packet;
  if (!work.symmetric_input) return Algorithm::staged;
  return work.bytes <= row.norm_one_shot ? Algorithm::one_shot : Algorithm::two_shot;
}

}  // namespace

int blocks_for(const Geometry& geometry, std::size_t items, const Options& options) {
  const int most = options.max_blocks == 0 ? geometry.most_blocks
                                           : std::min(options.max_blocks, geometry.most_blocks);
  return static_cast<int>(std::clamp<std::size_t>(items, 1, most));
}

Plan plan_all_reduce(const Geometry& geometry, const Workload& work, const Options& options) {
  const auto ranks = static_cast<std::size_t>(geometry.world_size);
  const auto over = [&](Algorithm algorithm, Protocol protocol, std::size_t owners,
                        std::size_t round_bytes) {
    return spread({algorithm, protocol}, geometry, options, work.bytes, owners, round_bytes);
  };
  if (options.algorithm == Algorithm::multicast && work.multicast_input) {
    return work.multicast_output
               ? over(Algorithm::multicast, Protocol::multicast_all_reduce, ranks, kAlways)
               : over(Algorithm::multicast, Protocol::multicast_reduce, 1, kAlways);
  }
  const Algorithm algorithm =
      is_open(options) ? choose_all_reduce(geometry.thresholds, work) : options.algorithm;
  const std::size_t staging = geometry.layout.staging_bytes;
  switch (algorithm) {
    case Algorithm::packet:
      require_fits_mailbox(geometry, work.bytes);
      return plan_packets(Protocol::reduce_packet, geometry, work.bytes, options);
    case Algorithm::one_shot:
      require_symmetric(work.symmetric_input, algorithm, "input");
      return over(algorithm, Protocol::reduce_direct, 1, work.overwrites_input ? staging : kAlways);
    case Algorithm::two_shot:
      require_symmetric(work.symmetric_input, algorithm, "input");
      require_symmetric(work.symmetric_output, algorithm, "output");
      return over(algorithm, Protocol::all_reduce_two_shot, ranks, kAlways);
    case Algorithm::staged: return over(algorithm, Protocol::all_reduce_staged, ranks, staging);
    default: reject_algorithm(algorithm);
  }
}

Plan plan_route(const Geometry& geometry, const Workload& work, RouteKind kind,
                const Options& options) {
  const auto over = [&](Algorithm algorithm, Protocol reducing, Protocol moving,
                        std::size_t round_bytes) {
    return spread({algorithm, kind.reduces ? reducing : moving}, geometry, options, work.bytes, 1,
                  round_bytes);
  };
  if (options.algorithm == Algorithm::multicast &&
      (work.multicast_input || work.multicast_output)) {
    return over(Algorithm::multicast, Protocol::multicast_reduce, Protocol::multicast_gather,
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
      return plan_packets(kind.reduces ? Protocol::reduce_packet : Protocol::move_packet, geometry,
                          work.bytes, options);
    case Algorithm::copy_engine:
      if (!kind.has_copy_engine_form) break;
      require_symmetric(work.symmetric_input, algorithm, "input");
      if (geometry.on_gpu) {
        return over(algorithm, Protocol::reduce_direct, Protocol::meet, kLandingBytes / ranks);
      }
      [[fallthrough]];
    case Algorithm::one_shot:
      if (work.overwrites_input) break;
      require_symmetric(work.symmetric_input, algorithm, "input");
      return over(Algorithm::one_shot, Protocol::reduce_direct, Protocol::move_direct, kAlways);
    case Algorithm::staged:
      return over(algorithm, Protocol::reduce_staged, Protocol::move_staged, staging / 2 / slots);
    default: break;
  }
  reject_algorithm(algorithm);
}

Plan plan_split_moves(const Geometry& geometry, bool symmetric_input, const Options& options) {
  const Algorithm algorithm = !is_open(options) ? options.algorithm
                              : symmetric_input ? Algorithm::one_shot
                                                : Algorithm::staged;
  const int blocks = blocks_for(geometry, kAlways, options);
  if (algorithm == Algorithm::one_shot) {
    require_symmetric(symmetric_input, algorithm, "input");
    return {algorithm, Protocol::move_splits_direct, blocks};
  }
  if (algorithm != Algorithm::staged) reject_algorithm(algorithm);
  return {algorithm, Protocol::move_splits_staged, blocks,
          round_down_to_lines(geometry.layout.staging_bytes / 2 / geometry.world_size / blocks)};
}

Plan plan_norm(const Geometry& geometry, const Workload& work, std::size_t rows,
               std::size_t columns, const Options& options) {
  const Algorithm algorithm =
      is_open(options) ? choose_norm(geometry.thresholds, work) : options.algorithm;
  const std::size_t with_scratch =
      geometry.layout.staging_bytes / (RowScratch::kRows * RowScratch::row_bytes(columns));
  const int blocks = blocks_for(geometry, std::min(rows, with_scratch), options);
  // One SM is slow to move a row, so a few rows are spread over all that there are.
  const std::size_t spare =
      blocks_for(geometry, with_scratch, options) / std::max<std::size_t>(rows, 1);
  const int parts = rows == 0 ? 1
                              : static_cast<int>(std::bit_floor(
                                    std::clamp<std::size_t>(spare, 1, geometry.most_row_parts)));
  switch (algorithm) {
    case Algorithm::packet:
      require_fits_mailbox(geometry, work.bytes);
      return {algorithm, Protocol::norm_packet, blocks * parts, 0, parts};
    case Algorithm::one_shot:
      require_symmetric(work.symmetric_input, algorithm, "input");
      return {algorithm, Protocol::norm_direct, blocks * parts, 0, parts};
    case Algorithm::two_shot:
      require_symmetric(work.symmetric_input, algorithm, "input");
      [[fallthrough]];
    case Algorithm::staged: return {algorithm, Protocol::norm_sliced, blocks};
    default: reject_algorithm(algorithm);
  }
}

}  // namespace symmem::detail
