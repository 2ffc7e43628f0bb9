#include "runtime/cuda/gpu.hpp"

#include <map>
#include <mutex>
#include <utility>

#include "runtime/cuda/driver.hpp"
#include "support/errors.hpp"

namespace symmem::detail::cu {

namespace {

thread_local const Gpu* scoped_gpu = nullptr;

}  // namespace

const Gpu& Gpu::get(int index) {
  static std::mutex mutex;
  static auto& gpus = *new std::map<int, Gpu>;  // Outlives static objects that hold buffers.
  const std::scoped_lock lock(mutex);
  auto found = gpus.find(index);
  if (found == gpus.end()) found = gpus.emplace(index, Gpu(index)).first;
  return found->second;
}

Gpu::Gpu(int index) : index_(index) {
  driver();
  if (const int devices = driver_status().devices; index < 0 || index >= devices) {
    reject("there is no CUDA device ", index, "; use 0 to ", devices - 1);
  }
  SYMMEM_CU(cuDeviceGet, &ordinal_, index);
  SYMMEM_CU(cuDevicePrimaryCtxRetain, &context_, ordinal_);
  const ContextScope scope(*this);
  SYMMEM_CU(cuStreamCreate, &service_stream_, kStreamNonBlocking);
}

int Gpu::attribute(int which) const {
  int value = 0;
  SYMMEM_CU(cuDeviceGetAttribute, &value, which, ordinal_);
  return value;
}

Uuid Gpu::uuid() const {
  Uuid uuid{};
  SYMMEM_CU(cuDeviceGetUuid, &uuid, ordinal_);
  return uuid;
}

std::size_t Gpu::free_memory() const {
  const ContextScope scope(*this);
  std::size_t free = 0;
  std::size_t total = 0;
  SYMMEM_CU(cuMemGetInfo, &free, &total);
  return free;
}

// A failure here shows in the next call, which reports it.
ContextScope::ContextScope(const Gpu& gpu) noexcept : outer_(std::exchange(scoped_gpu, &gpu)) {
  if (outer_ == &gpu) return;
  const Driver& functions = loaded_driver();
  functions.cuCtxGetCurrent(&previous_);
  switched_ = previous_ != gpu.context();
  if (switched_) functions.cuCtxSetCurrent(gpu.context());
  functions.cuThreadExchangeStreamCaptureMode(&capture_mode_);
}

ContextScope::~ContextScope() {
  if (std::exchange(scoped_gpu, outer_) == outer_) return;
  const Driver& functions = loaded_driver();
  functions.cuThreadExchangeStreamCaptureMode(&capture_mode_);
  if (switched_) functions.cuCtxSetCurrent(previous_);
}

}  // namespace symmem::detail::cu
