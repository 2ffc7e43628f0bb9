#include "runtime/runtime.hpp"

#include <vector>

namespace symmem::detail {

const Runtime& Runtime::of(Device device) {
  return device.is_cuda() ? gpu_runtime(device.index()) : host_runtime();
}

void Runtime::copy_now(const void* from, void* to, std::size_t bytes) const {
  copy(from, to, bytes, service_stream());
  synchronize(service_stream());
}

/// A copy, since a fill may need a kernel, and the GPU may be full of waiting ones.
void Runtime::zero_now(void* to, std::size_t bytes) const {
  copy_now(std::vector<std::byte>(bytes).data(), to, bytes);
}

}  // namespace symmem::detail
