#pragma once

#include <cstddef>

#include <symmem/device/config.hpp>

#include "protocol/call.hpp"

// What the kernels and the code that launches them agree on.
namespace symmem::detail {

/// The one parameter of a protocol's kernel. Peers' addresses travel in it, which spares the kernel
/// a dependent load.
struct KernelArguments {
  Call call;
  std::byte* lanes[kMaxRanks];
  std::byte* inputs[kMaxRanks];
  std::byte* outputs[kMaxRanks];

  [[nodiscard]] SYMMEM_INLINE Remote remote() const {
    return {{lanes, 0}, {inputs, 0}, {outputs, 0}};
  }
};

inline constexpr int kPadThreads = 96;
inline constexpr int kMostBlocks = 256;

}  // namespace symmem::detail
