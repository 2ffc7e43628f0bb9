#include "runtime/runtime.hpp"

#include <algorithm>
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
  const std::vector<std::byte> zeros(std::min(bytes, std::size_t{1} << 20));
  for (std::size_t at = 0; at < bytes; at += zeros.size()) {
    copy_now(zeros.data(), static_cast<std::byte*>(to) + at, std::min(zeros.size(), bytes - at));
  }
}

}  // namespace symmem::detail
