// Lends OpenMP's threads to the collectives.
//   OMP_NUM_THREADS=8 symmem run -n 2 -- example_openmp

#include <algorithm>
#include <cstdio>
#include <exception>
#include <vector>

#include <symmem/symmem.hpp>

int main() try {
  int threads = 0;
#pragma omp parallel reduction(+ : threads)
  ++threads;

  const auto parallel_for = [](int tasks, const symmem::CpuThreads::Task& task) {
#pragma omp parallel for schedule(static, 1)
    for (int index = 0; index < tasks; ++index) task(index);
  };
  const auto group = symmem::Group::from_environment(
      {.cpu_threads = {.count = threads, .parallel_for = parallel_for}});

  std::vector<float> values(std::size_t{1} << 20, 1.0F);
  symmem::all_reduce(group, values, values);
  std::printf("rank %d has %g\n", group.rank(), values.back());
  return std::ranges::count(values, group.size()) == std::ssize(values) ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
