#include "exec/plan.hpp"

#include <algorithm>

#include "exec/thresholds.hpp"
#include "support/errors.hpp"
#include "support/rounding.hpp"
#include "support/text.hpp"

namespace symmem::detail {

bool is_open(const Options& options) {
  return options.algorithm == Algorithm::automatic || options.algorithm == Algorithm::multicast ||
         options.algorithm == Algorithm::engine;
}

std::size_t round_down_to_lines(std::size_t bytes) {
  return bytes / kLinePair * kLinePair;
}

Plan spread(Plan plan, const Geometry& geometry, const Options& options, std::size_t bytes,
            std::size_t owners, std::size_t round_bytes) {
  constexpr std::size_t kLeastBlockBytes = std::size_t{kBulkThreads} * 16;
  if (geometry.on_gpu) {
    plan.blocks = blocks_for(geometry, divide_up(bytes, owners * kLeastBlockBytes), options);
  } else if (geometry.most_blocks > 1) {
    plan.blocks = blocks_for(geometry, kAlways, bytes, options);
    // A thread keeps to its own part of the staging area, which stays in its cache.
    if (round_bytes != kAlways) round_bytes = round_bytes / geometry.most_blocks * plan.blocks;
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

void require_fits_mailbox(const Geometry& geometry, std::size_t bytes, Payload payload) {
  const std::size_t most = most_packet_bytes(geometry, payload);
  if (bytes <= most) return;
  reject("packet takes at most ", format_size(most), ", not ", format_size(bytes),
         "; use staged or auto");
}

void check_algorithm(Algorithm algorithm) {
  if (to_string(algorithm) == "invalid")
    reject(static_cast<int>(algorithm), " is not an Algorithm");
}

void reject_algorithm(Algorithm algorithm) {
  check_algorithm(algorithm);
  reject(to_string(algorithm), " cannot do this operation on these operands; use staged or auto");
}

bool suits_packets(const Geometry& geometry, std::size_t bytes, Threshold threshold,
                   Payload payload) {
  // The thresholds are those of sums that have a two-shot. Other packets lose sooner, and sooner
  // still to a form that reads in place.
  const std::size_t share = !geometry.on_gpu || payload.results != 0     ? 1
                            : threshold == &Thresholds::packet_otherwise ? 2
                                                                         : 4;
  return bytes <= geometry.thresholds.*threshold &&
         bytes <= most_packet_bytes(geometry, payload) / share;
}

Plan plan_packets(const Protocol* protocol, const Geometry& geometry, std::size_t bytes,
                  const Options& options, Payload payload) {
  Plan plan{Algorithm::packet, protocol};
  if (!geometry.on_gpu) return plan;
  constexpr std::size_t kLeastWorkers = 128;
  constexpr std::size_t kWarp = 32;
  const auto ranks = static_cast<std::size_t>(geometry.world_size);
  // It is also quicker than a second packet for each thread.
  const std::size_t at_once = sizeof(Packet) * kBulkThreads * geometry.most_blocks;
  const bool is_two_shot =
      payload.results != 0 &&
      (ranks * bytes > (1 + payload.results) * bytes + geometry.crossing_bytes ||
       bytes > (payload.results == 1 ? at_once : kAlways) ||
       bytes > most_packet_bytes(geometry, {true, 0}));
  const std::size_t piece = is_two_shot ? divide_up(bytes, ranks) : bytes;
  plan.piece_bytes = round_up(piece, is_two_shot ? kLinePair : sizeof(Packet));
  const std::size_t packets = divide_up(piece, sizeof(Packet) / (payload.is_marked ? 1 : 2));
  plan.blocks = blocks_for(geometry, divide_up(packets, kLeastWorkers), options);
  const std::size_t each = divide_up(packets, static_cast<std::size_t>(plan.blocks));
  plan.workers =
      static_cast<int>(std::clamp<std::size_t>(round_up(each, kWarp), kWarp, kBulkThreads));
  return plan;
}

int blocks_for(const Geometry& geometry, std::size_t items, const Options& options) {
  return blocks_for(geometry, items, 0, options);
}

int blocks_for(const Geometry& geometry, std::size_t items, std::size_t bytes,
               const Options& options) {
  if (!geometry.on_gpu) {
    if (geometry.cpu_threads == 1 || bytes <= geometry.thresholds.packet_otherwise) return 1;
    items = std::min({items, divide_up(bytes, geometry.grain_bytes),
                      static_cast<std::size_t>(geometry.cpu_threads)});
  }
  const int most = options.max_blocks == 0 ? geometry.most_blocks
                                           : std::min(options.max_blocks, geometry.most_blocks);
  return static_cast<int>(std::clamp<std::size_t>(items, 1, most));
}

}  // namespace symmem::detail
