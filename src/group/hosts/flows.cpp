#include "group/hosts/flows.hpp"

#include <algorithm>

#include "support/rounding.hpp"

namespace symmem::detail {
namespace {

std::size_t length_of(const Flow& flow) {
  std::size_t bytes = 0;
  for (const Rows& part : flow.parts) bytes += part.bytes;
  return bytes;
}

/// Each round is packed while the one before it is on the network.
class FlowRun {
 public:
  enum class Reach : bool { ends_alone, all_ranks };

  FlowRun(HostsCall& call, std::span<const Flow> flows, std::size_t slots, Reach reach)
      : call_(call),
        flows_(flows),
        rank_(call.topology().rank()),
        piece_(call.area_bytes() / slots / kLinePair * kLinePair),
        reach_(reach) {}

  void run(std::size_t longest) const {
    const std::size_t rounds = divide_up(longest, piece_);
    std::size_t ticket = 0;
    for (std::size_t round = 0; round <= rounds; ++round) {
      const std::size_t previous = std::exchange(ticket, start(round));
      // Also after the last round, until which peers may be reading.
      if (reach_ == Reach::all_ranks) call_.meet();
      for_each_piece(round, [&](const Flow& flow, std::size_t, std::size_t bytes) {
        if (flow.direction == Direction::send || !is_shared(flow)) return;
        move(flow, round, call_.area(flow.peer, Area::staged, round) + rank_ * piece_, bytes);
      });
      if (round == 0) continue;
      call_.await(previous);
      for_each_piece(round - 1, [&](const Flow& flow, std::size_t slot, std::size_t bytes) {
        if (flow.direction == Direction::send || is_shared(flow)) return;
        move(flow, round - 1, call_.area(rank_, Area::arrived, round - 1) + slot, bytes);
      });
    }
    call_.drain();
  }

 private:
  [[nodiscard]] bool is_shared(const Flow& flow) const {
    return reach_ == Reach::all_ranks && call_.topology().is_near(flow.peer);
  }

  template <class Visit>
  void for_each_piece(std::size_t round, Visit visit) const {
    std::size_t sends = 0;
    std::size_t receives = 0;
    for (const Flow& flow : flows_) {
      const std::size_t ordinal = (flow.direction == Direction::send ? sends : receives)++;
      const std::size_t slot = reach_ == Reach::all_ranks ? flow.peer : ordinal;
      const std::size_t bytes = share_of_round(length_of(flow), piece_, round);
      if (bytes != 0) visit(flow, slot * piece_, bytes);
    }
  }

  /// Copies a round's piece of the flow to or from `packed`.
  void move(const Flow& flow, std::size_t round, std::byte* packed, std::size_t bytes) const {
    std::size_t skip = round * piece_;
    for (const Rows& part : flow.parts) {
      const std::size_t first = std::min(skip, part.bytes);
      const std::size_t count = std::min(bytes, part.bytes - first);
      part.for_each_run(first, count, [&](std::byte* own, std::size_t done, std::size_t run) {
        const bool packs = flow.direction == Direction::send;
        call_.copy(packs ? own : packed + done, packs ? packed + done : own, run);
      });
      skip -= first;
      bytes -= count;
      packed += count;
    }
  }

  [[nodiscard]] std::size_t start(std::size_t round) const {
    std::vector<Transfer> transfers;
    for_each_piece(round, [&](const Flow& flow, std::size_t slot, std::size_t bytes) {
      const bool sends = flow.direction == Direction::send;
      std::byte* packed = call_.area(rank_, sends ? Area::staged : Area::arrived, round) + slot;
      if (sends) move(flow, round, packed, bytes);
      if (!is_shared(flow)) transfers.push_back({flow.direction, flow.peer, packed, bytes});
    });
    return call_.post(std::move(transfers));
  }

  HostsCall& call_;
  std::span<const Flow> flows_;
  int rank_;
  std::size_t piece_;
  Reach reach_;
};

}  // namespace

void exchange_flows(HostsCall& call, std::span<const Flow> flows, std::size_t longest) {
  FlowRun(call, flows, call.topology().size(), FlowRun::Reach::all_ranks).run(longest);
}

void pass_flows(HostsCall& call, std::span<const Flow> flows, std::size_t slots) {
  std::size_t longest = 0;
  for (const Flow& flow : flows) longest = std::max(longest, length_of(flow));
  FlowRun(call, flows, slots, FlowRun::Reach::ends_alone).run(longest);
}

}  // namespace symmem::detail
