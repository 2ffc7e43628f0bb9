#pragma once

#include <cstdint>

#include <symmem/device/config.hpp>
#include <symmem/device/operations.hpp>

namespace symmem::device {

namespace detail {

/// How a wait ended.
enum class Status : std::uint32_t {
  ok,
  timeout,
  peer_gone,  ///< The peer died, failed or left before it did its part.
  stopped,    ///< The group has failed on this rank.
  mismatch,
  lane_busy,     ///< Two kernels ran on one lane at once.
  out_of_range,  ///< A kernel named a peer or channel that does not exist.
  bad_counts,    ///< Splits or expert indices in device memory were unusable.
  not_atomic,    ///< A kernel added to a word across a link that has no atomics.
};

/// What ranks must agree on about a collective call.
struct Signature {
  static constexpr int kWords = 5;
  std::uint64_t words[kWords];
};

/// What waiting code tells the host when it gives up. The host turns it into an Error.
struct Fault {
  Status status;
  Operation operation;
  std::int32_t peer;
  std::int32_t channel;
  std::uint64_t timeout_ns;
  Signature mine;
  Signature theirs;
};

/// A Fault that the host may read once `written` is set.
struct FaultSlot {
  std::uint32_t written;
  Fault fault;
};

/// Host memory that the group's device can reach too.
struct Health {
  // Written by the host.
  std::uint32_t stopped;
  std::uint32_t gone[(kMaxRanks + 31) / 32];
  // Written by waiting code.
  FaultSlot fatal;
  FaultSlot expired_signal;
  /// The host changes it for as long as its process runs. Zero while nobody sees to that.
  std::uint32_t heartbeat;
};

/// Elects the one writer of each FaultSlot. It is in device memory, since atomics on host memory
/// are not available on every GPU.
struct FaultFlags {
  std::uint32_t fatal;
  std::uint32_t expired_signal;
  /// Set by an expiry in queued work, until the host has raised it and nothing is queued any more.
  std::uint32_t has_unseen_expiry;
  /// The period of the GPU's clock in which a waiting thread last renewed `health`.
  std::uint32_t renewed;
  /// A copy of what the host writes to Health, for the GPU's other waiting threads.
  Health health;
};

struct Watch {
  Health* health;
  FaultFlags* fault_flags;
  std::uint64_t timeout_ns;
  /// Polls before a wait starts to look at the clock and to give up the core.
  std::uint32_t spins;
  /// Whether more work may be queued behind a wait, and cannot know if it expired.
  bool is_queued;
};

}  // namespace detail

/// What a wait needs in order to give up. It comes with Window::view(), and is opaque.
using Watch = detail::Watch;

}  // namespace symmem::device
