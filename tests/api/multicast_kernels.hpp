#pragma once

#include "operations/routed/protocol.hpp"
#include "protocol/common.hpp"

// For check_multicast_ptx.cmake: the protocols that use the switch, as a family.
// clang-format off
#define SYMMEM_PROTOCOLS_multicast(X)           \
  X(reduce_multicast, kBulkThreads, floating)   \
  X(reduce_staged, kBulkThreads, floating)      \
  X(move_multicast, kBulkThreads, moving)       \
  X(multicast_probe, kBulkThreads, moving)
// clang-format on
