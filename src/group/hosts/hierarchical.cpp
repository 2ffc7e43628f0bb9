#include "group/hosts/hierarchical.hpp"

#include <algorithm>
#include <utility>

#include "group/group_state.hpp"
#include "group/hosts/flows.hpp"
#include "support/arithmetic.hpp"
#include "support/rounding.hpp"

namespace symmem::detail {
namespace {

/// What a reduction does to its terms, and then to their total.
ReduceOp combining(ReduceOp op) noexcept {
  return op == ReduceOp::avg ? ReduceOp::sum : op;
}
Conversion rounding(DataType input, DataType output, ReduceOp op, const Topology& topology) {
  return {accumulator_type(input), output, op == ReduceOp::avg ? topology.size() : 1};
}

/// Shards go in pieces, a round of which takes five turns: it is summed within the host, crosses to
/// the owners, is summed there, crosses back, and is delivered. Each turn has one batch, beside
/// which its local steps work on other rounds. A buffer is written again only a meeting after its
/// last reader's turn.
class HierarchicalRun {
 public:
  HierarchicalRun(HostsCall& call, Hierarchical plan)
      : call_(call),
        topology_(call.topology()),
        team_(topology_.ranks_of(topology_.host())),
        plan_(std::move(plan)),
        rank_(topology_.rank()),
        wide_(plan_.op ? accumulator_type(plan_.input_type) : plan_.input_type) {
    // Side by side, an agent's pieces are summed in one launch.
    std::ranges::stable_sort(plan_.shards, {}, [&](const Shard& shard) { return agent_of(shard); });
    std::size_t longest = 0;
    for (const Shard& shard : plan_.shards) longest = std::max(longest, shard.count);
    const std::size_t slots = std::max<std::size_t>(plan_.shards.size(), topology_.host_count());
    const std::size_t most = call.hosts().area_bytes / slots / size_of(wide_);
    rounds_ = static_cast<std::ptrdiff_t>(divide_up(longest, most / kLinePair * kLinePair));
    if (rounds_ != 0) piece_ = round_up(divide_up(longest, rounds_), kLinePair);
  }

  void run() {
    if (rounds_ == 0) return;
    call_.claim_scratch();
    stage_inputs(0);
    for (std::ptrdiff_t turn = 0; turn < rounds_ + 4; ++turn) {
      if ((plan_.op && turn < rounds_) || (plan_.spreads && turn >= 4)) call_.meet();
      std::vector<Transfer> transfers;
      if (plan_.op) add_transfers(transfers, turn - 1, Area::partial);
      if (plan_.spreads) add_transfers(transfers, turn - 3, Area::shared);
      call_.post(std::move(transfers));
      sum_within_host(turn);
      finish_own(turn - 2);
      deliver(turn - 4);
      stage_inputs(turn + 1);
      call_.await();
    }
  }

 private:
  using Shard = Hierarchical::Shard;

  struct Piece {
    const Shard& shard;
    /// Of its slot in any area but `arrived`.
    std::size_t slot;
    std::size_t first;
    std::size_t count;
  };

  [[nodiscard]] int agent_of(const Shard& shard) const {
    return topology_.agent_for(shard.owner, topology_.host());
  }
  [[nodiscard]] std::size_t slot(std::size_t index) const {
    return index * piece_ * size_of(wide_);
  }

  template <class Visit>
  void for_each_piece(std::ptrdiff_t round, Visit visit) const {
    for (std::size_t index = 0; round >= 0 && round < rounds_ && index < plan_.shards.size();
         ++index) {
      const Shard& shard = plan_.shards[index];
      const std::size_t count = share_of_round(shard.count, piece_, round);
      if (count != 0) visit(Piece{shard, slot(index), round * piece_, count});
    }
  }

  void take_input(const Piece& piece, std::byte* to) const {
    const std::size_t size = size_of(plan_.input_type);
    const Conversion widening(plan_.input_type, wide_);
    piece.shard.input.for_each_run(piece.first * size, piece.count * size,
                                   [&](const std::byte* from, std::size_t done, std::size_t bytes) {
                                     call_.copy(from, to + widening.bytes_for(done), bytes,
                                                widening);
                                   });
  }

