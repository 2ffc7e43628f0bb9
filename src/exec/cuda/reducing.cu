#include "exec/cuda/kernel.cuh"

namespace symmem::detail {

#define SYMMEM_REDUCING_KERNELS(protocol, threads) \
  SYMMEM_FLOAT_KERNELS(protocol, threads)          \
  SYMMEM_KERNEL(protocol, threads, any, AnyReduction)

SYMMEM_REDUCING_PROTOCOLS(SYMMEM_REDUCING_KERNELS)

}  // namespace symmem::detail
