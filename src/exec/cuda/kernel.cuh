#pragma once

#include "exec/cuda/cuda_machine.cuh"
#include "exec/cuda/kernel_abi.hpp"
#include "protocol/protocols.hpp"

namespace symmem::detail {

/// The GPU may set a kernel up while the one before it drains. This comes before any access to
/// memory, and returns when that one is complete. Our kernels never release their successors early.
__device__ __forceinline__ void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace symmem::detail

/// Defines `symmem_<protocol>_<variant>`, which kernel_set.cpp finds by that name.
#define SYMMEM_KERNEL(protocol, threads, variant, Reducer)                                       \
  extern "C" __global__ void __launch_bounds__(threads, 1)                                       \
      symmem_##protocol##_##variant(const __grid_constant__ KernelArguments arguments) {         \
    await_previous_kernel();                                                                     \
    protocol(CudaMachine<Reducer, threads>(arguments.call), arguments.call, arguments.remote()); \
  }

#define SYMMEM_FLOAT_KERNELS(protocol, threads)                \
  SYMMEM_KERNEL(protocol, threads, float32, FloatSum<float>)   \
  SYMMEM_KERNEL(protocol, threads, float16, FloatSum<Float16>) \
  SYMMEM_KERNEL(protocol, threads, bfloat16, FloatSum<BFloat16>)
