#include "exec/plan.hpp"

#include <algorithm>

#include "exec/thresholds.hpp"
#include "support/errors.hpp"
#include "support/rounding.hpp"
#include "support/text.hpp"

namespace symmem::detail {

bool is_open(const Options& options) {
  return options.algorithm == Algorithm::automatic || options.algorithm == Algorithm::multicast;
}

std::size_t round_down_to_lines(std::size_t bytes) {
  return bytes / kLinePair * kLinePair;
}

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

void check_algorithm(Algorithm algorithm) {
  if (to_string(algorithm) == "invalid")
    reject(static_cast<int>(algorithm), " is not an Algorithm");
}

void reject_algorithm(Algorithm algorithm) {
  check_algorithm(algorithm);
  reject(to_string(algorithm), " cannot do this operation on these operands; use staged or auto");
}

Plan plan_packets(const Protocol* protocol, const Geometry& geometry, std::size_t bytes,
                  const Options& options) {
  const std::size_t blocks = divide_up(bytes, kPacketWorkers * sizeof(std::uint64_t));
  return {Algorithm::packet, protocol, blocks_for(geometry, blocks, options)};
}

int blocks_for(const Geometry& geometry, std::size_t items, const Options& options) {
  const int most = options.max_blocks == 0 ? geometry.most_blocks
                                           : std::min(options.max_blocks, geometry.most_blocks);
  return static_cast<int>(std::clamp<std::size_t>(items, 1, most));
}

}  // namespace symmem::detail
