#include "backend/fabric_trial.hpp"

#include "backend/cuda/vmm.hpp"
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

}  // namespace symmem::detail
