#include "exec/executor.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "exec/limits.hpp"
#include "protocol/fifos.hpp"
#include "support/rounding.hpp"

namespace symmem::detail {

LaneLayout lay_out_lane(Device device, int world_size, int most_blocks,
                        std::size_t mailbox_half_bytes, std::size_t payload_bytes,
                        int cpu_threads) {
  constexpr std::size_t kStagingOfThread = 256 * kKiB;
  const std::uint32_t fifo_depth = device.is_cuda() ? 1024 : 64;
  const auto fifo_count = static_cast<std::size_t>(std::min(most_blocks, kMostFifos));
  const std::size_t fifos = fifo_count * world_size;
  const std::size_t fifo_half = std::bit_floor(
      device.is_cuda() ? std::min(16 * kMiB / fifos, 128 * kKiB) : 256 * kKiB / fifos);
  const std::size_t mailbox_half = round_up(mailbox_half_bytes, kLinePair);
  std::size_t end = LaneLayout::kMailbox + 2 * mailbox_half;
  const auto append = [&](std::size_t bytes) {
    return static_cast<std::uint32_t>(std::exchange(end, round_up(end + bytes, kLinePair)));
  };
  return {.mailbox_half_bytes = static_cast<std::uint32_t>(mailbox_half),
          .payload_bytes = static_cast<std::uint32_t>(payload_bytes),
          .flags = append(
              std::max(sizeof(std::uint64_t) * world_size * most_blocks, kLinePair * cpu_threads)),
          .fifos = append(device.is_cuda()
                              ? StripeLayout(world_size, fifo_depth, fifo_half).stripe(fifo_count)
                              : fifos * ring_bytes(fifo_depth)),
          .fifo_count = static_cast<std::uint32_t>(fifo_count),
          .fifo_depth = fifo_depth,
          .fifo_buffers = append(fifos * (device.is_cuda() ? kStripeSlots : 2) * fifo_half),
          .fifo_half_bytes = static_cast<std::uint32_t>(fifo_half),
          .tables = append(kTableBytes),
          .copy_engine_area = append(device.is_cuda() ? kCopyEngineBytes : 0),
          .staging = append(0),
          .staging_bytes = static_cast<std::uint32_t>(
              std::max(staging_bytes(device), kStagingOfThread * cpu_threads))};
}

void Executor::copy(const std::byte* source, std::byte* destination, std::size_t bytes,
                    Stream stream) {
  runtime_.copy(source, destination, bytes, stream);
  if (queued_) queued_->mark(stream);
}

void Executor::write_value(std::uint32_t* word, std::uint32_t value, Stream stream) {
  runtime_.write_value(word, value, stream);
  if (queued_) queued_->mark(stream);
}

void Executor::adopt(Site site, const Thresholds& thresholds) noexcept {
  geometry_.crossing_bytes = crossing_bytes_at(site);
  Thresholds& own = geometry_.thresholds = thresholds;
  for (std::size_t* size : {&own.packet_if_symmetric, &own.norm_packet}) {
    *size = std::min(*size, own.packet_otherwise);
  }
}

std::unique_ptr<Executor> Executor::make(Step& step, int ranks, Device device, int lanes,
                                         const CpuThreads& threads) {
  return device.is_cuda() ? make_gpu_executor(step, ranks, device, lanes)
                          : make_cpu_executor(step, threads);
}

}  // namespace symmem::detail