  void stage_inputs(std::ptrdiff_t round) const {
    if (!plan_.op) return;
    const Area area = team_.size() == 1 ? Area::partial : Area::staged;
    for_each_piece(round, [&](const Piece& piece) {
      take_input(piece, call_.area(rank_, area, round) + piece.slot);
    });
  }

  void sum_within_host(std::ptrdiff_t round) const {
    std::optional<std::size_t> start;
    std::size_t end = 0;
    for_each_piece(round, [&](const Piece& piece) {
      if (agent_of(piece.shard) != rank_) return;
      start = start.value_or(piece.slot);
      end = piece.slot + piece.count * size_of(wide_);
    });
    if (!plan_.op || !start || team_.size() == 1) return;
    std::vector<std::byte*> sources;
    sources.reserve(team_.size());
    for (const int rank : team_) sources.push_back(call_.area(rank, Area::staged, round) + *start);
    call_.fold(sources, call_.area(rank_, Area::partial, round) + *start, end - *start, wide_,
               combining(*plan_.op));
  }

  /// Partial sums go from the agents to the owner, and results the other way.
  void add_transfers(std::vector<Transfer>& transfers, std::ptrdiff_t round, Area area) const {
    const bool are_results = area == Area::shared;
    const Direction owners = are_results ? Direction::send : Direction::receive;
    const Direction agents = are_results ? Direction::receive : Direction::send;
    for_each_piece(round, [&](const Piece& piece) {
      if (agent_of(piece.shard) != rank_) return;
      std::byte* own = call_.area(rank_, area, round) + piece.slot;
      const std::size_t bytes = piece.count * size_of(are_results ? plan_.output_type : wide_);
      if (piece.shard.owner != rank_) {
        return transfers.push_back({agents, piece.shard.owner, own, bytes});
      }
      for (int step = 1; step < topology_.host_count(); ++step) {
        const int host = (topology_.host() + step) % topology_.host_count();
        std::byte* data = are_results ? own : call_.area(rank_, Area::arrived, round) + slot(host);
        transfers.push_back({owners, topology_.agent_for(rank_, host), data, bytes});
      }
    });
  }

  void finish_own(std::ptrdiff_t round) const {
    for_each_piece(round, [&](const Piece& piece) {
      if (piece.shard.owner != rank_) return;
      std::byte* result = call_.area(rank_, Area::shared, round) + piece.slot;
      if (!plan_.op) return take_input(piece, result);
      std::vector<std::byte*> sums(topology_.host_count());
      for (std::size_t host = 0; std::byte * &sum : sums) {
        sum = call_.area(rank_, Area::arrived, round) + slot(host++);
      }
      std::byte* total = std::exchange(sums[topology_.host()],
                                       call_.area(rank_, Area::partial, round) + piece.slot);
      const Conversion last = rounding(plan_.input_type, plan_.output_type, *plan_.op, topology_);
      const std::size_t bytes = piece.count * size_of(wide_);
      call_.fold(sums, last == Conversion() ? result : total, bytes, wide_, combining(*plan_.op));
      if (last != Conversion()) call_.copy(total, result, bytes, last);
    });
  }

  void deliver(std::ptrdiff_t round) const {
    const std::size_t size = size_of(plan_.output_type);
    for_each_piece(round, [&](const Piece& piece) {
      const Shard& shard = piece.shard;
      const bool is_own = shard.owner == rank_;
      if (is_own ? !plan_.op && shard.input.data == shard.output.data : !plan_.spreads) return;
      if (shard.output.data == nullptr) return;
      const std::byte* result = call_.area(agent_of(shard), Area::shared, round) + piece.slot;
      shard.output.for_each_run(piece.first * size, piece.count * size,
                                [&](std::byte* to, std::size_t done, std::size_t bytes) {
                                  call_.copy(result + done, to, bytes);
                                });
    });
  }

