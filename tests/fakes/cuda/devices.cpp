// Initialisation, devices and contexts.

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "fakes/control.hpp"
#include "fakes/cuda/call.hpp"

namespace symmem::fake {
namespace {

constexpr int kMostDevices = 128;
/// Few, so that grids stay small: a stream runs a grid's blocks one after another.
constexpr int kMultiprocessors = 8;

pid_t initialised_in = 0;
/// A context is the address of its device's element.
std::array<char, kMostDevices> contexts;
thread_local Context current_context = nullptr;

struct Retained {
  std::set<int> devices;
};

int device_count() {
  return variable("SYMMEM_FAKE_DEVICES", 8);
}

/// As with the real driver, a child forked after cuInit cannot use it.
bool is_initialised() {
  return initialised_in == ::getpid();
}

}  // namespace

std::mutex& driver_mutex() {
  return singleton<std::mutex>();
}

Result run_locked(const std::function<void()>& body) {
  const std::lock_guard lock(driver_mutex());
  try {
    body();
    return kSuccess;
  } catch (const Refusal& refusal) {
    return refusal.result;
  }
}

Result call(const char* function, const std::function<void()>& body) {
  if (!is_initialised()) return kNotInitialized;
  return is_sabotaged(function) ? kUnknown : run_locked(body);
}

Result release_call(const char* function, const std::function<void()>& body) {
  if (!is_initialised()) return kNotInitialized;
  const Result result = run_locked(body);
  return is_sabotaged(function) ? kUnknown : result;
}

int current_device() {
  require(current_context != nullptr, kInvalidContext);
  return static_cast<int>(reinterpret_cast<char*>(current_context) - contexts.data());
}

int physical_device(int ordinal) {
  require(ordinal >= 0 && ordinal < device_count(), kInvalidDevice);
  return variable("SYMMEM_FAKE_FIRST_DEVICE", 0) + ordinal;
}

std::set<int> devices_with_contexts() {
  const std::lock_guard lock(driver_mutex());
  return singleton<Retained>().devices;
}

Wiring wiring(int from, int to) {
  const char* name = std::getenv("SYMMEM_FAKE_LINKS");
  const bool is_bridged = variable("SYMMEM_FAKE_BRIDGED", 0) != 0 && from / 2 == to / 2;
  if (name == nullptr || from == to || to < 0 || is_bridged ||
      variable("SYMMEM_FAKE_BAD_GPU", to) != to) {
    return Wiring::nvlink;
  }
  constexpr std::array<std::string_view, 4> kNames{"nvlink", "pcie", "no_access", "lost_writes"};
  const auto* found = std::ranges::find(kNames, name);
  demand(found != kNames.end(), "SYMMEM_FAKE_LINKS names a kind of link");
  return static_cast<Wiring>(found - kNames.begin());
}

Result cuInit(unsigned flags) {
  if (initialised_in != 0 && !is_initialised()) return kNotInitialized;
  if (is_sabotaged(__func__)) return kUnknown;
  return run_locked([&] {
    require(flags == 0);
    require(device_count() > 0, kNoDevice);
    if (initialised_in == 0) initialised_in = ::getpid();
  });
}

Result cuDriverGetVersion(int* version) {
  *version = variable("SYMMEM_FAKE_DRIVER_VERSION", 13000);
  return kSuccess;
}

Result cuGetErrorName(Result result, const char** name) {
  static constexpr std::pair<Result, const char*> kNames[] = {
      {kSuccess, "CUDA_SUCCESS"},
      {kInvalidValue, "CUDA_ERROR_INVALID_VALUE"},
      {kOutOfMemory, "CUDA_ERROR_OUT_OF_MEMORY"},
      {kNotInitialized, "CUDA_ERROR_NOT_INITIALIZED"},
      {kNoDevice, "CUDA_ERROR_NO_DEVICE"},
      {kInvalidDevice, "CUDA_ERROR_INVALID_DEVICE"},
      {kInvalidContext, "CUDA_ERROR_INVALID_CONTEXT"},
      {kOperatingSystem, "CUDA_ERROR_OPERATING_SYSTEM"},
      {kInvalidHandle, "CUDA_ERROR_INVALID_HANDLE"},
      {kIllegalState, "CUDA_ERROR_ILLEGAL_STATE"},
      {kNotFound, "CUDA_ERROR_NOT_FOUND"},
      {kNotReady, "CUDA_ERROR_NOT_READY"},
      {kNotPermitted, "CUDA_ERROR_NOT_PERMITTED"},
      {kNotSupported, "CUDA_ERROR_NOT_SUPPORTED"},
      {kCaptureUnsupported, "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED"},
      {kCaptureInvalidated, "CUDA_ERROR_STREAM_CAPTURE_INVALIDATED"},
      {kCaptureIsolation, "CUDA_ERROR_STREAM_CAPTURE_ISOLATION"},
      {kCapturedEvent, "CUDA_ERROR_CAPTURED_EVENT"},
      {kUnknown, "CUDA_ERROR_UNKNOWN"},
  };
  *name = nullptr;
  for (const auto& [known, text] : kNames) {
    if (known == result) *name = text;
  }
  return *name != nullptr ? kSuccess : kInvalidValue;
}

Result cuDeviceGetCount(int* count) {
  return call(__func__, [&] { *count = device_count(); });
}

Result cuDeviceGet(Ordinal* device, int index) {
  return call(__func__, [&] {
    physical_device(index);
    *device = index;
  });
}

Result cuDeviceGetName(char* name, int room, Ordinal device) {
  return call(__func__, [&] {
    std::snprintf(name, static_cast<std::size_t>(room), "Fake GPU %d", physical_device(device));
  });
}

Result cuDeviceGetUuid(Uuid* uuid, Ordinal device) {
  return call(__func__, [&] {
    *uuid = {{0xFA, 0xCE, static_cast<unsigned char>(physical_device(device))}};
  });
}

Result cuDeviceGetAttribute(int* value, int attribute, Ordinal device) {
  return call(__func__, [&] {
    physical_device(device);
    switch (attribute) {
      case kAttributeMultiprocessors:
        *value = variable("SYMMEM_FAKE_MULTIPROCESSORS", kMultiprocessors);
        break;
      case kAttributeComputeMajor: *value = 9; break;
      case kAttributeComputeMinor: *value = 0; break;
      // Real GPUs report fabric handles whether or not the machine lets them be made.
      case kAttributeFabricHandles:
      case kAttributeRdmaWithVirtualMemory:
      case kAttributeVirtualMemory:
      case kAttributePosixHandles: *value = 1; break;
      case kAttributeMulticast: *value = variable("SYMMEM_FAKE_MULTICAST", 0); break;
      default: demand(false, "the fake driver knows every attribute that is asked for");
    }
  });
}

Result cuDeviceGetP2PAttribute(int* value, int attribute, Ordinal from, Ordinal to) {
  return call(__func__, [&] {
    require(from != to, kInvalidDevice);
    demand(attribute == kPeerAccess || attribute == kPeerNativeAtomics,
           "the fake driver knows every attribute that is asked for");
    const Wiring link = wiring(physical_device(from), physical_device(to));
    *value = attribute == kPeerAccess ? link != Wiring::no_access : link == Wiring::nvlink;
  });
}

Result cuDevicePrimaryCtxRetain(Context* context, Ordinal device) {
  return call(__func__, [&] {
    singleton<Retained>().devices.insert(physical_device(device));
    *context = reinterpret_cast<Context>(&contexts.at(static_cast<std::size_t>(device)));
  });
}

// These two only touch a variable of the thread, so no test can make them fail.
Result cuCtxGetCurrent(Context* context) {
  *context = current_context;
  return is_initialised() ? kSuccess : kNotInitialized;
}

Result cuCtxSetCurrent(Context context) {
  current_context = context;
  return is_initialised() ? kSuccess : kNotInitialized;
}

// NVML, which this library also stands in for. It sees every GPU, and a handle is a physical
// device.
// NOLINTBEGIN(readability-identifier-naming)
extern "C" int nvmlInit_v2() {
  return is_sabotaged(__func__) ? kUnknown : kSuccess;
}

extern "C" int nvmlDeviceGetHandleByUUID(const char* uuid, void** device) {
  constexpr std::string_view kStart = "GPU-face";
  const std::string_view text = uuid;
  demand(text.starts_with(kStart) && text.substr(10) == "00-0000-0000-0000-000000000000",
         "a UUID is spelled as nvidia-smi does");
  *device = &contexts.at(std::stoul(std::string(text.substr(kStart.size(), 2)), nullptr, 16));
  return kSuccess;
}

extern "C" int nvmlDeviceGetP2PStatus(const char* from, const char* to, int capability,
                                      int* obstacle) {
  constexpr int kAtomics = 3;
  constexpr int kUnsupported = 5;
  demand(capability == kAtomics, "the fake NVML knows one capability");
  const Wiring link =
      wiring(static_cast<int>(from - contexts.data()), static_cast<int>(to - contexts.data()));
  *obstacle = link == Wiring::nvlink ? 0 : kUnsupported;
  return kSuccess;
}
// NOLINTEND(readability-identifier-naming)

}  // namespace symmem::fake
