#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/collective.hpp"
#include "protocol/letters.hpp"

// The protocols that belong to no operation. Only pass_letters meets a peer.
namespace symmem::detail {

/// Combines the Call::world_size arrays of Remote::inputs, in order, into the output.
template <class M>
SYMMEM_INLINE bool fold_arrays(const M& machine, const Call& call, const Remote& remote) {
  const Piece piece(call, static_cast<std::size_t>(machine.block()) * call.piece_bytes);
  if (device::has_failed(machine, call.watch)) return false;
  if (piece.bytes == 0) return true;
  machine.reduce([&](int index) -> const std::byte* { return remote.inputs[index] + piece.begin; },
                 call.world_size, [&](int) { return call.output + piece.begin; }, 1, piece.bytes,
                 Reuse::soon);
  return true;
}

/// Applies a Conversion to several runs. Run i goes from input 2i up
/// to input 2i + 1 of the Remote, and to its output 2i. Blocks take their pieces in turn.
template <class M>
SYMMEM_INLINE bool convert_array(const M& machine, const Call& call, const Remote& remote) {
  if (device::has_failed(machine, call.watch)) return false;
  int turn = 0;
  for (int run = 0; run < call.world_size; run += 2) {
    const std::byte* from = remote.inputs[run];
    const auto bytes = static_cast<std::size_t>(remote.inputs[run + 1] - from);
    for (std::size_t start = 0; start < bytes; start += call.piece_bytes) {
      if (turn++ % machine.blocks() != machine.block()) continue;
      const Conversion& conversion = call.as<Conversion>();
      conversion.apply(machine, from + start, remote.outputs[run] + conversion.bytes_for(start),
                       Piece(start, call.piece_bytes, bytes).bytes);
    }
  }
  return true;
}

/// Tries the switch when a group forms. It sums the input, and
/// writes that to all.
template <class M>
SYMMEM_INLINE bool multicast_probe(const M& machine, const Call& call, const Remote&) {
  if constexpr (M::kMulticast) {
    machine.fence_alias();
    machine.multicast_sum(call.type, call.multicast_input, call.multicast_output, call.bytes, true);
    machine.fence_alias();
  }
  return M::kMulticast;
}

// clang-format off
#define SYMMEM_PROTOCOLS_common(X)            \
  X(fold_arrays, kBulkThreads, reducing)      \
  X(convert_array, kBulkThreads, moving)      \
  X(pass_letters, kBulkThreads, reducing)     \
  X(multicast_probe, kBulkThreads, moving)
// clang-format on
SYMMEM_PROTOCOLS_common(SYMMEM_DECLARE_PROTOCOL)

}  // namespace symmem::detail
