#include "user_kernel.hpp"

extern "C" __global__ void ring(symmem::testing::RingJob job) {
  symmem::testing::pass_around_ring(symmem::device::ThisBlock{}, job);
}

extern "C" __global__ void volley(symmem::testing::VolleyJob job) {
  const symmem::device::ThisBlock block;
  symmem::testing::volley(block, job, block.block());
}
