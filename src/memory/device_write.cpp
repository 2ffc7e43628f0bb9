#include "memory/device_write.hpp"

#include <algorithm>
#include <vector>

#include "driver/gpu.hpp"

namespace symmem::detail {

void write_now(Device device, std::byte* destination, std::span<const std::byte> source) {
  if (!device.is_cuda()) {
    std::ranges::copy(source, destination);
    return;
  }
  cu::Gpu::get(device.index()).copy_now(destination, source.data(), source.size());
}

/// A copy, since the driver's memset may need a kernel, and the GPU may be full of waiting ones.
void zero_now(Device device, std::byte* destination, std::size_t bytes) {
  write_now(device, destination, std::vector<std::byte>(bytes));
}

}  // namespace symmem::detail
