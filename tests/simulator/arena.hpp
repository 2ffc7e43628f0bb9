#pragma once

#include <cstddef>
#include <cstdint>

#include "support/rounding.hpp"

// Where the simulated ranks' memory lies. After the last rank's come the multicast addresses.
namespace symmem::sim {

inline constexpr int kMostRanks = 5;
inline constexpr int kMulticastRank = kMostRanks;
inline constexpr std::size_t kRankBytes = 2 * detail::kMiB;

/// Offsets in a rank's memory.
inline constexpr std::size_t kFaultFlagsAt = 0;
inline constexpr std::size_t kHealthAt = 128;
/// For each block, its two tables of addresses.
inline constexpr std::size_t kPeerTablesAt = 512;
inline constexpr std::size_t kPadsAt = detail::kKiB;
/// For a user's epoch barrier: each block's counter, and the flags.
inline constexpr std::size_t kEpochsAt = kPadsAt + 512;
inline constexpr std::size_t kEpochFlagsAt = kEpochsAt + 128;
inline constexpr std::size_t kWindowAt = 2 * detail::kKiB;
inline constexpr std::size_t kOperandsAt = 16 * detail::kKiB;
inline constexpr std::size_t kLaneAt = 128 * detail::kKiB;
/// An expert exchange's memory, and each block's tables for it.
inline constexpr std::size_t kWorkspaceAt = 1536 * detail::kKiB;
inline constexpr std::size_t kBlockTablesAt = kWorkspaceAt + 128 * detail::kKiB;
inline constexpr std::size_t kBlockTableBytes = 48 * detail::kKiB;
/// The table of segments, in whose two slots each rank has all its memory.
inline constexpr std::size_t kSegmentsAt = kRankBytes - detail::kKiB;
/// For each block, a line of its own.
inline constexpr std::size_t kSharedAt = kSegmentsAt - detail::kKiB;
inline constexpr std::size_t kSlotLocksAt = kSharedAt - detail::kKiB;

alignas(128) inline std::byte arena[(kMostRanks + 1) * kRankBytes];

template <class T = std::byte>
T* address(int rank, std::size_t offset) {
  return reinterpret_cast<T*>(arena + rank * kRankBytes + offset);
}

/// At least sizeof(arena) for an address outside it.
inline std::size_t position_of(const void* at) {
  return reinterpret_cast<std::uintptr_t>(at) - reinterpret_cast<std::uintptr_t>(arena);
}

inline int owner_of(const void* at) {
  return static_cast<int>(position_of(at) / kRankBytes);
}

/// The same offset on another rank.
template <class T>
T* on_rank(int rank, T* at) {
  return address<T>(rank, position_of(at) % kRankBytes);
}

}  // namespace symmem::sim
