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
/// Fixed, since it sets the order in which a row's squares are added.
inline constexpr int kRowThreads = 1024;
inline constexpr int kMostRowParts = 8;
/// The last warp of a block exchanges signatures. For packets it has no data to look after as well.
inline constexpr int kListenerThreads = 32;
inline constexpr int kPacketWorkers = 256;
inline constexpr int kPacketThreads = kPacketWorkers + kListenerThreads;

}  // namespace symmem::detail
