#pragma once

#include <cstddef>
#include <cstdint>

#include <symmem/types.hpp>

// The few types and constants of the CUDA driver API that we use, so that no toolkit is needed to
// build. A test compares them with cuda.h.
namespace symmem::detail::cu {

using Result = int;
using Ordinal = int;
using Address = unsigned long long;
using MemoryHandle = unsigned long long;
using Context = struct OpaqueContext*;
using Module = struct OpaqueModule*;
using Function = struct OpaqueFunction*;
using Event = struct OpaqueEvent*;
using Graph = struct OpaqueGraph*;
using GraphExec = struct OpaqueGraphExec*;

inline constexpr Result kSuccess = 0;
inline constexpr Result kOutOfMemory = 2;
inline constexpr Result kNoDevice = 100;
inline constexpr Result kNotReady = 600;
inline constexpr Result kCaptureImplicit = 906;

inline constexpr int kAttributeMultiprocessors = 16;
inline constexpr int kAttributeComputeMajor = 75;
inline constexpr int kAttributeComputeMinor = 76;
inline constexpr int kAttributeVirtualMemory = 102;
inline constexpr int kAttributePosixHandles = 103;
inline constexpr int kAttributeRdmaWithVirtualMemory = 110;
inline constexpr int kAttributeFabricHandles = 128;
inline constexpr int kAttributeMulticast = 132;

inline constexpr int kPeerAccess = 2;
inline constexpr int kPeerNativeAtomics = 3;

inline constexpr int kHandlePosix = 1;
inline constexpr int kHandleFabric = 8;
inline constexpr int kAllocationPinned = 1;
inline constexpr int kLocationDevice = 1;
inline constexpr int kAccessReadWrite = 3;
inline constexpr int kGranularityRecommended = 1;
inline constexpr int kMulticastGranularityMinimum = 0;
inline constexpr int kMulticastGranularityRecommended = 1;

inline constexpr int kPointerDevicePointer = 3;

inline constexpr std::uintptr_t kStreamPerThread = 2;
inline constexpr unsigned kStreamNonBlocking = 1;
inline constexpr unsigned kEventDisableTiming = 2;
inline constexpr unsigned kHostPortable = 1;
inline constexpr unsigned kHostDeviceMap = 2;

inline constexpr int kCaptureModeThreadLocal = 1;
inline constexpr int kCaptureModeRelaxed = 2;
inline constexpr int kCaptureStatusNone = 0;

inline constexpr int kFunctionPtxVersion = 5;
inline constexpr int kLaunchClusterSize = 4;
inline constexpr int kLaunchProgrammaticSerialization = 6;

struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};

struct LaunchConfig {
  unsigned grid[3];
  unsigned block[3];
  unsigned shared_bytes;
  Stream stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct Uuid {
  unsigned char bytes[16];
  bool operator==(const Uuid&) const = default;
};

struct FabricHandle {
  unsigned char bytes[64];
};

struct Location {
  int type;
  int id;
};

struct AllocationProperties {
  int type;
  int handle_types;
  Location location;
  void* win32_metadata;
  unsigned char compression;
  unsigned char is_for_rdma;
  unsigned char reserved[6];
};

struct AccessDescriptor {
  Location location;
  int flags;
};

struct MulticastProperties {
  unsigned devices;
  std::size_t bytes;
  unsigned long long handle_types;
  unsigned long long flags;
};

inline Address address(const void* pointer) noexcept {
  return reinterpret_cast<std::uintptr_t>(pointer);
}

inline std::byte* pointer(Address address) noexcept {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace symmem::detail::cu
