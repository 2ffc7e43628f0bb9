#pragma once

#include <climits>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include <symmem/backend.hpp>

// Each entry is the first version in which we use the function, its result, its name, and its
// parameters. A test compares this file with NCCL's headers.
// clang-format off
#define SYMMEM_NCCL_FUNCTIONS(X)                                                              \
  X(kOldest, const char*, ncclGetErrorString, Result)                                         \
  X(kOldest, const char*, ncclGetLastError, Comm)                                             \
  X(kOldest, Result, ncclGetUniqueId, UniqueId*)                                              \
  X(kOldest, Result, ncclCommInitRankConfig, Comm*, int, UniqueId, int, Config*)              \
  X(kOldest, Result, ncclCommGetAsyncError, Comm, Result*)                                    \
  X(kOldest, Result, ncclCommAbort, Comm)                                                     \
  X(kOldest, Result, ncclCommDestroy, Comm)                                                   \
  X(kOldest, Result, ncclCommCount, Comm, int*)                                               \
  X(kOldest, Result, ncclCommUserRank, Comm, int*)                                            \
  X(kOldest, Result, ncclCommCuDevice, Comm, int*)                                            \
  X(kOldest, Result, ncclGroupStart, void)                                                    \
  X(kOldest, Result, ncclGroupEnd, void)                                                      \
  X(kOldest, Result, ncclSend, const void*, std::size_t, int, int, Comm, Stream)              \
  X(kOldest, Result, ncclRecv, void*, std::size_t, int, int, Comm, Stream)                    \
  X(kOldest, Result, ncclAllReduce, const void*, void*, std::size_t, int, int, Comm, Stream)  \
  X(kOldest, Result, ncclReduceScatter, const void*, void*, std::size_t, int, int, Comm,      \
    Stream)                                                                                   \
  X(kOldest, Result, ncclAllGather, const void*, void*, std::size_t, int, Comm, Stream)       \
  X(kOldest, Result, ncclBroadcast, const void*, void*, std::size_t, int, int, Comm, Stream)  \
  X(kOldest, Result, ncclReduce, const void*, void*, std::size_t, int, int, int, Comm, Stream) \
  X(kOldest, Result, ncclMemAlloc, void**, std::size_t)                                       \
  X(kOldest, Result, ncclMemFree, void*)                                                      \
  X(kOldest, Result, ncclCommRegister, Comm, void*, std::size_t, void**)                      \
  X(kOldest, Result, ncclCommDeregister, Comm, void*)                                         \
  X(kOldest, Result, ncclCommWindowRegister, Comm, void*, std::size_t, WindowHandle*, int)    \
  X(kOldest, Result, ncclCommWindowDeregister, Comm, WindowHandle)                            \
  X(kWithPointerCalls, Result, ncclGetPeerDevicePointer, WindowHandle, std::size_t, int,      \
    void**)                                                                                   \
  X(kWithPointerCalls, Result, ncclGetLsaMultimemDevicePointer, WindowHandle, std::size_t,    \
    void**)
// clang-format on

namespace symmem::detail::nccl {

// The first version, as NCCL codes it, that has...
inline constexpr int kOldest = 22703;            // windows
inline constexpr int kWithPeerPointers = 22800;  // windows that say where the peers are mapped
inline constexpr int kWithPointerCalls = 22902;  // calls that give peer and multicast pointers
inline constexpr int kWithSharedGpus = 23003;    // several ranks on one GPU
inline constexpr int kWithUnevenWindows = 23007;

using Result = int;
using Comm = struct OpaqueComm*;
using WindowHandle = struct OpaqueWindow*;

inline constexpr Result kSuccess = 0;
inline constexpr Result kInProgress = 7;
inline constexpr int kWindowSymmetric = 1;
inline constexpr int kUint8 = 1;
inline constexpr int kFloat32 = 7;
inline constexpr int kSum = 0;

struct UniqueId {
  char bytes[128];
};

/// The start of ncclConfig_t. NCCL reads `size` bytes, and takes its defaults for the rest.
struct Config {
  std::size_t size = sizeof(Config);
  unsigned magic = 0xCAFEBEEF;
  unsigned version = kOldest;
  int blocking = 0;
  int cluster_size = INT_MIN;
};

/// The start of what a WindowHandle points to in 2.28, in device memory.
struct Window228 {
  void* host_part;
  std::byte* first_peer;
  int peer_index;
  int rank;
  std::uint32_t stride_in_4_gib;
};

struct Api {
  int version = 0;
#define SYMMEM_DECLARE(since, Returned, name, ...) Returned (*name)(__VA_ARGS__) = nullptr;
  SYMMEM_NCCL_FUNCTIONS(SYMMEM_DECLARE)
#undef SYMMEM_DECLARE
};

/// Looks at the library, and leaves it loaded only if it was. Says nothing about GPUs.
BackendInfo inspect_library();

/// Loads the library for good. Throws `unavailable` if it cannot be used.
SYMMEM_API const Api& api();

/// "2.28.9".
std::string format_version(int version);

/// Throws unless the result is success.
SYMMEM_API void check(Result result, std::string_view function);

}  // namespace symmem::detail::nccl

#define SYMMEM_NCCL(function, ...) \
  ::symmem::detail::nccl::check(::symmem::detail::nccl::api().function(__VA_ARGS__), #function)
