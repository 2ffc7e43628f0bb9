#include "user_kernel.hpp"

extern "C" __global__ void ring(symmem::testing::RingJob job) {
  symmem::testing::pass_around_ring(symmem::device::ThisBlock{}, job);
}
