#pragma once

#include <cstddef>

#include <symmem/device/watch.hpp>
#include <symmem/types.hpp>

#include "protocol/lane.hpp"
#include "protocol/signature.hpp"

namespace symmem::detail {

/// One collective on one rank, checked and planned by the host.
struct Call {
  Signature signature;
  device::Watch watch;
  LaneLayout layout;
  int rank;
  int world_size;
  Operation operation;
  DataType type;
  ReduceOp op;
  Algorithm algorithm;
  std::byte* lane;
  const std::byte* input;
  std::byte* output;
  std::size_t bytes;
  /// What one block of one rank works on at a time.
  std::size_t piece_bytes;
};

/// One address on every rank.
struct Peers {
  std::byte* const* bases;
  std::size_t offset;

  SYMMEM_INLINE std::byte* operator[](int rank) const { return bases[rank] + offset; }
};

/// The peers' side of a Call. `inputs` and `outputs` are set only for symmetric operands.
struct Remote {
  Peers lanes;
  Peers inputs;
  Peers outputs;
};

/// Whether written data is read again soon, or may bypass the cache.
enum class Reuse : std::uint8_t { soon, later };

}  // namespace symmem::detail
