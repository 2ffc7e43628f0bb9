#include "exec/executor.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "exec/limits.hpp"
#include "protocol/messages.hpp"
#include "protocol/split_tables.hpp"
#include "support/rounding.hpp"

namespace symmem::detail {

LaneLayout lay_out_lane(Device device, int world_size, int most_blocks,
                        std::size_t mailbox_half_bytes, std::size_t payload_bytes) {
  constexpr int kMostPipes = 8;
  const auto pipe_count = static_cast<std::size_t>(std::min(most_blocks, kMostPipes));
  const std::size_t pipes = pipe_count * world_size;
  const std::size_t pipe_half =
      device.is_cuda() ? std::bit_floor(4 * kMiB / pipes) : std::bit_floor(256 * kKiB / pipes);
  const std::size_t mailbox_half = round_up(mailbox_half_bytes, kLinePair);
  std::size_t end = LaneLayout::kMailbox + 2 * mailbox_half;
  const auto append = [&](std::size_t bytes) {
    return static_cast<std::uint32_t>(std::exchange(end, round_up(end + bytes, kLinePair)));
  };
  return {.mailbox_half_bytes = static_cast<std::uint32_t>(mailbox_half),
          .payload_bytes = static_cast<std::uint32_t>(payload_bytes),
          .flags = append(sizeof(std::uint64_t) * world_size * most_blocks),
          .pipes = append(pipes * sizeof(Pipe)),
          .pipe_count = static_cast<std::uint32_t>(pipe_count),
          .pipe_buffers = append(pipes * 2 * pipe_half),
          .pipe_half_bytes = static_cast<std::uint32_t>(pipe_half),
          .tables = append(sizeof(SplitTables)),
          .landing = append(device.is_cuda() ? kLandingBytes : 0),
          .staging = append(0),
          .staging_bytes = static_cast<std::uint32_t>(staging_bytes(device))};
}

void Executor::adopt(const Thresholds& thresholds) noexcept {
  Thresholds& own = geometry_.thresholds = thresholds;
  for (std::size_t* size : {&own.packet_if_symmetric, &own.packet_otherwise, &own.norm_packet}) {
    *size = std::min<std::size_t>(*size, geometry_.layout.payload_bytes);
  }
}

std::unique_ptr<Executor> Executor::make(Step& step, int ranks, Device device, int lanes) {
  return device.is_cuda() ? make_cuda_executor(step, ranks, device, lanes)
                          : make_cpu_executor(step);
}

}  // namespace symmem::detail
