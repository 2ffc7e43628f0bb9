#include "exec/cuda/kernel.cuh"

namespace symmem::detail {

SYMMEM_FLOAT_PROTOCOLS(SYMMEM_FLOAT_KERNELS)

}  // namespace symmem::detail
