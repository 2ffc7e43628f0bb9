#pragma once

#include <algorithm>
#include <bit>

#include "exec/plan.hpp"
#include "operations/rms_norm/protocol.hpp"

namespace symmem::detail {

inline Algorithm choose_norm(const Thresholds& row, const Workload& work) {
  if (work.bytes <= (work.symmetric_input ? row.norm_packet : row.packet_otherwise))
    return Algorithm::packet;
  if (!work.symmetric_input) return Algorithm::staged;
  return work.bytes <= row.norm_one_shot ? Algorithm::one_shot : Algorithm::two_shot;
}

/// The work's bytes count whole packs.
inline Plan plan_norm(const Geometry& geometry, const Workload& work, std::size_t rows,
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
  const Plan packets{Algorithm::packet, &protocols::norm_packet, blocks * parts, 0, parts};
  const Plan staged{Algorithm::staged, &protocols::norm_staged, blocks};
  // A direct plan has the grid of the one that it falls back on, unless that sends packets.
  const Plan& ordinary = work.bytes <= geometry.thresholds.packet_otherwise ? packets : staged;
  switch (algorithm) {
    case Algorithm::packet: require_fits_mailbox(geometry, work.bytes); return packets;
    case Algorithm::one_shot:
      require_symmetric(work.symmetric_input, algorithm, "input");
      return Plan{algorithm, &protocols::norm_one_shot, ordinary.blocks, 0, ordinary.parts}.or_else(
          ordinary);
    case Algorithm::two_shot:
      require_symmetric(work.symmetric_input, algorithm, "input");
      return Plan{algorithm, &protocols::norm_two_shot, blocks}.or_else(ordinary);
    case Algorithm::staged: return staged;
    default: reject_algorithm(algorithm);
  }
}

}  // namespace symmem::detail
