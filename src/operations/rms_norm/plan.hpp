#pragma once

#include <algorithm>
#include <bit>

#include "exec/plan.hpp"
#include "operations/rms_norm/protocol.hpp"
#include "operations/routed/plan.hpp"

namespace symmem::detail {

struct NormPlan {
  Plan plan;
  std::uint32_t rows_per_round;
};

/// The blocks that the staging area has room for.
inline std::size_t most_norm_blocks(const Geometry& geometry, std::uint32_t columns) {
  return geometry.layout.staging_bytes / RoundScratch::block_bytes(columns, 1, geometry.world_size);
}

/// For `norm_of_sums`.
inline Plan plan_norm_of_sums(const Geometry& geometry, std::size_t rows, std::uint32_t columns,
                              const Options& options) {
  return {Algorithm::staged, &protocols::norm_of_sums,
          blocks_for(for_local_work(geometry), std::min(rows, most_norm_blocks(geometry, columns)),
                     rows * columns * sizeof(float), options)};
}

inline NormPlan plan_norm(const Geometry& of_group, bool has_symmetric_input, const Norm& norm,
                          std::size_t element_bytes, const Options& options) {
  const std::size_t rows = norm.rows;
  // The epilogue is local work. It takes more blocks as long as each has room for two rows a round.
  Geometry geometry = for_local_work(of_group);
  const auto roomy =
      static_cast<int>(geometry.layout.staging_bytes /
                       RoundScratch::block_bytes(norm.columns, 2, geometry.world_size));
  geometry.most_blocks = std::clamp(roomy, of_group.most_blocks, geometry.most_blocks);
  const std::uint32_t columns = norm.columns;
  const std::size_t bytes = rows * round_up(columns, FloatPack::kSize) * element_bytes;
  const Payload payload{true, columns % FloatPack::kSize == 0 ? sizeof(float) / element_bytes : 0};
  const Thresholds& row = geometry.thresholds;
  const auto suits = [&](Threshold threshold) {
    return suits_packets(geometry, bytes, threshold, payload);
  };
  const auto choose = [&] {
    // On the CPU a copy costs less than taking each row's lines back from their readers.
    const bool reads_in_place =
        has_symmetric_input && (geometry.on_gpu || !norm.overwrites_input ||
                                geometry.world_size > kMostRanksForStagedRows);
    if (suits(reads_in_place ? &Thresholds::norm_packet : &Thresholds::packet_otherwise))
      return Algorithm::packet;
    if (!reads_in_place) return Algorithm::staged;
    return bytes <= row.norm_one_shot ? Algorithm::one_shot : Algorithm::two_shot;
  };

  const std::size_t with_scratch = most_norm_blocks(geometry, columns);
  const int blocks = blocks_for(geometry, std::min(rows, with_scratch), bytes, options);

  // One SM is slow to move a row, so a few rows are spread over all that there are.
  const std::size_t spare =
      blocks_for(geometry, with_scratch, options) / std::max<std::size_t>(rows, 1);
  const int parts = rows == 0 ? 1
                              : static_cast<int>(std::bit_floor(
                                    std::clamp<std::size_t>(spare, 1, geometry.most_row_parts)));
  Plan packets = plan_packets(&protocols::norm_packet, geometry, bytes, options, payload);
  if (geometry.on_gpu) {
    packets.blocks = blocks * parts;
    packets.parts = parts;
    packets.workers = std::min(kRowThreads / parts, kBulkThreads);
  }
  const bool is_two_shot = packets.piece_bytes < bytes;
  const bool suits_grid =
      is_two_shot ? packets.piece_bytes <= sizeof(Packet) * packets.blocks * packets.workers
                  : rows == static_cast<std::size_t>(blocks);
  if (geometry.on_gpu && norm.is_simple && has_unrolled_size(geometry) && suits_grid) {
    packets.protocol = is_two_shot ? &protocols::norm_dealt_packet : &protocols::norm_shared_packet;
  }
  const Plan staged{Algorithm::staged, &protocols::norm_bulk, blocks};
  const Plan& ordinary = suits(&Thresholds::packet_otherwise) ? packets : staged;
  const auto plan = [&](Algorithm algorithm) {
    switch (algorithm) {
      case Algorithm::packet: require_fits_mailbox(geometry, bytes, payload); return packets;
      case Algorithm::one_shot: {
        require_symmetric(has_symmetric_input, algorithm, "input");
        // It has the grid of the plan that it falls back on.
        Plan direct = ordinary;
        direct.algorithm = algorithm;
        direct.protocol = &protocols::norm_bulk;
        return direct.or_else(ordinary);
      }
      case Algorithm::two_shot:
        require_symmetric(has_symmetric_input, algorithm, "input");
        return Plan{algorithm, &protocols::norm_bulk, blocks}.or_else(ordinary);
      case Algorithm::staged: return staged;
      default: reject_algorithm(algorithm);
    }
  };
  const Plan chosen = plan(is_open(options) ? choose() : options.algorithm);

  // More rows between two barriers would push the sums out of the cache. Ranks must agree on
  // this, so it goes by the grid, which their signatures have.
  constexpr std::uint32_t kMostRowsPerRound = 4;
  std::uint32_t rows_per_round = kMostRowsPerRound;
  while (chosen.blocks * RoundScratch::block_bytes(columns, rows_per_round, geometry.world_size) >
         geometry.layout.staging_bytes) {
    --rows_per_round;
  }
  return {chosen, rows_per_round};
}

}  // namespace symmem::detail