  HostsCall& call_;
  const Topology& topology_;
  const std::vector<int>& team_;
  Hierarchical plan_;
  int rank_;
  /// The type of partial sums.
  DataType wide_;
  std::ptrdiff_t rounds_ = 0;
  /// In elements.
  std::size_t piece_ = 0;
};

/// A shard for each rank. A small array has fewer, which saves messages; who adds an element does
/// not change its bits.
std::vector<Hierarchical::Shard> slice_by_rank(const Topology& topology, const ConstArrayRef& input,
                                               const ConstArrayRef& output) {
  constexpr std::size_t kLeastSlice = 1024;
  const std::size_t slice = round_up(divide_up(input.count, topology.size()), kLeastSlice);
  std::vector<Hierarchical::Shard> shards;
  for (std::size_t first = 0; first < input.count; first += slice) {
    const std::size_t count = std::min(slice, input.count - first);
    const auto part_of = [&](const ConstArrayRef& array) {
      const std::size_t size = size_of(array.type);
      return Rows::flat(static_cast<const std::byte*>(array.data) + first * size, count * size);
    };
    shards.push_back({static_cast<int>(shards.size()), count, part_of(input), part_of(output)});
  }
  return shards;
}

}  // namespace

void run_hierarchical(HostsCall& call, Hierarchical plan) {
  HierarchicalRun(call, std::move(plan)).run();
}

std::optional<SmallCall> small_reduction(const Hosts& hosts, const ConstArrayRef& input,
                                         const ArrayRef& output, ReduceOp op, std::size_t first) {
  const DataType wide = accumulator_type(input.type);
  if (input.count * size_of(wide) > hosts.letter_bytes - Letter::kPayloadAt) return std::nullopt;
  const auto bytes = [](std::size_t count, DataType type) {
    return static_cast<std::uint32_t>(count * size_of(type));
  };
  const Parcel parcel{.bytes = bytes(input.count, wide),
                      .giving = {input.type, wide},
                      .given_bytes = bytes(input.count, input.type),
                      .taking = rounding(input.type, output.type, op, hosts.group.topology),
                      .taken_at = bytes(first, wide),
                      .taken_bytes = bytes(output.count, wide)};
  return SmallCall{parcel, wide, combining(op), input.data, output.data};
}

void hierarchical_all_reduce(HostsCall& call, const ConstArrayRef& input, const ArrayRef& output,
                             ReduceOp op) {
  run_hierarchical(
      call, {slice_by_rank(call.topology(), input, output), input.type, output.type, op, true});
}

void all_reduce_by_engine(HostsCall& call, const ConstArrayRef& input, const ArrayRef& output,
                          ReduceOp op) {
  call.claim_scratch();
  std::byte* sums = call.area(call.topology().rank(), Area::shared, 0);
  const std::size_t size = size_of(input.type);
  const std::size_t most = 3 * call.hosts().area_bytes / sizeof(float);
  for (std::size_t first = 0; first < input.count; first += most) {
    const std::size_t count = std::min(most, input.count - first);
    call.copy(static_cast<const std::byte*>(input.data) + first * size, sums, count * size,
              {input.type, DataType::float32});
    call.sum({reinterpret_cast<float*>(sums), count});
    call.copy(sums, static_cast<std::byte*>(output.data) + first * size, count * sizeof(float),
              rounding(input.type, output.type, op, call.topology()));
    call.flush();
  }
}

void hierarchical_broadcast(HostsCall& call, const ArrayRef& data, int root) {
  constexpr std::size_t kMostSentToEachHost = 64 * kKiB;
  const Rows whole = Rows::flat(data.data, data.count * size_of(data.type));
  Hierarchical plan{{{root, data.count, whole, whole}}, data.type, data.type, std::nullopt, true};
  if (call.topology().host_count() > 2 && whole.bytes > kMostSentToEachHost) {
    // The root hands out slices, and their owners share the work of sending to every host.
    plan.shards = slice_by_rank(call.topology(), data, data);
    const int rank = call.topology().rank();
    const std::size_t longest = plan.shards.front().input.bytes;
    std::vector<Flow> flows;
    for (Hierarchical::Shard& shard : plan.shards) {
      if (rank == root) shard.output = {};
      if (shard.owner == root) continue;
      if (rank == root) flows.push_back({Direction::send, shard.owner, {shard.input}});
      if (rank == shard.owner) flows.push_back({Direction::receive, root, {shard.input}});
    }
    exchange_flows(call, flows, longest);
  }
  run_hierarchical(call, plan);
}

}  // namespace symmem::detail
