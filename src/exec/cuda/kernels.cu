// Compiled once for each family, which SYMMEM_FAMILY names and SYMMEM_FAMILY_HEADER defines.
#include SYMMEM_FAMILY_HEADER
#include "exec/cuda/cuda_machine.cuh"
#include "exec/cuda/kernel_abi.hpp"
#include "protocol/pad_operation.hpp"

namespace symmem::detail {

using AnyBlock = CudaMachine<Passthrough, kBulkThreads>;

/// Defines `symmem_<protocol>_<variant>`, which kernel_set.cpp finds by that name. Unrolled ones
/// wait later: see run_unrolled().
#define SYMMEM_KERNEL(protocol, threads, variant, Reducer)                                       \
  extern "C" __global__ void __launch_bounds__(threads, 1)                                       \
      symmem_##protocol##_##variant(const __grid_constant__ KernelArguments arguments) {         \
    if (threads != kPacketThreads) AnyBlock::await_predecessor();                                \
    protocol(CudaMachine<Reducer, threads>(arguments.call), arguments.call, arguments.remote()); \
  }

#define SYMMEM_KERNELS_moving(protocol, threads) SYMMEM_KERNEL(protocol, threads, any, Passthrough)
#define SYMMEM_KERNELS_floating(protocol, threads)             \
  SYMMEM_KERNEL(protocol, threads, float32, FloatSum<float>)   \
  SYMMEM_KERNEL(protocol, threads, float16, FloatSum<Float16>) \
  SYMMEM_KERNEL(protocol, threads, bfloat16, FloatSum<BFloat16>)
#define SYMMEM_KERNELS_reducing(protocol, threads) \
  SYMMEM_KERNELS_floating(protocol, threads) SYMMEM_KERNEL(protocol, threads, any, AnyReduction)

#define SYMMEM_KERNELS(protocol, threads, variants) SYMMEM_KERNELS_##variants(protocol, threads)
#define SYMMEM_KERNELS_OF_NAME(family) SYMMEM_PROTOCOLS_##family(SYMMEM_KERNELS)
#define SYMMEM_KERNELS_OF(family) SYMMEM_KERNELS_OF_NAME(family)
SYMMEM_KERNELS_OF(SYMMEM_FAMILY)

#ifdef SYMMEM_PROTOCOLS_common
extern "C" __global__ void symmem_pad_operation(const __grid_constant__ PadCall call) {
  AnyBlock::await_predecessor();
  run_pad_operation(device::ThisBlock{}, call);
}

extern "C" __global__ void symmem_count_rejection(std::uint32_t* counter) {
  AnyBlock::await_predecessor();
  device::ThisBlock{}.add_relaxed(counter, 1);
}
#endif

}  // namespace symmem::detail
