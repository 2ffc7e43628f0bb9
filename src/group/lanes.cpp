#include "group/lanes.hpp"

#include <algorithm>

#include <symmem/device/window_view.hpp>

#include "runtime/runtime.hpp"
#include "support/errors.hpp"
#include "support/rounding.hpp"

namespace symmem::detail {

Lanes::Lanes(Step& step, const Team& team, const Allocator& allocator, Mapper& mapper,
             Device device, const Geometry& geometry, int count)
    : lanes_(static_cast<std::size_t>(count)), message_lanes_(lanes_.size()) {
  const LaneLayout& layout = geometry.layout;
  constexpr std::size_t kFaultFlagsBytes =
      round_up(sizeof(device::detail::FaultFlags) +
                   device::detail::PlainLinks::kLocks * sizeof(std::uint32_t),
               kLinePair);
  const std::size_t lane_bytes = std::size_t{layout.staging} + layout.staging_bytes;
  const std::shared_ptr<Segment> segment = allocator.allocate(
      round_up(kFaultFlagsBytes + lanes_.size() * lane_bytes, allocator.granularity()));
  mapping_ = mapper.map(step, segment);
  fault_flags_ = reinterpret_cast<device::detail::FaultFlags*>(segment->data());
  Runtime::of(device).zero_now(segment->data(), kFaultFlagsBytes);
  std::size_t offset = kFaultFlagsBytes;
  for (Lane& lane : lanes_) {
    lane.record = &FlightRecord::of(team, team.rank(), static_cast<int>(&lane - lanes_.data()));
    lane.own = segment->data() + offset;
    if (mapping_->multicast != nullptr) lane.multicast = mapping_->multicast + offset;
    lane.peers = {mapping_->peers.data(), offset};
    Runtime::of(device).zero_now(lane.own, layout.fifo_buffers);
    offset += lane_bytes;
    Lane& twin = message_lanes_[&lane - lanes_.data()];
    twin.record = lane.record;
    twin.geometry = lane.geometry = geometry;
    lane.own_threads = geometry.cpu_threads;
    twin.own = lane.own;
    twin.peers = lane.peers;
  }
}

void Lanes::check(int index) const {
  if (index >= 0 && index < count()) return;
  reject("lane ", index, " does not exist; use 0 to ", count() - 1,
         ", or raise GroupOptions::lanes");
}

bool Lanes::are_idle() const noexcept {
  return std::ranges::none_of(lanes_, [](const Lane& lane) { return lane.is_busy.load(); });
}

std::uint64_t Lanes::calls() const noexcept {
  std::uint64_t total = 0;
  for (const Lane& lane : lanes_) total += lane.record->collectives();
  return total;
}

}  // namespace symmem::detail
