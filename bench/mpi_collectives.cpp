// Times an MPI collective on float32 by the rules of `symmem bench`, and prints a line of JSON for
// each size. Usage: PROGRAM OPERATION BYTES... compare_mpi.py builds and runs it.

#include <mpi.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <limits>
#include <memory>
#include <new>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "host_timing.hpp"
#include "pinning.hpp"

namespace {

constexpr int kRoot = 0;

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

  MPI_Comm communicator = MPI_COMM_WORLD;
  int rank = 0;
  int size = 0;
};

/// Small integers, whose sum is exact in whatever order MPI adds them.
int pattern(int rank, int index) {
  return index % 8191 + 101 * rank;
}

int sum_of_patterns(const World& world, int index) {
  int sum = 0;
  for (int rank = 0; rank < world.size; ++rank) sum += pattern(rank, index);
  return sum;
}

/// `count` is always the number of elements in one part.
struct Operation {
  std::string_view name;
  bool input_has_a_part_per_rank = false;
  bool output_has_a_part_per_rank = false;
  /// The root's input is its output, and the others have none.
  bool has_one_buffer = false;
  void (*call)(const World& world, const float* input, float* output, int count);
  int (*expected)(const World& world, int index, int count);
};

const std::array<Operation, 5> kOperations = {{
    {
        .name = "all_reduce",
        .call =
            [](const World& world, const float* input, float* output, int count) {
              MPI_Allreduce(input, output, count, MPI_FLOAT, MPI_SUM, world.communicator);
            },
        .expected = [](const World& world, int index,
                       int) { return sum_of_patterns(world, index); },
    },
    {
        .name = "all_gather",
        .output_has_a_part_per_rank = true,
        .call =
            [](const World& world, const float* input, float* output, int count) {
              MPI_Allgather(input, count, MPI_FLOAT, output, count, MPI_FLOAT, world.communicator);
            },
        .expected = [](const World&, int index,
                       int count) { return pattern(index / count, index % count); },
    },
    {
        .name = "reduce_scatter",
        .input_has_a_part_per_rank = true,
        .call =
            [](const World& world, const float* input, float* output, int count) {
              MPI_Reduce_scatter_block(input, output, count, MPI_FLOAT, MPI_SUM,
                                       world.communicator);
            },
        .expected = [](const World& world, int index,
                       int count) { return sum_of_patterns(world, world.rank * count + index); },
    },
    {
        .name = "broadcast",
        .has_one_buffer = true,
        .call = [](const World& world, const float*, float* data,
                   int count) { MPI_Bcast(data, count, MPI_FLOAT, kRoot, world.communicator); },
        .expected = [](const World&, int index, int) { return pattern(kRoot, index); },
    },
    {
        .name = "all_to_all",
        .input_has_a_part_per_rank = true,
        .output_has_a_part_per_rank = true,
        .call =
            [](const World& world, const float* input, float* output, int count) {
              MPI_Alltoall(input, count, MPI_FLOAT, output, count, MPI_FLOAT, world.communicator);
            },
        .expected =
            [](const World& world, int index, int count) {
              return pattern(index / count, world.rank * count + index % count);
            },
    },
}};

/// Aligned to a page, as symmetric buffers are at their best.
auto allocate(std::size_t bytes) {
  constexpr std::size_t kPage = 4096;
  void* memory = std::aligned_alloc(kPage, (bytes / kPage + 1) * kPage);
  if (memory == nullptr) throw std::bad_alloc();
  return std::unique_ptr<float, void (*)(void*)>(static_cast<float*>(memory), std::free);
}

long count_wrong(const World& world, const Operation& operation, std::span<float> input,
                 std::span<float> output, int count) {
  std::ranges::fill(output, std::numeric_limits<float>::quiet_NaN());
  for (int i = 0; i < std::ssize(input); ++i) input[i] = static_cast<float>(pattern(world.rank, i));
  operation.call(world, input.data(), output.data(), count);

  long wrong = 0;
  for (int i = 0; i < std::ssize(output); ++i) {
    if (output[i] != static_cast<float>(operation.expected(world, i, count))) ++wrong;
  }
  MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_LONG, MPI_SUM, world.communicator);
  return wrong;
}

/// `bytes` is the size of the larger operand, rounded down to equal parts.
void measure(const World& world, const Operation& operation, std::size_t bytes) {
  const std::size_t input_parts = operation.input_has_a_part_per_rank ? world.size : 1;
  const std::size_t output_parts = operation.output_has_a_part_per_rank ? world.size : 1;
  const std::size_t part = bytes / sizeof(float) / std::max(input_parts, output_parts);
  const auto input_memory = allocate(bytes);
  const auto output_memory = allocate(bytes);
  const std::span output(output_memory.get(), part * output_parts);
  std::span input(input_memory.get(), part * input_parts);
  if (operation.has_one_buffer) input = output.first(world.rank == kRoot ? part : 0);

  const int count = static_cast<int>(part);
  const auto timing = symmem::bench::time_on_host(world, std::as_writable_bytes(input), [&] {
    operation.call(world, input.data(), output.data(), count);
  });
  const long wrong = count_wrong(world, operation, input, output, count);
  if (world.rank == 0) {
    std::printf("{\"ranks\":%d,\"bytes\":%zu,\"time_us\":%.6g,\"wrong\":%ld}\n", world.size,
                std::max(input.size_bytes(), output.size_bytes()), timing.seconds_per_call * 1e6,
                wrong);
  }
}

}  // namespace

int main(int argc, char** argv) {
  const std::string_view name = argc > 1 ? argv[1] : "";
  const auto* operation = std::ranges::find(kOperations, name, &Operation::name);
  if (operation == kOperations.end()) {
    std::fprintf(stderr, "name an operation that compare_mpi.py lists, then sizes in bytes\n");
    return 2;
  }
  const std::vector<std::string> sizes(argv + 2, argv + argc);
  MPI_Init(&argc, &argv);
  const World world;
  symmem::bench::pin_rank(world.rank, world.size);
  for (const std::string& size : sizes) measure(world, *operation, std::stoull(size));
  MPI_Finalize();
}
