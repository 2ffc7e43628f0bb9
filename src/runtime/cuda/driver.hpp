#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "runtime/cuda/cuda_types.hpp"

// Each entry is the function's name, the suffix of its symbol, and its parameters.
// clang-format off
#define SYMMEM_CUDA_FUNCTIONS(X)                                                                  \
  X(cuInit, "", unsigned)                                                                         \
  X(cuDriverGetVersion, "", int*)                                                                 \
  X(cuGetErrorName, "", Result, const char**)                                                     \
  X(cuDeviceGetCount, "", int*)                                                                   \
  X(cuDeviceGet, "", Ordinal*, int)                                                               \
  X(cuDeviceGetName, "", char*, int, Ordinal)                                                     \
  X(cuDeviceGetUuid, "_v2", Uuid*, Ordinal)                                                       \
  X(cuDeviceGetAttribute, "", int*, int, Ordinal)                                                 \
  X(cuDeviceGetP2PAttribute, "", int*, int, Ordinal, Ordinal)                                     \
  X(cuDevicePrimaryCtxRetain, "", Context*, Ordinal)                                              \
  X(cuCtxGetCurrent, "", Context*)                                                                \
  X(cuCtxSetCurrent, "", Context)                                                                 \
  X(cuCtxSynchronize, "", void)                                                                   \
  X(cuModuleLoadData, "", Module*, const void*)                                                   \
  X(cuModuleGetFunction, "", Function*, Module, const char*)                                      \
  X(cuFuncGetAttribute, "", int*, int, Function)                                                  \
  X(cuLaunchKernelEx, "", const LaunchConfig*, Function, void**, void**)                          \
  X(cuLaunchKernel, "", Function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,     \
    unsigned, Stream, void**, void**)                                                             \
  X(cuMemGetAllocationGranularity, "", std::size_t*, const AllocationProperties*, int)            \
  X(cuMemCreate, "", MemoryHandle*, std::size_t, const AllocationProperties*, unsigned long long) \
  X(cuMemRelease, "", MemoryHandle)                                                               \
  X(cuMemExportToShareableHandle, "", void*, MemoryHandle, int, unsigned long long)               \
  X(cuMemImportFromShareableHandle, "", MemoryHandle*, void*, int)                                \
  X(cuMemAddressReserve, "", Address*, std::size_t, std::size_t, Address, unsigned long long)     \
  X(cuMemAddressFree, "", Address, std::size_t)                                                   \
  X(cuMemMap, "", Address, std::size_t, std::size_t, MemoryHandle, unsigned long long)            \
  X(cuMemUnmap, "", Address, std::size_t)                                                         \
  X(cuMemSetAccess, "", Address, std::size_t, const AccessDescriptor*, std::size_t)               \
  X(cuMemGetInfo, "_v2", std::size_t*, std::size_t*)                                              \
  X(cuMemAlloc, "_v2", Address*, std::size_t)                                                     \
  X(cuMemFree, "_v2", Address)                                                                    \
  X(cuMemHostAlloc, "", void**, std::size_t, unsigned)                                            \
  X(cuMemHostRegister, "_v2", void*, std::size_t, unsigned)                                       \
  X(cuMemHostUnregister, "", void*)                                                               \
  X(cuMemcpyAsync, "", Address, Address, std::size_t, Stream)                                     \
  X(cuMemsetD8Async, "", Address, unsigned char, std::size_t, Stream)                             \
  X(cuPointerGetAttributes, "", unsigned, int*, void**, Address)                                  \
  X(cuStreamCreate, "", Stream*, unsigned)                                                        \
  X(cuStreamCreateWithPriority, "", Stream*, unsigned, int)                                       \
  X(cuStreamDestroy, "_v2", Stream)                                                               \
  X(cuStreamSynchronize, "", Stream)                                                              \
  X(cuStreamWriteValue32, "_v2", Stream, Address, std::uint32_t, unsigned)                        \
  X(cuStreamWaitEvent, "", Stream, Event, unsigned)                                               \
  X(cuStreamBeginCapture, "_v2", Stream, int)                                                     \
  X(cuStreamEndCapture, "", Stream, Graph*)                                                       \
  X(cuStreamGetCaptureInfo, "_v2", Stream, int*, std::uint64_t*, Graph*, const void**,            \
    std::size_t*)                                                                                 \
  X(cuThreadExchangeStreamCaptureMode, "", int*)                                                  \
  X(cuGraphInstantiateWithFlags, "", GraphExec*, Graph, unsigned long long)                       \
  X(cuGraphLaunch, "", GraphExec, Stream)                                                         \
  X(cuGraphExecDestroy, "", GraphExec)                                                            \
  X(cuGraphDestroy, "", Graph)                                                                    \
  X(cuEventCreate, "", Event*, unsigned)                                                          \
  X(cuEventDestroy, "_v2", Event)                                                                 \
  X(cuEventRecord, "", Event, Stream)                                                             \
  X(cuEventSynchronize, "", Event)                                                                \
  X(cuStreamQuery, "", Stream)                                                                    \
  X(cuEventQuery, "", Event)                                                                      \
  X(cuEventElapsedTime, "", float*, Event, Event)

// Null before CUDA 12.1.
#define SYMMEM_CUDA_MULTICAST_FUNCTIONS(X)                                                        \
  X(cuMulticastGetGranularity, "", std::size_t*, const MulticastProperties*, int)                 \
  X(cuMulticastCreate, "", MemoryHandle*, const MulticastProperties*)                             \
  X(cuMulticastAddDevice, "", MemoryHandle, Ordinal)                                              \
  X(cuMulticastBindAddr, "", MemoryHandle, std::size_t, Address, std::size_t, unsigned long long) \
  X(cuMulticastUnbind, "", MemoryHandle, Ordinal, std::size_t, std::size_t)
// clang-format on

namespace symmem::detail::cu {

/// The CUDA driver's entry points, found with dlopen.
struct Driver {
#define SYMMEM_DECLARE(name, suffix, ...) Result (*name)(__VA_ARGS__) = nullptr;
  SYMMEM_CUDA_FUNCTIONS(SYMMEM_DECLARE)
  SYMMEM_CUDA_MULTICAST_FUNCTIONS(SYMMEM_DECLARE)
#undef SYMMEM_DECLARE
};

struct DriverStatus {
  /// "13.0"; empty if no driver could be loaded.
  std::string version;
  int devices = 0;
  /// Why there is no usable device, and the remedy; empty if there is one.
  std::string problem;
};

/// Loads and initialises the driver on first use.
const DriverStatus& driver_status() noexcept;

/// Throws `unavailable` if driver_status() has a problem.
const Driver& driver();

/// For destructors of things that the driver made, which show that it is there.
const Driver& loaded_driver() noexcept;

[[noreturn]] void fail_with_result(Result result, std::string_view function);

}  // namespace symmem::detail::cu

/// Calls a driver function and throws if it fails.
#define SYMMEM_CU(function, ...)                                                              \
  do {                                                                                        \
    const int symmem_result = ::symmem::detail::cu::driver().function(__VA_ARGS__);           \
    if (symmem_result != 0) ::symmem::detail::cu::fail_with_result(symmem_result, #function); \
  } while (false)
