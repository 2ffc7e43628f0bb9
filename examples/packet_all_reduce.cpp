// Runs packet_all_reduce.hpp, and compares it with the library's all-reduce. g++ builds this file
// for the CPU, and nvcc for GPUs.
//   symmem run -n 4 -- example_packet_all_reduce
//   symmem run -n 4 -- example_packet_all_reduce_cuda

#include "packet_all_reduce.hpp"

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <vector>

#include "launch.hpp"

int main() try {
  using symmem::BFloat16;
  using symmem::device::Packet;
  constexpr int kBlocks = 4;
  constexpr std::size_t kElements = 8192;
  constexpr std::uint32_t kPackets = kElements * sizeof(BFloat16) / sizeof(Packet);

  const auto group = symmem::Group::from_environment({.device = this_device()});
  const auto zeros = [&](std::size_t bytes) {
    auto buffer = group.allocate<std::byte>(bytes);
    symmem::copy(group, std::vector<std::byte>(bytes), buffer);
    return buffer;
  };
  const auto epochs = zeros(kBlocks * sizeof(std::uint64_t)).as<std::uint64_t>();
  const auto slots =
      group.rendezvous(zeros(sizeof(Packet) * 2 * group.size() * kPackets).as<Packet>());
  symmem::barrier(group);  // No rank sends before all have their zeros.

  const auto input = group.allocate<BFloat16>(kElements);
  const auto output = group.allocate<BFloat16>(kElements);
  bool is_right = true;
  for (int call = 0; call < 5; ++call) {
    std::vector<BFloat16> values(kElements);
    for (std::size_t i = 0; i < kElements; ++i) {
      values[i].bits = static_cast<std::uint16_t>(0x3F00 + (i * 7 + call + group.rank()) % 512);
    }
    symmem::copy(group, values, input);
    launch(kBlocks, PacketAllReduce<4>{slots.view(), epochs.data(), input.as<Packet>().data(),
                                       output.as<Packet>().data(), kPackets});
    symmem::all_reduce(group, input, input);

    std::vector<BFloat16> expected(kElements);
    symmem::copy(group, output, values);
    symmem::copy(group, input, expected);
    group.synchronize();  // Throws if a wait gave up.
    for (std::size_t i = 0; i < kElements; ++i) is_right &= values[i].bits == expected[i].bits;
  }
  std::printf("rank %d: %s\n", group.rank(), is_right ? "right" : "wrong");
  return is_right ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
