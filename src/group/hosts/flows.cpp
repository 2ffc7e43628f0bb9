#include "group/hosts/flows.hpp"

#include <algorithm>

#include "support/rounding.hpp"

namespace symmem::detail {

// While a round is on the network, the one before is unpacked, and the next is packed. Each peer
// has a slot in an area.
void exchange_flows(HostsCall& call, std::span<const Flow> flows, std::size_t longest) {
  const Topology& topology = call.topology();
  const int rank = topology.rank();
  const std::size_t piece = call.hosts().area_bytes / topology.size() / kLinePair * kLinePair;
  const auto slot_of = [&](const Flow& flow, std::size_t round) {
    if (flow.direction == Direction::receive && topology.is_near(flow.peer)) {
      return call.area(flow.peer, Area::staged, round) + rank * piece;
    }
    const Area area = flow.direction == Direction::send ? Area::staged : Area::arrived;
    return call.area(rank, area, round) + flow.peer * piece;
  };
  // Copies a round's piece of the flow to or from its slot.
  const auto move = [&](const Flow& flow, std::size_t round) {
    std::byte* slot = slot_of(flow, round);
    std::size_t skip = round * piece;
    std::size_t room = piece;
    for (const Rows& part : flow.parts) {
      const std::size_t first = std::min(skip, part.bytes);
      const std::size_t count = std::min(room, part.bytes - first);
      part.for_each_run(first, count, [&](std::byte* own, std::size_t done, std::size_t run) {
        const bool packs = flow.direction == Direction::send;
        call.copy(packs ? own : slot + done, packs ? slot + done : own, run);
      });
      skip -= first;
      room -= count;
      slot += count;
    }
  };

  const std::size_t rounds = divide_up(longest, piece);
  if (rounds == 0) return;
  call.claim_scratch();
  for (const Flow& flow : flows) {
    if (flow.direction == Direction::send) move(flow, 0);
  }
  for (std::size_t round = 0; round <= rounds; ++round) {
    if (round < rounds) call.meet();
    std::vector<Transfer> transfers;
    for (const Flow& flow : flows) {
      std::size_t length = 0;
      for (const Rows& part : flow.parts) length += part.bytes;
      const std::size_t bytes = share_of_round(length, piece, round);
      if (bytes == 0 || topology.is_near(flow.peer)) continue;
      transfers.push_back({flow.direction, flow.peer, slot_of(flow, round), bytes});
    }
    call.post(std::move(transfers));
    for (const Flow& flow : flows) {
      if (flow.direction == Direction::send) {
        move(flow, round + 1);
      } else if (topology.is_near(flow.peer)) {
        move(flow, round);
      } else if (round != 0) {
        move(flow, round - 1);
      }
    }
    call.await();
  }
}

}  // namespace symmem::detail
