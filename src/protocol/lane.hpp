#pragma once

#include <cstddef>
#include <cstdint>

#include <symmem/device/config.hpp>

#include "protocol/signature.hpp"

// A lane is one rank's symmetric scratch for one sequence of collectives:
//
//   LaneHeader | mailbox, two halves | barrier flags | fifos | fifos' buffers | tables |
//   copy engines' area | staging
namespace symmem::detail {

/// Two cache lines: CPUs fetch lines in pairs, so writers keep this far apart.
inline constexpr std::size_t kLinePair = 128;

/// The packets that a warp stores at once.
inline constexpr std::uint32_t kChunkBytes = 512;

/// A call adds exactly 1 << kCallShift to a counter, in one share per block. Every block therefore
/// reads the same number of calls, whatever the grid and however late it starts.
inline constexpr int kCallShift = 16;

template <class M>
SYMMEM_INLINE std::uint64_t share_of_call(const M& machine) {
  const auto others = static_cast<std::uint64_t>(machine.blocks() - 1);
  return machine.block() == 0 ? (std::uint64_t{1} << kCallShift) - others : 1;
}

/// Counters live beside the data, not on the host, so that a replayed graph advances them.
struct alignas(kLinePair) LaneHeader {
  std::uint64_t finished;
  std::uint32_t rejected;
  /// Apart, so that no block's reading of the epoch queues behind the other blocks' additions.
  alignas(kLinePair) std::uint64_t started;
  /// On the CPU, which counts no starts: the threads that the rank had at even and at odd calls.
  std::uint32_t cpu_threads[2] = {};

  // Sends and receives, which not all ranks make, are counted apart from collectives.
  alignas(kLinePair) std::uint64_t messages_finished = 0;
  std::uint64_t messages_started = 0;
  std::uint32_t messages_rejected = 0;
};

inline constexpr std::size_t kTableBytes = std::size_t{256} << 10;

/// Offsets from the start of a lane; the same on every rank.
struct LaneLayout {
  static constexpr std::uint32_t kMailbox = sizeof(LaneHeader);
  std::uint32_t mailbox_half_bytes;
  /// The most data that a rank can post in one call.
  std::uint32_t payload_bytes;
  std::uint32_t flags;
  std::uint32_t fifos;
  /// Per pair of ranks and direction.
  std::uint32_t fifo_count;
  /// The frames of a ring, or the messages of a stripe's table. See fifos.hpp.
  std::uint32_t fifo_depth;
  /// Everything before this starts as zeros.
  std::uint32_t fifo_buffers;
  /// What one fifo holds is twice this.
  std::uint32_t fifo_half_bytes;
  /// kTableBytes, for what a call leaves to the next.
  std::uint32_t tables;
  /// For copy engines, which write even after a failure. No peer ever reads it.
  std::uint32_t copy_engine_area;
  std::uint32_t staging;
  std::uint32_t staging_bytes;
  /// Whether the lanes are on several GPUs. A sender then stages data in its receiver's lane, since
  /// a load would cross the link twice. In one memory, reading from the sender's writes less.
  bool has_links = false;
};

}  // namespace symmem::detail
