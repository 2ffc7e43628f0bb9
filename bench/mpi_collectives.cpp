// Times an MPI collective on float32 by the rules of `symmem bench`, and prints a line of JSON for
// each size. Usage: PROGRAM [--huge-pages] OPERATION BYTES... bench/compare builds and runs it.

#include <malloc.h>
#include <mpi.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <limits>
#include <memory>
#include <new>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "cli/bench/host_timing.hpp"
#include "cli/bench/pinning.hpp"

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
  bool only_root_sends = false;
  bool only_root_receives = false;
  void (*call)(const World& world, const float* input, float* output, int count);
  int (*expected)(const World& world, int index, int count);
};

const std::array<Operation, 8> kOperations = {{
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
        .only_root_sends = true,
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
    {
        .name = "reduce",
        .only_root_receives = true,
        .call =
            [](const World& world, const float* input, float* output, int count) {
              MPI_Reduce(input, output, count, MPI_FLOAT, MPI_SUM, kRoot, world.communicator);
            },
        .expected = [](const World& world, int index,
                       int) { return sum_of_patterns(world, index); },
    },
    {
        .name = "gather",
        .output_has_a_part_per_rank = true,
        .only_root_receives = true,
        .call =
            [](const World& world, const float* input, float* output, int count) {
              MPI_Gather(input, count, MPI_FLOAT, output, count, MPI_FLOAT, kRoot,
                         world.communicator);
            },
        .expected = [](const World&, int index,
                       int count) { return pattern(index / count, index % count); },
    },
    {
        .name = "scatter",
        .input_has_a_part_per_rank = true,
        .only_root_sends = true,
        .call =
            [](const World& world, const float* input, float* output, int count) {
              MPI_Scatter(input, count, MPI_FLOAT, output, count, MPI_FLOAT, kRoot,
                          world.communicator);
            },
        .expected = [](const World& world, int index,
                       int count) { return pattern(kRoot, world.rank * count + index); },
    },
}};

/// Aligned to a page, as symmetric buffers are at their best.
auto allocate(std::size_t bytes) {
  constexpr std::size_t kPage = 4096;
  void* memory = std::aligned_alloc(kPage, (bytes / kPage + 1) * kPage);
  if (memory == nullptr) throw std::bad_alloc();
  return std::unique_ptr<float, void (*)(void*)>(static_cast<float*>(memory), std::free);
}

/// Makes malloc serve the operands, and MPI's temporary buffers, from huge pages that it never
/// gives back. GLIBC_TUNABLES=glibc.malloc.hugetlb=1 does less, and in glibc 2.36 at times nothing.
void keep_heap_in_huge_pages(std::size_t largest_operand) {
  mallopt(M_MMAP_MAX, 0);         // NOLINT(concurrency-mt-unsafe)
  mallopt(M_TRIM_THRESHOLD, -1);  // NOLINT(concurrency-mt-unsafe)
  const std::size_t bytes = 5 * largest_operand + (std::size_t{16} << 20);
  // A refusal shows in huge_kib().
  madvise(allocate(bytes).get(), bytes, MADV_HUGEPAGE);
  // Takes up the start of that range, which is less than a whole huge page.
  static const auto padding = allocate(std::size_t{2} << 20);
}

/// How much of this process's memory is in transparent huge pages.
long huge_kib() {
  std::ifstream rollup("/proc/self/smaps_rollup");
  for (std::string word; rollup >> word && word != "AnonHugePages:";) continue;
  long size = 0;
  rollup >> size;
  return size;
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
  const bool is_root = world.rank == kRoot;
  const std::span output(output_memory.get(),
                         is_root || !operation.only_root_receives ? part * output_parts : 0);
  std::span input(input_memory.get(), part * input_parts);
  if (operation.has_one_buffer) input = output;
  if (operation.only_root_sends && !is_root) input = input.first(0);

  const int count = static_cast<int>(part);
  const auto timing = symmem::bench::time_on_host(world, std::as_writable_bytes(input), [&] {
    operation.call(world, input.data(), output.data(), count);
  });
  const long wrong = count_wrong(world, operation, input, output, count);
  if (world.rank == 0) {
    std::printf("{\"ranks\":%d,\"bytes\":%zu,\"time_us\":%.6g,\"wrong\":%ld,\"huge_kib\":%ld}\n",
                world.size, std::max(input.size_bytes(), output.size_bytes()),
                timing.seconds_per_call * 1e6, wrong, huge_kib());
  }
}

}  // namespace

int main(int argc, char** argv) {
  std::vector<std::string> words(argv + 1, argv + argc);
  const bool wants_huge_pages = std::erase(words, "--huge-pages") > 0;
  const auto* operation = words.size() < 2
                              ? kOperations.end()
                              : std::ranges::find(kOperations, words[0], &Operation::name);
  if (operation == kOperations.end()) {
    std::fprintf(stderr, "name an operation such as all_reduce, then sizes in bytes\n");
    return 2;
  }
  std::vector<std::size_t> sizes;
  for (const std::string& word : std::span(words).subspan(1)) sizes.push_back(std::stoull(word));

  MPI_Init(&argc, &argv);
  const World world;
  symmem::bench::pin_rank(world.rank, world.size);
  if (wants_huge_pages) keep_heap_in_huge_pages(std::ranges::max(sizes));
  for (const std::size_t bytes : sizes) measure(world, *operation, bytes);
  MPI_Finalize();
}
