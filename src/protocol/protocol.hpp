#pragma once

// A family lists its protocols as SYMMEM_PROTOCOLS_<family>(X), with X(function, threads of a GPU
// block, kernels). The build gathers the lists in "operations/protocols.hpp". `kernels` is one of:
//   reducing   one for the sum of each of float32, float16 and bfloat16, and one for all else
//   floating   one for each of those three types
//   moving     one for every type
namespace symmem::detail {

/// See exec/program.hpp.
struct Protocol;

/// Makes `protocols::<function>` known to the code that plans calls.
// NOLINTBEGIN(readability-identifier-naming): it has the name of its function.
#define SYMMEM_DECLARE_PROTOCOL(function, ...) \
  namespace protocols {                        \
  extern const Protocol function;              \
  }
// NOLINTEND(readability-identifier-naming)

inline constexpr int kBulkThreads = 512;
/// A row's squares are added as this many threads would add them. A block that has a row to itself
/// stands in for two with each of its threads, which leaves them enough registers.
inline constexpr int kRowThreads = 2 * kBulkThreads;
inline constexpr int kMostRowParts = 8;
/// The last warp of a block exchanges signatures. Where there is room, it has no data to look
/// after.
inline constexpr int kListenerThreads = 32;

/// The most for run_unrolled(), and for no other protocol. A plan says how many of them have data.
inline constexpr int kPacketThreads = kBulkThreads + kListenerThreads;

}  // namespace symmem::detail
