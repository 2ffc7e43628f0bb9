// GPU memory through the driver's virtual-memory API.

#include "backend/cuda/cuda_backend.hpp"

#include <memory>

#include "backend/cuda/multicast.hpp"
#include "backend/cuda/remapper.hpp"
#include "backend/cuda/vmm.hpp"
#include "backend/peer_mapping.hpp"
#include "bootstrap/agreement.hpp"
#include "runtime/cuda/driver.hpp"
#include "runtime/cuda/gpu.hpp"
#include "support/errors.hpp"
#include "support/wire.hpp"

namespace symmem::detail {
namespace {

class CudaAllocator final : public Allocator {
 public:
  explicit CudaAllocator(const cu::Gpu& gpu) : gpu_(gpu) {
    const cu::ContextScope scope(gpu_);
    if (gpu.attribute(cu::kAttributeVirtualMemory) == 0 ||
        gpu.attribute(cu::kAttributePosixHandles) == 0) {
      fail(ErrorCode::unavailable, "CUDA device ", gpu.index(), " (", gpu.name(),
           ") cannot share virtual memory; use another device, or host memory");
    }
    granularity_ = cu::allocation_granularity(gpu_);
    handle_types_ = cu::shareable_handle_types(gpu_);
  }

  [[nodiscard]] std::size_t granularity() const override { return granularity_; }
  [[nodiscard]] std::size_t available() const override { return gpu_.free_memory(); }

  [[nodiscard]] std::shared_ptr<Segment> allocate(std::size_t bytes) const override {
    const cu::ContextScope scope(gpu_);
    return std::make_shared<cu::MappedMemory>(
        gpu_, cu::Physical::create(gpu_, bytes, handle_types_), bytes);
  }

 private:
  const cu::Gpu& gpu_;
  std::size_t granularity_ = 0;
  int handle_types_ = 0;
};

/// Fabric handles if every rank has them, else descriptors.
int agree_on_handle_type(Step& step, const cu::Gpu& gpu) {
  const cu::ContextScope scope(gpu);
  int types = cu::kHandleFabric;
  for (const int theirs : gather_values(step, cu::shareable_handle_types(gpu))) types &= theirs;
  return types != 0 ? cu::kHandleFabric : cu::kHandlePosix;
}

class CudaMapper final : public Mapper {
 public:
  CudaMapper(Step& step, const MapperContext& context)
      : gpu_(cu::Gpu::get(context.device.index())),
        rank_(context.team.rank()),
        shares_addresses_(context.team.is_threads() || context.team.size() == 1),
        handle_type_(agree_on_handle_type(step, gpu_)),
        multicast_(step, gpu_, context.team, handle_type_),
        remapper_(gpu_, rank_, handle_type_, shares_addresses_) {}

  [[nodiscard]] std::shared_ptr<const Mapping> map(
      Step& step, const std::shared_ptr<Segment>& segment) override {
    const cu::ContextScope scope(gpu_);
    auto mapping = map_offers(step.gather(offer(segment)), rank_, segment,
                              [&](const Message& theirs) { return import(theirs); });
    multicast_.add_to(*mapping, step, segment);
    remapper_.add(step, *mapping);
    return mapping;
  }

  [[nodiscard]] Suspender* suspender() noexcept override { return &remapper_; }

  [[nodiscard]] Message offer(const std::shared_ptr<Segment>& segment) const {
    if (!segment) return {};
    if (shares_addresses_) return {.bytes = encode(segment->size()), .object = segment};
    Message message = static_cast<cu::MappedMemory&>(*segment).physical().offer(handle_type_);
    message.bytes += encode(segment->size());
    return message;
  }

  [[nodiscard]] std::shared_ptr<Segment> import(const Message& offer) const {
    if (shares_addresses_) {
      auto memory = std::static_pointer_cast<cu::MappedMemory>(
          std::static_pointer_cast<Segment>(offer.object));
      if (&memory->gpu() != &gpu_) memory->grant_access(gpu_);
      return memory;
    }
    cu::FabricHandle handle{};
    std::size_t bytes = 0;
    decode(offer.bytes, handle, bytes);
    return std::make_shared<cu::MappedMemory>(gpu_, cu::Physical::import(offer), bytes);
  }

 private:
  const cu::Gpu& gpu_;
  int rank_;
  bool shares_addresses_;
  int handle_type_;
  cu::Multicast multicast_;
  cu::Remapper remapper_;
};

}  // namespace

SegmentImporter offer_segment(Step& step, const MapperContext& context,
                              const std::shared_ptr<Segment>& segment) {
  const auto mapper = std::make_shared<CudaMapper>(step, context);
  return [mapper, offers = step.gather(mapper->offer(segment))](int peer) {
    return mapper->import(offers[peer]);
  };
}

BackendInfo require_gpu(BackendInfo info) {
  if (info.reason.empty()) info.reason = cu::driver_status().problem;
  if (info.reason.empty() && SYMMEM_HAS_KERNELS == 0) {
    info.reason = "symmem was built without GPU kernels; put nvcc on PATH and build it again";
  }
  info.available = info.reason.empty();
  return info;
}

constexpr BackendEntry kCudaBackend{
    .backend = Backend::cuda,
    .on_gpu = true,
    .probe =
        [] {
          return require_gpu({Backend::cuda, true, cu::driver_status().version});
        },
    .make_allocator = [](Device device) -> std::unique_ptr<Allocator> {
      return std::make_unique<CudaAllocator>(cu::Gpu::get(device.index()));
    },
    .make_mapper = [](Step& step, const MapperContext& context) -> std::unique_ptr<Mapper> {
      return std::make_unique<CudaMapper>(step, context);
    }};

}  // namespace symmem::detail

int symmem::device_count() noexcept {
  return detail::cu::driver_status().devices;
}

bool symmem::has_multicast_support(Device device) {
  return device.is_cuda() && detail::cu::why_no_multicast(device.index()).empty();
}
