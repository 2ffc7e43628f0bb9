// A user's CUDA program, which sees only the installed headers and library.

#include <cstdio>
#include <exception>
#include <vector>

#include <symmem/device.hpp>
#include <symmem/symmem.hpp>

/// Writes `rank + i` to element i of the next rank.
__global__ void pass_on(symmem::device::WindowView<int> window) {
  const symmem::device::ThisBlock block;
  int* next = window.peer((window.rank + 1) % window.world_size);
  for (int i = block.thread(); i < static_cast<int>(window.size); i += block.threads()) {
    next[i] = window.rank + i;
  }
  static_cast<void>(symmem::device::barrier(block, window));
}

int main() try {
  constexpr int kSkipped = 77;
  if (const symmem::BackendInfo cuda = symmem::backend_info(symmem::Backend::cuda);
      !cuda.available) {
    std::printf("skipped: no GPU: %s\n", cuda.reason.c_str());
    return kSkipped;
  }

  const int gpu = symmem::local_rank() % symmem::device_count();
  const auto group = symmem::Group::from_environment({.device = symmem::Device::cuda(gpu)});
  const auto window = group.rendezvous(group.allocate<int>(1000));
  cudaSetDevice(gpu);
  pass_on<<<1, 256>>>(window.view());
  if (const cudaError_t error = cudaGetLastError()) {
    std::fprintf(stderr, "the kernel did not start: %s\n", cudaGetErrorString(error));
    return 1;
  }

  std::vector<int> received(window.size());
  std::vector<int> sums(window.size());
  symmem::copy(group, window.local(), received);
  symmem::all_reduce(group, window.local(), window.local());
  symmem::copy(group, window.local(), sums);
  group.synchronize();

  const int ranks = group.size();
  const int previous = (group.rank() + ranks - 1) % ranks;
  int wrong = 0;
  for (int i = 0; i < static_cast<int>(window.size()); ++i) {
    wrong += received[i] != previous + i || sums[i] != ranks * (ranks - 1) / 2 + ranks * i;
  }
  std::printf("rank %d of %d: %d elements are wrong\n", group.rank(), ranks, wrong);
  return wrong == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
