#pragma once

// All that differs between the CPU and the GPU for the examples with kernels of their own. A kernel
// is a struct whose call operator takes the block that runs it.

#include <algorithm>
#include <stdexcept>

#include <symmem/device.hpp>
#include <symmem/symmem.hpp>

#ifdef __CUDACC__

inline symmem::Device this_device() {
  return symmem::Device::cuda(symmem::local_rank() % std::max(symmem::device_count(), 1));
}

template <class Kernel>
__global__ void run_on_gpu(Kernel kernel) {
  kernel(symmem::device::ThisBlock{});
}

/// Blocks wait for their peers, so all of them must fit on the GPU at once.
template <class Kernel>
void launch(int blocks, const Kernel& kernel) {
  cudaSetDevice(this_device().index());
  run_on_gpu<<<blocks, 256>>>(kernel);
  if (const cudaError_t error = cudaGetLastError())
    throw std::runtime_error(cudaGetErrorString(error));
}

#else

inline symmem::Device this_device() {
  return symmem::Device::host();
}

/// The calling thread is the only thread of the only block.
template <class Kernel>
void launch(int /*blocks*/, const Kernel& kernel) {
  kernel(symmem::device::ThisBlock{});
}

#endif
