#pragma once

#include <cstdint>

// clang-format off
/// Internal: the table of operations, which signatures, messages, the self-test, the simulator and
/// the benchmark read. A row is a folder of src/operations, who takes part, and the operations.
/// The self-test goes from the top, so a row may rely on those above it.
#define SYMMEM_OPERATIONS(X)                                                                       \
  X(one_sided,    flag,       wait, signal, window_barrier, wait_until, update)                    \
  X(barrier,      collective, barrier)                                                             \
  X(all_reduce,   collective, all_reduce)                                                          \
  X(routed,       collective, reduce, reduce_scatter, tile_reduce, all_gather, gather, scatter,    \
                              broadcast, all_to_all)                                               \
  X(messages,     pair,       send, receive, send_receive)                                         \
  X(all_to_all_v, collective, all_to_all_vdev, all_to_all_vdev_2d, all_to_all_vdev_2d_offset)      \
  X(experts,      collective, dispatch, combine)                                                   \
  X(rms_norm,     collective, all_reduce_rms_norm)
// clang-format on

namespace symmem::device::detail {

enum class Operation : std::uint8_t {
#define SYMMEM_ROW(family, scope, ...) __VA_ARGS__,
  SYMMEM_OPERATIONS(SYMMEM_ROW)
#undef SYMMEM_ROW
};

}  // namespace symmem::device::detail
