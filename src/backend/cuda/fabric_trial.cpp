#include "backend/fabric_trial.hpp"

#include <algorithm>
#include <array>

#include "backend/cuda/vmm.hpp"
#include "runtime/cuda/driver.hpp"
#include "support/wire.hpp"

namespace symmem::detail {

FabricOffer offer_on_fabric(Device device) try {
  const cu::Gpu& gpu = cu::Gpu::get(device.index());
  const cu::ContextScope scope(gpu);
  const int types = cu::shareable_handle_types(gpu);
  if ((types & cu::kHandleFabric) == 0) return {};
  const std::size_t bytes = cu::allocation_granularity(gpu);
  const auto memory =
      std::make_shared<cu::MappedMemory>(gpu, cu::Physical::create(gpu, bytes, types), bytes);
  return {memory->physical().offer(cu::kHandleFabric).bytes + encode(bytes), memory};
} catch (const Error&) {
  return {};
}

bool can_map_from_fabric(Device device, const std::string& handle) try {
  const cu::Gpu& gpu = cu::Gpu::get(device.index());
  const cu::ContextScope scope(gpu);
  cu::FabricHandle opaque{};
  std::size_t bytes = 0;
  decode(handle, opaque, bytes);
  // Not the import alone: IMEX may reach further than the links do.
  const cu::MappedMemory mapped(gpu, cu::Physical::import({handle}), bytes);
  return true;
} catch (const Error&) {
  return false;
}

bool is_gone_from_fabric(Device device, const std::string& handle) {
  // CUDA_ERROR_INVALID_VALUE, CUDA_ERROR_INVALID_HANDLE and CUDA_ERROR_NOT_FOUND.
  constexpr std::array<cu::Result, 3> kRejections{1, 400, 500};
  const cu::ContextScope scope(cu::Gpu::get(device.index()));
  cu::FabricHandle opaque{};
  decode(handle, opaque);
  cu::MemoryHandle imported = 0;
  const cu::Result result =
      cu::driver().cuMemImportFromShareableHandle(&imported, &opaque, cu::kHandleFabric);
  if (result == cu::kSuccess) cu::driver().cuMemRelease(imported);
  return std::ranges::count(kRejections, result) != 0;
}

}  // namespace symmem::detail
