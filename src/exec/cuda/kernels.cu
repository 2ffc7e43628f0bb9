// The entry points of the embedded fatbin. kernel_set.cpp finds them by name.

#include <symmem/device.hpp>

#include "exec/cuda/cuda_machine.cuh"
#include "exec/cuda/kernel_abi.hpp"
#include "protocol/all_reduce.hpp"
#include "protocol/pad_operation.hpp"

namespace symmem::detail {

#define SYMMEM_PARAMETER const __grid_constant__
#define SYMMEM_KERNEL(threads) \
  extern "C" __global__ void __launch_bounds__(threads, kBulkThreads / threads)

#define SYMMEM_LANE_KERNEL(threads, protocol, suffix, Reducer)                                    \
  SYMMEM_KERNEL(threads)                                                                          \
  symmem_##protocol##_##suffix(SYMMEM_PARAMETER Call call, SYMMEM_PARAMETER AddressTable lanes) { \
    protocol(CudaMachine<Reducer>(call), call, Peers{lanes.addresses, 0});                        \
  }

#define SYMMEM_ZERO_COPY_KERNEL(protocol, suffix, Reducer)                                      \
  SYMMEM_KERNEL(kBulkThreads)                                                                   \
  symmem_##protocol##_##suffix(SYMMEM_PARAMETER Call call, SYMMEM_PARAMETER AddressTable lanes, \
                               SYMMEM_PARAMETER AddressTable inputs,                            \
                               SYMMEM_PARAMETER AddressTable outputs) {                         \
    protocol(CudaMachine<Reducer>(call), call,                                                  \
             Remote{{lanes.addresses, 0}, {inputs.addresses, 0}, {outputs.addresses, 0}});      \
  }

#define SYMMEM_ALL_REDUCE_KERNELS(suffix, Reducer)                       \
  SYMMEM_LANE_KERNEL(kPacketThreads, all_reduce_packet, suffix, Reducer) \
  SYMMEM_ZERO_COPY_KERNEL(all_reduce_one_shot, suffix, Reducer)          \
  SYMMEM_ZERO_COPY_KERNEL(all_reduce_two_shot, suffix, Reducer)          \
  SYMMEM_LANE_KERNEL(kBulkThreads, all_reduce_staged, suffix, Reducer)

SYMMEM_ALL_REDUCE_KERNELS(sum_float32, FloatSum<float>)
SYMMEM_ALL_REDUCE_KERNELS(sum_float64, FloatSum<double>)
SYMMEM_ALL_REDUCE_KERNELS(sum_float16, FloatSum<Float16>)
SYMMEM_ALL_REDUCE_KERNELS(sum_bfloat16, FloatSum<BFloat16>)
SYMMEM_ALL_REDUCE_KERNELS(any, AnyReduction)

SYMMEM_KERNEL(kPacketThreads)
symmem_barrier(SYMMEM_PARAMETER Call call, SYMMEM_PARAMETER AddressTable lanes) {
  run_barrier(CudaMachine<AnyReduction>(call), call, Peers{lanes.addresses, 0});
}

SYMMEM_KERNEL(kPacketThreads)
symmem_pad_operation(SYMMEM_PARAMETER PadCall call) {
  run_pad_operation(device::ThisBlock{}, call);
}

SYMMEM_KERNEL(kPacketThreads)
symmem_count_rejection(LaneHeader* header) {
  device::ThisBlock{}.add_relaxed(&header->rejected, 1);
}

}  // namespace symmem::detail
