#pragma once

#include <cstddef>
#include <cstdint>
#include <new>

#include <symmem/device/packets.hpp>
#include <symmem/device/watch.hpp>
#include <symmem/types.hpp>

#include "protocol/lane.hpp"
#include "protocol/protocol.hpp"
#include "protocol/signature.hpp"

// What the host hands to a protocol.
namespace symmem::detail {

inline constexpr int kEveryRank = -1;

/// Senders give each receiver a shard of Call::bytes. A receiver reduces its shards, or lays them
/// side by side.
struct Route {
  /// From one receiver's shard to the next in the input; 0 if all get the same.
  std::size_t input_step;
  /// From one sender's shard to the next in the output.
  std::size_t output_step;
  /// A rank, or kEveryRank.
  int sender;
  int receiver;
  bool receives;
  /// Whether all receivers get the same shard.
  bool is_shared;
  /// Whether results replace input that peers read.
  bool overwrites_input;
  /// A shard's rows. A contiguous shard is one row.
  std::size_t row_bytes;
  std::size_t input_pitch;
  std::size_t output_pitch;

  /// An all-reduce's.
  static constexpr Route among_all(std::size_t bytes, bool overwrites_input) {
    return {0, 0, kEveryRank, kEveryRank, true, true, overwrites_input, bytes, 0, 0};
  }
};

/// The plan for ordinary operands: `packet`, or through the staging area. It depends only on what
/// all ranks share, so all can fall back on it. A rank with symmetric operands plans to work on
/// them in place, and does so only if the signatures show that every rank planned the same.
struct CommonPlan {
  Algorithm algorithm = Algorithm::automatic;
  /// If staged: whether slices go by way of their owners.
  bool has_two_shots = false;
  /// No more than any other plan for the call has.
  int blocks = 1;
  /// With packets on a GPU, what a rank's slots for one sender hold. If that is less than the
  /// call's bytes, it is each rank's slice of a two-shot.
  std::size_t piece_bytes = 0;
};

/// One collective on one rank, checked and planned by the host.
struct Call {
  std::byte* lane;
  const std::byte* input;
  std::byte* output;
  std::size_t bytes;
  /// What one block of one rank works on at a time.
  std::size_t piece_bytes;
  CommonPlan common;
  /// Where each rank's segments are mapped, at `slot * world_size + rank`.
  const std::uint64_t* segments;
  /// From the Location of a peer's input to that of the part which this rank reads.
  Location input_shift;
  /// Multicast addresses, if the call is to use them.
  std::byte* multicast_lane;
  const std::byte* multicast_input;
  std::byte* multicast_output;
  int rank;
  int world_size;
  /// 1 << part_shift blocks, the parts, share a row.
  int part_shift;
  /// The threads of a GPU's block that have data to look after; 0 for all that the protocol names.
  int workers;
  Operation operation;
  DataType type;
  ReduceOp op;
  Algorithm algorithm;
  LaneLayout layout;
  device::Watch watch;
  Signature signature;
  Route route;
  /// What only one family's protocols take.
  alignas(8) std::byte arguments[336];

  template <class Arguments>
  Arguments& set(const Arguments& given) {
    static_assert(sizeof(Arguments) <= sizeof(arguments) && alignof(Arguments) <= 8);
    return *new (arguments) Arguments(given);
  }

  template <class Arguments>
  [[nodiscard]] SYMMEM_INLINE const Arguments& as() const {
    return *reinterpret_cast<const Arguments*>(arguments);
  }
};

/// One address for every rank.
struct Peers {
  std::byte* const* bases;
  std::size_t offset;

  SYMMEM_INLINE std::byte* operator[](int rank) const { return bases[rank] + offset; }
};

/// A Call's tables. A protocol that uses `inputs` or `outputs` says what they are.
struct Remote {
  Peers lanes;
  Peers inputs;
  Peers outputs;
};

/// Whether written data is read again soon, or may bypass the cache.
enum class Reuse : std::uint8_t { soon, later };

using device::Packet;
using device::Words;

}  // namespace symmem::detail
