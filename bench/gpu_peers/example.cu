#include "../../examples/packet_all_reduce.hpp"
#include "example.hpp"
#include "launch.cuh"

namespace peers {
namespace {

using symmem::device::Packet;

template <int kRanks>
__global__ void run_example(const __grid_constant__ PacketAllReduce<kRanks> example) {
  // As the library's kernels are, it is set up while the one before it drains.
  cudaGridDependencySynchronize();
  example(symmem::device::ThisBlock{});
}

template <int kRanks>
Variants all_reduce(const Rank& rank, const Reduction& job, const MakeSlots& make_slots) {
  const int packets = job.tokens * kRowVectors;
  Variants variants;
  for (const int threads : {128, 256}) {
    Shape shape = {.threads = threads};
    shape.grid.x = std::min(packets / threads, most_blocks(rank, run_example<kRanks>, shape));
    std::byte* epochs = rank.allocate(shape.blocks() * sizeof(std::uint64_t), {})[rank.number];
    offer(variants, rank, "one shot", run_example<kRanks>, shape,
          PacketAllReduce<kRanks>{.slots = make_slots(2 * kRanks * packets),
                                  .epochs = reinterpret_cast<std::uint64_t*>(epochs),
                                  .input = reinterpret_cast<const Packet*>(job.inputs[rank.number]),
                                  .output = static_cast<Packet*>(job.output),
                                  .count = static_cast<std::uint32_t>(packets)});
  }
  return variants;
}

}  // namespace

Variants example_all_reduce(const Rank& rank, const Reduction& job, const MakeSlots& make_slots) {
  return with_rank_count(rank,
                         [&]<int kRanks>() { return all_reduce<kRanks>(rank, job, make_slots); });
}

}  // namespace peers
