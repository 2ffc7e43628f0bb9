#include "exec/cuda/kernel.cuh"
#include "protocol/pad_operation.hpp"

namespace symmem::detail {

#define SYMMEM_MOVING_KERNEL(protocol, threads) SYMMEM_KERNEL(protocol, threads, any, Passthrough)

SYMMEM_MOVING_PROTOCOLS(SYMMEM_MOVING_KERNEL)

extern "C" __global__ void symmem_pad_operation(const __grid_constant__ PadCall call) {
  await_previous_kernel();
  run_pad_operation(device::ThisBlock{}, call);
}

extern "C" __global__ void symmem_count_rejection(std::uint32_t* counter) {
  await_previous_kernel();
  device::ThisBlock{}.add_relaxed(counter, 1);
}

}  // namespace symmem::detail
