// Times MPI_Allreduce (float32 sum, out of place) by the rules of `symmem bench`, and prints a line
// of JSON for each size in bytes on its command line. compare_mpi.py builds and runs it.

#include <mpi.h>

#include <algorithm>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <limits>
#include <memory>
#include <new>
#include <span>
#include <string>
#include <vector>

#include "host_timing.hpp"
#include "pinning.hpp"

namespace {

struct World {
  World() {
    MPI_Comm_rank(communicator, &rank);
    MPI_Comm_size(communicator, &size);
  }
  void barrier() const { MPI_Barrier(communicator); }
  [[nodiscard]] double slowest(double seconds) const {
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, communicator);
    return seconds;
  }
  void all_reduce(std::span<const float> input, std::span<float> output) const {
    MPI_Allreduce(input.data(), output.data(), static_cast<int>(input.size()), MPI_FLOAT, MPI_SUM,
                  communicator);
  }

  MPI_Comm communicator = MPI_COMM_WORLD;
  int rank = 0;
  int size = 0;
};

/// Aligned to a page, as symmetric buffers are at their best.
auto allocate(std::size_t bytes) {
  constexpr std::size_t kPage = 4096;
  void* memory = std::aligned_alloc(kPage, (bytes / kPage + 1) * kPage);
  if (memory == nullptr) throw std::bad_alloc();
  return std::unique_ptr<float, void (*)(void*)>(static_cast<float*>(memory), std::free);
}

/// Small integers, whose sum is exact in whatever order MPI adds them.
long count_wrong(const World& world, std::span<float> input, std::span<float> output) {
  const auto pattern = [](std::size_t index) { return static_cast<int>(index % 8191); };
  for (std::size_t i = 0; i < input.size(); ++i) {
    input[i] = static_cast<float>(pattern(i) + world.rank);
  }
  std::fill(output.begin(), output.end(), std::numeric_limits<float>::quiet_NaN());
  world.all_reduce(input, output);

  const int sum_of_ranks = world.size * (world.size - 1) / 2;
  long wrong = 0;
  for (std::size_t i = 0; i < output.size(); ++i) {
    if (output[i] != static_cast<float>(pattern(i) * world.size + sum_of_ranks)) ++wrong;
  }
  MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_LONG, MPI_SUM, world.communicator);
  return wrong;
}

void measure(const World& world, std::size_t bytes) {
  const auto input_memory = allocate(bytes);
  const auto output_memory = allocate(bytes);
  const std::span input(input_memory.get(), bytes / sizeof(float));
  const std::span output(output_memory.get(), bytes / sizeof(float));

  const auto timing = symmem::bench::time_on_host(world, std::as_writable_bytes(input),
                                                  [&] { world.all_reduce(input, output); });
  const long wrong = count_wrong(world, input, output);
  if (world.rank == 0) {
    std::printf("{\"ranks\":%d,\"bytes\":%zu,\"time_us\":%.6g,\"wrong\":%ld}\n", world.size, bytes,
                timing.seconds_per_call * 1e6, wrong);
  }
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  const World world;
  symmem::bench::pin_rank(world.rank, world.size);
  for (const std::string& size : std::vector<std::string>(argv + 1, argv + argc)) {
    measure(world, std::stoull(size));
  }
  MPI_Finalize();
}
