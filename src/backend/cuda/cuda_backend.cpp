// GPU memory through the driver's virtual-memory API.

#include "backend/cuda/cuda_backend.hpp"

#include <algorithm>
#include <memory>

#include "backend/cuda/virtual_memory.hpp"
#include "backend/peer_mapping.hpp"
#include "driver/driver.hpp"
#include "driver/fatbin.hpp"
#include "driver/gpu.hpp"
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

class CudaMapper final : public Mapper {
 public:
  CudaMapper(Step& step, const MapperContext& context)
      : gpu_(cu::Gpu::get(context.device.index())), rank_(context.team.rank()) {
    const cu::ContextScope scope(gpu_);
    const bool has_fabric = (cu::shareable_handle_types(gpu_) & cu::kHandleFabric) != 0;
    const bool all_have_fabric =
        std::ranges::all_of(step.gather({encode(has_fabric)}),
                            [](const Message& offer) { return offer.bytes == encode(true); });
    if (context.team.is_threads() || context.team.size() == 1) {
      sharing_ = Sharing::address;
    } else if (all_have_fabric) {
      sharing_ = Sharing::fabric_handle;
    }
  }

  [[nodiscard]] std::shared_ptr<const Mapping> map(
      Step& step, const std::shared_ptr<Segment>& segment) override {
    const cu::ContextScope scope(gpu_);
    return map_offers(step.gather(offer(segment)), rank_, segment,
                      [&](const Message& theirs) { return import(theirs); });
  }

 private:
  enum class Sharing : std::uint8_t { address, descriptor, fabric_handle };

  [[nodiscard]] Message offer(const std::shared_ptr<Segment>& segment) const {
    const cu::Physical& physical = static_cast<cu::MappedMemory&>(*segment).physical();
    if (sharing_ == Sharing::address) return {.object = segment};
    if (sharing_ == Sharing::fabric_handle) {
      return {encode(segment->size(), physical.export_fabric_handle())};
    }
    return {encode(segment->size(), cu::FabricHandle{}),
            std::make_shared<const UniqueFd>(physical.export_descriptor())};
  }

  [[nodiscard]] std::shared_ptr<Segment> import(const Message& offer) const {
    if (sharing_ == Sharing::address) {
      auto memory =
          std::static_pointer_cast<cu::MappedMemory>(std::static_pointer_cast<Segment>(offer.object));
      if (&memory->gpu() != &gpu_) memory->grant_access(gpu_);
      return memory;
    }
    std::size_t bytes = 0;
    cu::FabricHandle handle{};
    decode(offer.bytes, bytes, handle);
    return std::make_shared<cu::MappedMemory>(gpu_,
                                              sharing_ == Sharing::fabric_handle
                                                  ? cu::Physical::import(handle)
                                                  : cu::Physical::import(*offer.descriptor),
                                              bytes);
  }

  const cu::Gpu& gpu_;
  int rank_;
  Sharing sharing_ = Sharing::descriptor;
};

BackendInfo probe() {
  const cu::DriverStatus& status = cu::driver_status();
  BackendInfo info{Backend::cuda, false, status.version, status.problem};
  if (info.reason.empty() && cu::fatbin().empty()) {
    info.reason = "symmem was built without GPU kernels; put nvcc on PATH and build it again";
  }
  info.available = info.reason.empty();
  return info;
}

}  // namespace

const BackendEntry kCudaBackend{
    .backend = Backend::cuda,
    .on_gpu = true,
    .probe = probe,
    .make_allocator = [](Device device) -> std::unique_ptr<Allocator> {
      return std::make_unique<CudaAllocator>(cu::Gpu::get(device.index()));
    },
    .make_mapper = [](Step& step, const MapperContext& context) -> std::unique_ptr<Mapper> {
      return std::make_unique<CudaMapper>(step, context);
    }};

}  // namespace symmem::detail
