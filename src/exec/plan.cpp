#include "exec/plan.hpp"

#include <algorithm>
#include <array>

#include "exec/cuda/kernel_abi.hpp"
#include "support/errors.hpp"
#include "support/rounding.hpp"
#include "support/text.hpp"

namespace symmem::detail {
namespace {

/// The largest sizes at which an algorithm is chosen. Above them, symmetric operands take two_shot
/// and all others staged.
struct Thresholds {
  int up_to_ranks;
  /// When two_shot would be possible.
  std::size_t packet_if_symmetric;
  std::size_t packet_otherwise;
  /// When only the input is symmetric.
  std::size_t one_shot;
};

constexpr std::size_t kAlways = ~std::size_t{0};

// clang-format off
constexpr std::array<Thresholds, 4> kOnHost{{
  // ranks     packet, symmetric  packet, otherwise  one_shot
  {2,          2 * kKiB,          32 * kKiB,         kAlways},
  {4,          1 * kKiB,          8 * kKiB,          16 * kKiB},
  {8,          512,               4 * kKiB,          8 * kKiB},
  {kMaxRanks,  256,               1 * kKiB,          2 * kKiB},
}};
constexpr std::array<Thresholds, 4> kOnGpu{{
  {2,          256 * kKiB,        512 * kKiB,        kAlways},
  {4,          128 * kKiB,        256 * kKiB,        512 * kKiB},
  {8,          32 * kKiB,         128 * kKiB,        256 * kKiB},
  {kMaxRanks,  8 * kKiB,          16 * kKiB,         32 * kKiB},
}};
// clang-format on

Algorithm choose(const Geometry& geometry, const Workload& work) {
  const Thresholds* row = (geometry.on_gpu ? kOnGpu : kOnHost).data();
  while (row->up_to_ranks < geometry.world_size) ++row;
  if (work.symmetric_input && work.symmetric_output) {
    return work.bytes <= row->packet_if_symmetric ? Algorithm::packet : Algorithm::two_shot;
  }
  if (work.bytes <= row->packet_otherwise) return Algorithm::packet;
  return work.symmetric_input && work.bytes <= row->one_shot ? Algorithm::one_shot
                                                             : Algorithm::staged;
}

/// Spreads `bytes` evenly over `owners` ranks' blocks, in as few rounds of `round_bytes` as can be.
Plan split(Algorithm algorithm, std::size_t bytes, std::size_t owners, std::size_t round_bytes,
           std::size_t most_blocks) {
  constexpr std::size_t kLeastBlockBytes = std::size_t{kBulkThreads} * 16;
  const std::size_t blocks =
      std::clamp<std::size_t>(divide_up(bytes, owners * kLeastBlockBytes), 1, most_blocks);
  const std::size_t pieces = owners * blocks;
  std::size_t rounds = 1;
  if (round_bytes != kAlways && bytes != 0) {
    rounds = divide_up(bytes, round_bytes / pieces / kLinePair * kLinePair * pieces);
  }
  return {algorithm, static_cast<int>(blocks),
          round_up(divide_up(bytes, rounds * pieces), kLinePair)};
}

[[noreturn]] void reject_ordinary(Algorithm algorithm, const char* operand) {
  reject(to_string(algorithm), " needs a symmetric ", operand,
         "; rendezvous it first, or use staged or auto");
}

}  // namespace

Plan plan_all_reduce(const Geometry& geometry, const Workload& work, const Options& options) {
  const Algorithm algorithm =
      options.algorithm == Algorithm::automatic ? choose(geometry, work) : options.algorithm;
  const auto most_blocks = static_cast<std::size_t>(
      options.max_blocks == 0 ? geometry.most_blocks
                              : std::min(options.max_blocks, geometry.most_blocks));
  const auto ranks = static_cast<std::size_t>(geometry.world_size);
  const std::size_t staging = geometry.layout.staging_bytes;
  switch (algorithm) {
    case Algorithm::packet: {
      if (work.bytes > geometry.layout.payload_bytes) {
        reject("packet takes at most ", format_size(geometry.layout.payload_bytes), ", not ",
               format_size(work.bytes), "; use staged or auto");
      }
      const std::size_t blocks = divide_up(work.bytes, kPacketThreads * sizeof(std::uint64_t));
      return {algorithm, static_cast<int>(std::clamp<std::size_t>(blocks, 1, most_blocks)), 0};
    }
    case Algorithm::one_shot:
      if (!work.symmetric_input) reject_ordinary(algorithm, "input");
      return split(algorithm, work.bytes, 1, work.in_place ? staging : kAlways, most_blocks);
    case Algorithm::two_shot:
      if (!work.symmetric_input) reject_ordinary(algorithm, "input");
      if (!work.symmetric_output) reject_ordinary(algorithm, "output");
      return split(algorithm, work.bytes, ranks, kAlways, most_blocks);
    case Algorithm::staged: return split(algorithm, work.bytes, ranks, staging, most_blocks);
    default: reject(static_cast<int>(algorithm), " is not an Algorithm");
  }
}

}  // namespace symmem::detail
