#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <optional>

#include <symmem/types.hpp>

#include "exec/executor.hpp"
#include "protocol/protocol.hpp"

// What each family's plan.hpp chooses its algorithm with. A family's planner throws
// invalid_argument if the options force an algorithm that cannot do the work.
namespace symmem::detail {

struct Workload {
  /// What one rank gives another.
  std::size_t bytes = 0;
  bool symmetric_input = false;
  bool symmetric_output = false;
  /// Whether the operand has a multicast address, and the switch can do the call's work on it.
  bool multicast_input = false;
  bool multicast_output = false;
  /// Whether results replace input that peers would read.
  bool overwrites_input = false;
  /// Whether it is a sum of float32, float16 or bfloat16.
  bool sums_floats = false;
  /// Whether every rank sends to every other, and this rank's operands start at whole packets.
  bool is_aligned_among_all = false;
  /// Whether the group has asked for the switch's sums, and can have them.
  bool prefers_switch = false;
};

struct Plan {
  Algorithm algorithm;
  const Protocol* protocol;
  int blocks = 1;
  std::size_t piece_bytes = 0;
  int parts = 1;
  /// Set for a plan that only holds if every rank has it.
  std::optional<CommonPlan> fallback = {};
  /// See Call::workers.
  int workers = 0;
  /// See CommonPlan.
  bool has_two_shots = false;

  [[nodiscard]] CommonPlan common() const {
    return fallback.value_or(CommonPlan{algorithm, has_two_shots, blocks, piece_bytes});
  }

  /// Each block of the ordinary plan needs its counterpart here, even one that has no piece.
  [[nodiscard]] Plan or_else(const Plan& ordinary) const {
    const int enough = std::max(blocks, ordinary.blocks);
    return {algorithm, protocol, enough, piece_bytes, parts, ordinary.common(), workers};
  }
};

/// Puts the plan into a call.
inline void follow(const Plan& plan, Call& call) {
  call.algorithm = plan.algorithm;
  call.piece_bytes = plan.piece_bytes;
  call.part_shift = std::countr_zero(static_cast<unsigned>(plan.parts));
  call.workers = plan.workers;
  call.common = plan.common();
}

/// The signature of a call with that plan.
inline Signature sign(SignatureFields fields, const Plan& plan) {
  const CommonPlan common = plan.common();
  fields.algorithm = common.algorithm;
  fields.blocks = common.blocks;
  fields.own_algorithm = plan.algorithm;
  fields.own_blocks = plan.blocks;
  if (!plan.fallback) {
    // They do not matter, and ranks whose signatures are equal throughout are fastest.
    fields.overwrites_input = false;
    fields.input = fields.output = kOrdinaryMemory;
  }
  return pack(fields);
}

/// Whether the library chooses. Where multicast cannot be had, asking for it leaves the choice
/// open.
bool is_open(const Options& options);

/// Spreads `bytes` evenly over `owners` ranks' blocks, in as few rounds of `round_bytes` as can be.
Plan spread(Plan plan, const Geometry& geometry, const Options& options, std::size_t bytes,
            std::size_t owners, std::size_t round_bytes);

/// What a rank's packets carry, which decides how many fit the mailbox and how they go.
struct Payload {
  /// Whether a GPU sends it marked, at full width.
  bool is_marked = false;
  /// How many times wider than the input a two-shot's results are; 0 if it has no two-shot.
  std::size_t results = 0;
};
/// The most bytes that one rank can send in all.
inline std::size_t most_packet_bytes(const Geometry& geometry, Payload payload = {}) {
  const std::size_t flagged = geometry.layout.payload_bytes;
  if (!geometry.on_gpu || !payload.is_marked) return flagged;
  if (payload.results == 0) return 2 * flagged;
  return std::max(2 * flagged, geometry.world_size * (2 * flagged / (1 + payload.results) /
                                                      kChunkBytes * kChunkBytes));
}

/// Whether the library chooses packets for `bytes` from one rank to another, under that threshold.
bool suits_packets(const Geometry& geometry, std::size_t bytes, Threshold threshold,
                   Payload payload);
Plan plan_packets(const Protocol* protocol, const Geometry& geometry, std::size_t bytes,
                  const Options& options, Payload payload = {});

std::size_t round_down_to_lines(std::size_t bytes);

void require_symmetric(bool is_symmetric, Algorithm algorithm, const char* operand);
void require_fits_mailbox(const Geometry& geometry, std::size_t bytes, Payload payload = {});
/// Throws unless it is an enumerator.
void check_algorithm(Algorithm algorithm);
[[noreturn]] void reject_algorithm(Algorithm algorithm);

/// For calls that work mostly on this GPU's own memory, which takes more blocks than a link does.
inline Geometry for_local_work(Geometry geometry) {
  geometry.most_blocks = std::max(geometry.most_blocks, geometry.most_local_blocks);
  return geometry;
}

/// Enough for that many independent items, within the call's limit. On the CPU, one.
int blocks_for(const Geometry& geometry, std::size_t items, const Options& options);
/// The same, but on the CPU as many of its threads as work of that size is worth. For a call that
/// meets the peers, `bytes` must be the same on all. Sizes that may go as packets get one.
int blocks_for(const Geometry& geometry, std::size_t items, std::size_t bytes,
               const Options& options);

}  // namespace symmem::detail
