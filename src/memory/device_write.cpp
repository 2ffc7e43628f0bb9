#include "memory/device_write.hpp"

#include <algorithm>
#include <vector>

#include "driver/driver.hpp"
#include "driver/gpu.hpp"

namespace symmem::detail {

void write_now(Device device, std::byte* destination, std::span<const std::byte> source) {
  if (!device.is_cuda()) {
    std::ranges::copy(source, destination);
    return;
  }
  const cu::Gpu& gpu = cu::Gpu::get(device.index());
  const cu::ContextScope scope(gpu);
  SYMMEM_CU(cuMemcpyAsync, cu::address(destination), cu::address(source.data()), source.size(),
            gpu.service_stream());
  SYMMEM_CU(cuStreamSynchronize, gpu.service_stream());
}

/// A copy, since the driver's memset may need a kernel, and the GPU may be full of waiting ones.
void zero_now(Device device, std::byte* destination, std::size_t bytes) {
  write_now(device, destination, std::vector<std::byte>(bytes));
}

}  // namespace symmem::detail
