#pragma once

#include <cstddef>

#include <symmem/device/config.hpp>

// What the kernels and the code that launches them agree on.
namespace symmem::detail {

/// Peers' addresses travel as kernel parameters, which spares a kernel one dependent load.
struct AddressTable {
  std::byte* addresses[kMaxRanks];
};

inline constexpr int kBulkThreads = 512;
inline constexpr int kPacketThreads = 256;
inline constexpr int kPadThreads = 96;
inline constexpr int kMostBlocks = 256;

}  // namespace symmem::detail
