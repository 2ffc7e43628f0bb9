// Runtime, on the CUDA driver.
#include <algorithm>
#include <atomic>

#include "runtime/cuda/driver.hpp"
#include "runtime/cuda/gpu.hpp"
#include "support/errors.hpp"

namespace symmem::detail {

const Runtime& gpu_runtime(int index) {
  return cu::Gpu::get(index);
}

GpuInfo describe_gpu(int index) {
  cu::Ordinal ordinal = 0;
  SYMMEM_CU(cuDeviceGet, &ordinal, index);
  const auto attribute = [ordinal](int which) {
    int value = 0;
    SYMMEM_CU(cuDeviceGetAttribute, &value, which, ordinal);
    return value;
  };
  char name[256] = {};
  SYMMEM_CU(cuDeviceGetName, name, sizeof(name) - 1, ordinal);
  return {index, name,
          concat(attribute(cu::kAttributeComputeMajor), '.', attribute(cu::kAttributeComputeMinor)),
          attribute(cu::kAttributeMultiprocessors)};
}

namespace cu {
namespace {

/// Calls `destroy` in the GPU's context with the last reference.
template <class T, class Destroy>
std::shared_ptr<T> own(const Gpu& gpu, T* handle, Destroy destroy) {
  return {handle, [&gpu, destroy](T* old) {
            const ContextScope scope(gpu);
            destroy(old);
          }};
}

class CudaEvent final : public detail::Event {
 public:
  CudaEvent(const Gpu& gpu, unsigned flags) : gpu_(gpu) {
    const ContextScope scope(gpu_);
    cu::Event event = nullptr;
    SYMMEM_CU(cuEventCreate, &event, flags);
    event_ = own(gpu_, event, loaded_driver().cuEventDestroy);
  }

  void record(Stream stream) override {
    const ContextScope scope(gpu_);
    SYMMEM_CU(cuEventRecord, event_.get(), stream);
  }

  void hold_back(Stream stream) const override {
    const ContextScope scope(gpu_);
    SYMMEM_CU(cuStreamWaitEvent, stream, event_.get(), 0);
  }

  [[nodiscard]] bool is_reached() const override {
    const ContextScope scope(gpu_);
    return loaded_driver().cuEventQuery(event_.get()) != kNotReady;
  }

  void wait() const override {
    const ContextScope scope(gpu_);
    SYMMEM_CU(cuEventSynchronize, event_.get());
  }

  [[nodiscard]] double seconds_since(const detail::Event& earlier) const override {
    const ContextScope scope(gpu_);
    float milliseconds = 0;
    SYMMEM_CU(cuEventElapsedTime, &milliseconds,
              static_cast<const CudaEvent&>(earlier).event_.get(), event_.get());
    return milliseconds / 1e3;
  }

