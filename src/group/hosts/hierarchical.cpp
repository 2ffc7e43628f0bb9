#include "group/hosts/hierarchical.hpp"

#include <algorithm>
#include <array>

#include "group/hosts/flows.hpp"
#include "support/arithmetic.hpp"
#include "support/rounding.hpp"

namespace symmem::detail {
namespace {

/// Shards go in pieces, a round of which passes four stages. Three rounds are under way at a time,
/// so that the network works while the ranks copy and add. One meeting a turn is enough for that:
/// a half of an area is written again only two meetings later.
class HierarchicalRun {
 public:
  HierarchicalRun(HostsCall& call, const Hierarchical& plan)
      : call_(call),
        topology_(call.topology()),
        plan_(plan),
        rank_(topology_.rank()),
        wide_(plan.op ? accumulator_type(plan.input_type) : plan.input_type) {
    const std::size_t hosts = plan.op ? topology_.host_count() : 1;
    slot_bytes_ = call.area_bytes() / std::max(plan.shards.size(), hosts) / kLinePair * kLinePair;
    piece_ = slot_bytes_ / size_of(wide_);
  }

  void run() {
    std::size_t rounds = 0;
    for (const Hierarchical::Shard& shard : plan_.shards) {
      rounds = std::max(rounds, divide_up(shard.count, piece_));
    }
    if (rounds == 0) return;
    std::array<std::size_t, 2> partials{};
    std::size_t results = 0;
    for (std::size_t turn = 0; turn < rounds + 2; ++turn) {
      const bool starts_round = plan_.op && turn < rounds;
      if (starts_round) stage_inputs(turn);
      call_.await(results);
      call_.meet();
      if (starts_round) partials[turn % 2] = send_partial_sums(turn);
      if (turn >= 2) deliver(turn - 2);
      if (turn >= 1 && turn <= rounds) {
        call_.await(partials[(turn - 1) % 2]);
        results = send_results(turn - 1);
      }
    }
    call_.meet();  // Until then, peers may be reading this rank's results.
  }

 private:
  struct Piece {
    const Hierarchical::Shard& shard;
    /// Of its slot in any area but `arrived`.
    std::size_t slot;
    std::size_t first;
    std::size_t count;
    /// On this host.
    int agent;
  };

  template <class Visit>
  void for_each_piece(std::size_t round, Visit visit) const {
    for (std::size_t index = 0; index < plan_.shards.size(); ++index) {
      const Hierarchical::Shard& shard = plan_.shards[index];
      const std::size_t count = share_of_round(shard.count, piece_, round);
      if (count == 0) continue;
      visit(Piece{shard, index * slot_bytes_, round * piece_, count,
                  topology_.agent_for(shard.owner, topology_.host())});
    }
  }

  void take_input(const Piece& piece, std::byte* to) const {
    const std::size_t size = size_of(plan_.input_type);
    piece.shard.input.for_each_run(piece.first * size, piece.count * size,
                                   [&](const std::byte* from, std::size_t done, std::size_t bytes) {
                                     call_.convert(from, plan_.input_type,
                                                   to + done / size * size_of(wide_), {wide_, 1},
                                                   bytes / size);
                                   });
  }

  [[nodiscard]] std::byte* sum_of_host(int host, std::size_t round) const {
    return call_.area(rank_, Area::arrived, round) + host * slot_bytes_;
  }

  void fold(std::span<std::byte* const> sources, std::byte* to, const Piece& piece) const {
    const ReduceOp op = plan_.op.value_or(ReduceOp::sum);
    call_.fold(sources, to, piece.count * size_of(wide_), wide_,
               op == ReduceOp::avg ? ReduceOp::sum : op);
  }

  /// One transfer with the piece's agent on each other host.
  template <class Where>
  void add_for_agents(std::vector<Transfer>& transfers, Direction direction, std::size_t bytes,
                      Where where) const {
    for (int step = 1; step < topology_.host_count(); ++step) {
      const int host = (topology_.host() + step) % topology_.host_count();
      transfers.push_back({direction, topology_.agent_for(rank_, host), where(host), bytes});
    }
  }

