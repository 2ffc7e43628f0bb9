#include "exec/executor.hpp"

#include "exec/limits.hpp"
#include "support/rounding.hpp"

namespace symmem::detail {

LaneLayout lay_out_lane(Device device, int world_size, int most_blocks,
                        std::size_t mailbox_half_bytes, std::size_t payload_bytes) {
  const std::size_t half = round_up(mailbox_half_bytes, kLinePair);
  const std::size_t flags = LaneLayout::kMailbox + 2 * half;
  const std::size_t flag_bytes = sizeof(std::uint64_t) * world_size * most_blocks;
  return {.mailbox_half_bytes = static_cast<std::uint32_t>(half),
          .payload_bytes = static_cast<std::uint32_t>(payload_bytes),
          .flags = static_cast<std::uint32_t>(flags),
          .staging = static_cast<std::uint32_t>(round_up(flags + flag_bytes, kLinePair)),
          .staging_bytes = static_cast<std::uint32_t>(staging_bytes(device))};
}

std::unique_ptr<Executor> Executor::make(Step& step, int ranks, Device device, int lanes) {
  return device.is_cuda() ? make_cuda_executor(step, ranks, device, lanes)
                          : make_cpu_executor(step);
}

}  // namespace symmem::detail
