#pragma once

#include <cstdint>

// Every protocol, as X(function, threads of a GPU block). The lists differ in which kernels are
// built for each entry; exec/cuda has a source file for each list.

// clang-format off
/// One kernel for the sum of each of float32, float16 and bfloat16, and one for all other reductions.
#define SYMMEM_REDUCING_PROTOCOLS(X)      \
  X(reduce_packet, kPacketThreads)        \
  X(reduce_direct, kBulkThreads)          \
  X(reduce_staged, kBulkThreads)          \
  X(all_reduce_two_shot, kBulkThreads)    \
  X(all_reduce_staged, kBulkThreads)      \
  X(fold_arrays, kBulkThreads)

/// One kernel for each of float32, float16 and bfloat16.
#define SYMMEM_FLOAT_PROTOCOLS(X)         \
  X(norm_packet, kRowThreads)             \
  X(norm_direct, kRowThreads)             \
  X(norm_sliced, kRowThreads)             \
  X(weigh_tokens, kBulkThreads)

/// One kernel for every type.
#define SYMMEM_MOVING_PROTOCOLS(X)        \
  X(meet, kListenerThreads)               \
  X(move_packet, kPacketThreads)          \
  X(move_direct, kBulkThreads)            \
  X(move_staged, kBulkThreads)            \
  X(plan_splits, kBulkThreads)            \
  X(move_splits_direct, kBulkThreads)     \
  X(move_splits_staged, kBulkThreads)     \
  X(sort_tokens, kBulkThreads)            \
  X(convert_array, kBulkThreads)          \
  X(send_receive, kBulkThreads)           \
  X(multicast_reduce, kBulkThreads)       \
  X(multicast_all_reduce, kBulkThreads)   \
  X(multicast_gather, kBulkThreads)       \
  X(multicast_probe, kBulkThreads)

#define SYMMEM_PROTOCOLS(X) \
  SYMMEM_REDUCING_PROTOCOLS(X) SYMMEM_FLOAT_PROTOCOLS(X) SYMMEM_MOVING_PROTOCOLS(X)
// clang-format on

namespace symmem::detail {

enum class Protocol : std::uint8_t {
#define SYMMEM_NAME(name, threads) name,
  SYMMEM_PROTOCOLS(SYMMEM_NAME)
#undef SYMMEM_NAME
};

inline constexpr int kBulkThreads = 512;
/// Fixed, since it sets the order in which a row's squares are added.
inline constexpr int kRowThreads = 1024;
inline constexpr int kMostRowParts = 8;
/// The last warp of a block exchanges signatures. For packets it has no data to look after as well.
inline constexpr int kListenerThreads = 32;
inline constexpr int kPacketWorkers = 256;
inline constexpr int kPacketThreads = kPacketWorkers + kListenerThreads;

}  // namespace symmem::detail