 private:
  const Gpu& gpu_;
  std::shared_ptr<OpaqueEvent> event_;
};

}  // namespace

bool Gpu::can_reach(const void* pointer) const {
  const ContextScope scope(*this);
  int attribute = kPointerDevicePointer;
  Address reached = 0;
  void* result = &reached;
  SYMMEM_CU(cuPointerGetAttributes, 1, &attribute, &result, address(pointer));
  return reached == address(pointer);
}

std::shared_ptr<std::byte> Gpu::allocate(std::size_t bytes) const {
  const ContextScope scope(*this);
  Address memory = 0;
  SYMMEM_CU(cuMemAlloc, &memory, std::max<std::size_t>(bytes, 1));
  return own(*this, pointer(memory),
             [](std::byte* old) { loaded_driver().cuMemFree(address(old)); });
}

std::shared_ptr<void> Gpu::pin(void* host_memory, std::size_t bytes) const {
  const ContextScope scope(*this);
  if (driver().cuMemHostRegister(host_memory, bytes, 0) != kSuccess) return nullptr;
  return own(*this, host_memory, loaded_driver().cuMemHostUnregister);
}

std::shared_ptr<CUstream_st> Gpu::make_stream() const {
  const ContextScope scope(*this);
  Stream stream = nullptr;
  SYMMEM_CU(cuStreamCreate, &stream, kStreamNonBlocking);
  return own(*this, stream, loaded_driver().cuStreamDestroy);
}

std::shared_ptr<CUstream_st> Gpu::make_urgent_stream() const {
  constexpr int kHighestPriority = -100;  // The driver clamps it.
  const ContextScope scope(*this);
  Stream stream = nullptr;
  SYMMEM_CU(cuStreamCreateWithPriority, &stream, kStreamNonBlocking, kHighestPriority);
  return own(*this, stream, loaded_driver().cuStreamDestroy);
}

const void* Gpu::identify(Stream stream) const noexcept {
  if (address(stream) != kStreamPerThread) return stream;
  // Odd, so that it is no stream's address, and never used again.
  static std::atomic<Address> next = kStreamPerThread + 1;
  static thread_local const Address this_thread = next.fetch_add(2);
  return pointer(this_thread);
}

std::unique_ptr<detail::Event> Gpu::make_event(Timing timing) const {
  return std::make_unique<CudaEvent>(*this, timing == Timing::on ? 0 : kEventDisableTiming);
}

void Gpu::synchronize(Stream stream) const {
  const ContextScope scope(*this);
  SYMMEM_CU(cuStreamSynchronize, stream);
}

void Gpu::synchronize_device() const {
  const ContextScope scope(*this);
  const Result result = driver().cuCtxSynchronize();
  if (result != kSuccess) fail_with_result(result, "cuCtxSynchronize");
}

void Gpu::copy(const void* from, void* to, std::size_t bytes, Stream stream) const {
  const ContextScope scope(*this);
  if (bytes != 0) SYMMEM_CU(cuMemcpyAsync, address(to), address(from), bytes, stream);
}

void Gpu::fill(void* to, std::byte value, std::size_t bytes, Stream stream) const {
  const ContextScope scope(*this);
  const auto bits = std::to_integer<unsigned char>(value);
  if (bytes != 0) SYMMEM_CU(cuMemsetD8Async, address(to), bits, bytes, stream);
}

void Gpu::write_value(std::uint32_t* word, std::uint32_t value, Stream stream) const {
  const ContextScope scope(*this);
  SYMMEM_CU(cuStreamWriteValue32, stream, address(word), value, 0);
}

std::uint64_t Gpu::capture_of(Stream stream) const {
  const ContextScope scope(*this);
  int status = kCaptureStatusNone;
  std::uint64_t id = 0;
  const Result result =
      driver().cuStreamGetCaptureInfo(stream, &status, &id, nullptr, nullptr, nullptr);
  if (result == kCaptureImplicit) return kForeignCapture;
  if (result != kSuccess) fail_with_result(result, "cuStreamGetCaptureInfo");
  return status == kCaptureStatusNone ? 0 : id + 1;
}

detail::Graph Gpu::capture(Stream stream, const std::function<void()>& enqueue) const {
  const auto end_capture = [&] {
    const ContextScope scope(*this);
    cu::Graph recorded = nullptr;
    const Result result = driver().cuStreamEndCapture(stream, &recorded);
    return std::pair(result,
                     result == kSuccess ? own(*this, recorded, driver().cuGraphDestroy) : nullptr);
  };
  {
    // Not held over `enqueue`: the scope relaxes the capture mode, which would hide unsafe calls.
    const ContextScope scope(*this);
    SYMMEM_CU(cuStreamBeginCapture, stream, kCaptureModeThreadLocal);
  }
  try {
    enqueue();
  } catch (...) {
    end_capture();
    throw;
  }
  const auto [result, recorded] = end_capture();
  if (result != kSuccess) fail_with_result(result, "cuStreamEndCapture");
  const ContextScope scope(*this);
  GraphExec graph = nullptr;
  SYMMEM_CU(cuGraphInstantiateWithFlags, &graph, recorded.get(), 0);
  return [this, kept = own(*this, graph, driver().cuGraphExecDestroy)](Stream on) {
    const ContextScope launching(*this);
    SYMMEM_CU(cuGraphLaunch, kept.get(), on);
  };
}

}  // namespace cu
}  // namespace symmem::detail
