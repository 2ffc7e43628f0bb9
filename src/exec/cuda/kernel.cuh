#pragma once

#include "exec/cuda/cuda_machine.cuh"
#include "exec/cuda/kernel_abi.hpp"
#include "protocol/protocols.hpp"

/// Defines `symmem_<protocol>_<variant>`, which kernel_set.cpp finds by that name.
#define SYMMEM_KERNEL(protocol, threads, variant, Reducer)                                       \
  extern "C" __global__ void __launch_bounds__(threads, 1)                                       \
      symmem_##protocol##_##variant(const __grid_constant__ KernelArguments arguments) {         \
    protocol(CudaMachine<Reducer, threads>(arguments.call), arguments.call, arguments.remote()); \
  }

#define SYMMEM_FLOAT_KERNELS(protocol, threads)                \
  SYMMEM_KERNEL(protocol, threads, float32, FloatSum<float>)   \
  SYMMEM_KERNEL(protocol, threads, float16, FloatSum<Float16>) \
  SYMMEM_KERNEL(protocol, threads, bfloat16, FloatSum<BFloat16>)
