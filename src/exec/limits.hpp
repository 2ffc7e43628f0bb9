#pragma once

#include <cstddef>

#include <symmem/types.hpp>

#include "support/rounding.hpp"

namespace symmem::detail {

inline constexpr int kMostLanes = 64;
/// The blocks of one call on the CPU.
inline constexpr int kMostCpuThreads = 64;
/// The scratch for one row of a norm fits the smallest staging area.
inline constexpr std::size_t kMostNormColumns = 32768;

inline constexpr std::size_t kCopyEngineBytes = 8 * kMiB;

/// A lane's staging area. On the host it and the chunk that it mirrors fit a core's own cache.
constexpr std::size_t staging_bytes(Device device) noexcept {
  return device.is_cuda() ? 16 * kMiB : 512 * kKiB;
}

}  // namespace symmem::detail
