#include "api/group/lanes.hpp"

#include "memory/device_write.hpp"
#include "support/rounding.hpp"

namespace symmem::detail {

Lanes::Lanes(Step& step, const Team& team, const Allocator& allocator, Mapper& mapper,
             Device device, const LaneLayout& layout, int count)
    : lanes_(static_cast<std::size_t>(count)) {
  constexpr std::size_t kClaimsBytes = round_up(sizeof(device::detail::Claims), kLinePair);
  const std::size_t lane_bytes = std::size_t{layout.staging} + layout.staging_bytes;
  const std::shared_ptr<Segment> segment = allocator.allocate(
      round_up(kClaimsBytes + lanes_.size() * lane_bytes, allocator.granularity()));
  mapping_ = mapper.map(step, segment);
  claims_ = reinterpret_cast<device::detail::Claims*>(segment->data());
  zero_now(device, segment->data(), kClaimsBytes);
  std::size_t offset = kClaimsBytes;
  for (Lane& lane : lanes_) {
    lane.journal = &Journal::of(team, team.rank(), static_cast<int>(&lane - lanes_.data()));
    lane.own = segment->data() + offset;
    if (mapping_->multicast != nullptr) lane.multicast = mapping_->multicast + offset;
    lane.peers = {mapping_->peers.data(), offset};
    zero_now(device, lane.own, layout.pipe_buffers);
    offset += lane_bytes;
  }
}

std::uint64_t Lanes::calls() const noexcept {
  std::uint64_t total = 0;
  for (const Lane& lane : lanes_) total += lane.journal->collectives();
  return total;
}

}  // namespace symmem::detail