  void stage_inputs(std::size_t round) const {
    for_each_piece(round, [&](const Piece& piece) {
      take_input(piece, call_.area(rank_, Area::staged, round) + piece.slot);
    });
  }

  [[nodiscard]] std::size_t send_partial_sums(std::size_t round) const {
    std::vector<Transfer> transfers;
    for_each_piece(round, [&](const Piece& piece) {
      if (piece.agent != rank_) return;
      std::vector<std::byte*> sources;
      for (const int rank : topology_.ranks_of(topology_.host())) {
        sources.push_back(call_.area(rank, Area::staged, round) + piece.slot);
      }
      const std::size_t bytes = piece.count * size_of(wide_);
      if (piece.shard.owner == rank_) {
        fold(sources, sum_of_host(topology_.host(), round), piece);
        add_for_agents(transfers, Direction::receive, bytes,
                       [&](int host) { return sum_of_host(host, round); });
      } else {
        std::byte* sum = call_.area(rank_, Area::partial, round) + piece.slot;
        fold(sources, sum, piece);
        transfers.push_back({Direction::send, piece.shard.owner, sum, bytes});
      }
    });
    return call_.post(std::move(transfers));
  }

  void finish_own(const Piece& piece, std::size_t round, std::byte* result) const {
    if (!plan_.op) return take_input(piece, result);
    std::vector<std::byte*> sums(topology_.host_count());
    for (int host = 0; host < topology_.host_count(); ++host) sums[host] = sum_of_host(host, round);
    const Conversion last{plan_.output_type, plan_.op == ReduceOp::avg ? topology_.size() : 1};
    std::byte* total = last.type == wide_ && last.divisor == 1 ? result : sums.front();
    fold(sums, total, piece);
    call_.convert(total, wide_, result, last, piece.count);
  }

  [[nodiscard]] std::size_t send_results(std::size_t round) const {
    std::vector<Transfer> transfers;
    for_each_piece(round, [&](const Piece& piece) {
      if (piece.agent != rank_) return;
      std::byte* result = call_.area(rank_, Area::shared, round) + piece.slot;
      const std::size_t bytes = piece.count * size_of(plan_.output_type);
      if (piece.shard.owner == rank_) finish_own(piece, round, result);
      if (!plan_.spreads) return;
      if (piece.shard.owner == rank_) {
        add_for_agents(transfers, Direction::send, bytes, [&](int) { return result; });
      } else {
        transfers.push_back({Direction::receive, piece.shard.owner, result, bytes});
      }
    });
    return call_.post(std::move(transfers));
  }

  void deliver(std::size_t round) const {
    const std::size_t size = size_of(plan_.output_type);
    for_each_piece(round, [&](const Piece& piece) {
      const Hierarchical::Shard& shard = piece.shard;
      const bool is_own = shard.owner == rank_;
      if (is_own ? !plan_.op && shard.input.data == shard.output.data : !plan_.spreads) return;
      if (shard.output.data == nullptr) return;
      const std::byte* result = call_.area(piece.agent, Area::shared, round) + piece.slot;
      shard.output.for_each_run(piece.first * size, piece.count * size,
                                [&](std::byte* to, std::size_t done, std::size_t bytes) {
                                  call_.copy(result + done, to, bytes);
                                });
    });
  }

  HostsCall& call_;
  const Topology& topology_;
  const Hierarchical& plan_;
  int rank_;
  /// The type of partial sums.
  DataType wide_;
  std::size_t slot_bytes_ = 0;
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

void run_hierarchical(HostsCall& call, const Hierarchical& plan) {
  HierarchicalRun(call, plan).run();
}

void hierarchical_all_reduce(HostsCall& call, const ConstArrayRef& input, const ArrayRef& output,
                             ReduceOp op) {
  run_hierarchical(
      call, {slice_by_rank(call.topology(), input, output), input.type, output.type, op, true});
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
