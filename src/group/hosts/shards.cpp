#include "group/hosts/shards.hpp"

#include <algorithm>
#include <utility>

#include "bootstrap/meeting.hpp"
#include "group/group_state.hpp"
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

/// Two hosts that trade their partial sums both have the results, a crossing earlier and for the
/// same bytes. Each agent is then an owner.
bool is_mutual(const Topology& topology, const ShardTable& table) {
  return table.op && table.spreads && topology.host_count() == 2 &&
         accumulator_type(table.input_type) == table.output_type;
}

/// Calls `visit(address, bytes before it, bytes)` for each contiguous part of that range.
template <class Visit>
void for_each_run(std::span<const Rows> list, std::size_t first, std::size_t bytes, Visit visit) {
  for (std::size_t done = 0; const Rows& rows : list) {
    auto* data = static_cast<std::byte*>(const_cast<void*>(rows.data));
    const std::size_t width = rows.pitch == rows.row_bytes ? rows.bytes : rows.row_bytes;
    for (std::size_t run = 0; done < bytes && first < rows.bytes; first += run, done += run) {
      run = std::min(width - first % width, bytes - done);
      visit(data + first / width * rows.pitch + first % width, done, run);
    }
    first -= std::min(first, rows.bytes);
  }
}

/// Shards go in pieces, a round of which takes five turns: each host makes its term, that crosses
/// to the owner, who makes the result, which crosses back, and is delivered. Each turn has one
/// batch, beside which its local steps work on other rounds. A buffer is written again only a
/// meeting after its last reader's turn.
class Pipeline {
 public:
  Pipeline(HostsCall& call, const ShardTable& table) : call_(call), table_(table) {
    std::size_t longest = table.longest.value_or(0);
    for (const Shard& shard : table.shards) {
      shards_.push_back(&shard);
      longest = std::max(longest, shard.count);
    }
    // Side by side, an agent's pieces are summed in one launch.
    if (table.op) std::ranges::stable_sort(shards_, {}, [&](auto* it) { return agent_of(*it); });
    const std::size_t terms = table.op && !is_mutual_ ? topology_.host_count() : 1;
    const std::size_t slots = table.longest ? topology_.size() : std::max(shards_.size(), terms);
    const std::size_t most = call.hosts().area_bytes / slots / size_of(wide_);
    rounds_ = static_cast<std::ptrdiff_t>(divide_up(longest, most / kLinePair * kLinePair));
    if (rounds_ != 0) piece_ = round_up(divide_up(longest, rounds_), kLinePair);
  }

  void run() {
    if (rounds_ == 0) return;
    const bool crosses_back = table_.spreads && !is_mutual_;
    call_.claim_scratch();
    each_piece(0, &Pipeline::stage);
    for (std::ptrdiff_t turn = 0; turn < rounds_ + 4; ++turn) {
      each_piece(turn - 1, &Pipeline::cross_to_owner);
      if (crosses_back) each_piece(turn - 3, &Pipeline::cross_back);
      std::function<void()> local_steps = [&] {
        table_.op ? sum_within_host(turn) : each_piece(turn, &Pipeline::offer);
        each_piece(turn - 2, &Pipeline::make_result);
        each_piece(turn - 4, &Pipeline::deliver);
        each_piece(turn + 1, &Pipeline::stage);
      };
      // After a failure a GPU's kernels do nothing, but its batches still send whatever the scratch
      // holds. Letters in the last keep other hosts from taking that for a result.
      const bool closes = call_.hosts().stream_engine && turn == rounds_ + (crosses_back ? 2 : 0);
      const bool reads_peers =
          has_round(table_.op ? turn : turn - 2) || (table_.spreads && turn >= 4);
      if (reads_peers && !closes) call_.meet();
      // With one round a turn has no batch or nothing else, and so needs no second stream.
      if (rounds_ == 1) std::exchange(local_steps, nullptr)();
      closes ? call_.trade_letters(nullptr, std::exchange(transfers_, {}), local_steps)
             : call_.exchange(std::exchange(transfers_, {}), local_steps);
    }
  }

 private:
  struct Part {
    const Shard& shard;
    std::ptrdiff_t round;
    /// In any area but `arrived`.
    std::size_t slot;
    std::size_t first;
    std::size_t count;
  };

  [[nodiscard]] bool has_round(std::ptrdiff_t round) const { return round >= 0 && round < rounds_; }
  [[nodiscard]] int agent_of(const Shard& shard) const {
    return topology_.agent_for(shard.owner, topology_.host());
  }
  [[nodiscard]] bool owns(const Shard& shard) const {
    return rank_ == (is_mutual_ ? agent_of(shard) : shard.owner);
  }
  [[nodiscard]] std::byte* place(const Part& part, int rank, Area area) const {
    return call_.area(rank, area, part.round) + part.slot * piece_ * size_of(wide_);
  }
  /// On the owner, where the term is that `sender` has made.
  [[nodiscard]] std::byte* term_of(Part part, int sender) const {
    if (topology_.is_near(sender)) return place(part, sender, Area::partial);
    if (!is_mutual_)
      part.slot = table_.op ? topology_.hosts()[sender] : table_.longest ? sender : 0;
    return place(part, rank_, Area::arrived);
  }

  template <class Step>
  void each_piece(std::ptrdiff_t round, Step step) {
    for (std::size_t index = 0; has_round(round) && index < shards_.size(); ++index) {
      const Shard& shard = *shards_[index];
      const std::size_t count = Piece(round * piece_, piece_, shard.count).bytes;
      const std::size_t slot = table_.longest ? shard.owner : index;
      if (count != 0) std::invoke(step, this, Part{shard, round, slot, round * piece_, count});
    }
  }

  void take_input(const Part& part, std::byte* to) {
    const std::size_t size = size_of(table_.input_type);
    const Conversion widening(table_.input_type, wide_);
    for_each_run(part.shard.input, part.first * size, part.count * size,
                 [&](const std::byte* from, std::size_t done, std::size_t bytes) {
                   call_.copy(from, to + widening.bytes_for(done), bytes, widening);
                 });
  }
  void give_output(const Part& part, const std::byte* from) {
    const std::size_t size = size_of(table_.output_type);
    for_each_run(part.shard.output, part.first * size, part.count * size,
                 [&](std::byte* to, std::size_t done, std::size_t bytes) {
                   call_.copy(from + done, to, bytes);
                 });
  }

  // A mutual table's rows are flat. So what no other rank reads is summed where the caller has it.
  [[nodiscard]] std::byte* in_place(const std::vector<Rows>& rows, const Part& part) const {
    return static_cast<std::byte*>(const_cast<void*>(rows[0].data)) + part.first * size_of(wide_);
  }
  [[nodiscard]] bool reads_in_place(const Shard& shard) const {
    return is_mutual_ && owns(shard) && table_.input_type == wide_ &&
           shards_.size() <= team_.size();
  }
  [[nodiscard]] bool writes_in_place() const { return is_mutual_ && team_.size() == 1; }

  void stage(const Part& part) {
    if (!table_.op || team_.size() == 1 || reads_in_place(part.shard)) return;
    take_input(part, place(part, rank_, Area::staged));
  }
  /// For a term that is one rank's input.
  void offer(const Part& part) {
    if (!table_.op && (part.shard.sender != rank_ || (table_.spreads && owns(part.shard)))) return;
    take_input(part, place(part, rank_, Area::partial));
  }
  void sum_within_host(std::ptrdiff_t round) {
    if (team_.size() == 1) return each_piece(round, &Pipeline::offer);
    std::optional<Part> all;
    each_piece(round, [&](Pipeline*, const Part& part) {
      if (agent_of(part.shard) != rank_) return;
      if (!all) all.emplace(part);
      all->count = (part.slot - all->slot) * piece_ + part.count;
    });
    if (!all) return;
    std::vector<std::byte*> sources;
    sources.reserve(team_.size());
    for (const int rank : team_) sources.push_back(place(*all, rank, Area::staged));
    if (reads_in_place(all->shard)) {
      sources[topology_.place_of(rank_)] = in_place(all->shard.input, *all);
    }
    call_.fold(sources, place(*all, rank_, Area::partial), all->count * size_of(wide_), wide_,
               combining(*table_.op));
  }

  /// Of each host with an operator, and else the sender alone.
  [[nodiscard]] std::vector<int> makers_of_terms(const Shard& shard) const {
    return table_.op ? agents_of(shard) : std::vector{shard.sender};
  }
  [[nodiscard]] std::vector<int> agents_of(const Shard& shard) const {
    std::vector<int> agents(topology_.host_count());
    for (int host = 0; int& agent : agents) agent = topology_.agent_for(shard.owner, host++);
    return agents;
  }
  void add_transfer(Direction direction, int peer, std::byte* data, std::size_t bytes) {
    if (!topology_.is_near(peer)) transfers_.push_back({direction, peer, data, bytes});
  }
  void cross_to_owner(const Part& part) {
    const Shard& shard = part.shard;
    const std::size_t bytes = part.count * size_of(wide_);
    if (rank_ == (table_.op ? agent_of(shard) : shard.sender)) {
      const int owner = is_mutual_ ? agents_of(shard)[1 - topology_.host()] : shard.owner;
      add_transfer(Direction::send, owner, place(part, rank_, Area::partial), bytes);
    }
    if (!owns(shard)) return;
    for (const int maker : makers_of_terms(shard)) {
      add_transfer(Direction::receive, maker, term_of(part, maker), bytes);
    }
  }
  void cross_back(const Part& part) {
    if (agent_of(part.shard) != rank_) return;
    std::byte* result = place(part, rank_, Area::shared);
    const std::size_t bytes = part.count * size_of(table_.output_type);
    if (!owns(part.shard)) return add_transfer(Direction::receive, part.shard.owner, result, bytes);
    for (const int to : agents_of(part.shard)) add_transfer(Direction::send, to, result, bytes);
  }

  void make_result(const Part& part) {
    if (!owns(part.shard)) return;
    std::byte* result =
        writes_in_place() ? in_place(part.shard.output, part) : place(part, rank_, Area::shared);
    const std::size_t bytes = part.count * size_of(wide_);
    std::vector<std::byte*> terms;
    for (const int maker : makers_of_terms(part.shard)) terms.push_back(term_of(part, maker));
    if (!table_.op) {
      if (!table_.spreads) return give_output(part, terms[0]);
      return part.shard.sender == rank_ ? take_input(part, result)
                                        : call_.copy(terms[0], result, bytes);
    }
    const Conversion last = rounding(table_.input_type, table_.output_type, *table_.op, topology_);
    // No term arrives in the slot of the owner's own host.
    const Part spare{part.shard, part.round, static_cast<std::size_t>(topology_.host()), 0, 0};
    std::byte* total = wide_ == table_.output_type ? result : place(spare, rank_, Area::arrived);
    call_.fold(terms, total, bytes, wide_, combining(*table_.op));
    if (last != Conversion()) call_.copy(total, result, bytes, last);
  }
  void deliver(const Part& part) {
    if (writes_in_place() || (!table_.spreads && !(table_.op && owns(part.shard)))) return;
    give_output(part, place(part, agent_of(part.shard), Area::shared));
  }

  HostsCall& call_;
  const ShardTable& table_;
  const Topology& topology_ = call_.topology();
  const std::vector<int>& team_ = topology_.ranks_of(topology_.host());
  const int rank_ = topology_.rank();
  const bool is_mutual_ = is_mutual(topology_, table_);
  /// The type of the terms.
  const DataType wide_ = table_.op ? accumulator_type(table_.input_type) : table_.input_type;
  std::vector<const Shard*> shards_;
  std::ptrdiff_t rounds_ = 0;
  /// In elements.
  std::size_t piece_ = 0;
  std::vector<Transfer> transfers_;
};

/// Adds a shard for each owner. A small array has fewer, which saves messages; who adds an element
/// does not change its bits.
void slice(ShardTable& table, int sender, std::span<const int> owners, const ConstArrayRef& input,
           const void* output) {
  constexpr std::size_t kLeastSlice = 1024;
  const std::size_t most = round_up(divide_up(input.count, owners.size()), kLeastSlice);
  for (std::size_t first = 0; first < input.count; first += most) {
    const std::size_t count = std::min(most, input.count - first);
    const auto part_of = [&](const void* array, DataType type) {
      const auto* start = static_cast<const std::byte*>(array);
      if (array == nullptr) return std::vector<Rows>();
      return std::vector<Rows>{{start + first * size_of(type), count * size_of(type)}};
    };
    table.shards.push_back({sender, owners[first / most], count, part_of(input.data, input.type),
                            part_of(output, table.output_type)});
  }
}

}  // namespace

void ShardTable::move(HostsCall& call) const {
  Pipeline(call, *this).run();
}

ShardTable ShardTable::between_all(const Topology& topology, std::size_t longest,
                                   const std::function<std::vector<Rows>(Direction, int)>& rows) {
  ShardTable table{.longest = longest};
  const int rank = topology.rank();
  for (int step = 0; step < topology.size(); ++step) {
    const int peer = (rank + step) % topology.size();
    table.shards.push_back({rank, peer, 0, rows(Direction::send, peer), {}});
    if (peer != rank) table.shards.push_back({peer, rank, 0, {}, {}});
    table.shards.back().output = rows(Direction::receive, peer);
  }
  for (Shard& shard : table.shards) {
    for (const Rows& part : shard.sender == rank ? shard.input : shard.output) {
      shard.count += part.bytes;
    }
  }
  return table;
}

ShardTable ShardTable::of_reduction(const Topology& topology, const ConstArrayRef& input,
                                    const ArrayRef& output, ReduceOp op) {
  ShardTable table{input.type, output.type, op, true};
  slice(table, kEveryRank,
        is_mutual(topology, table) ? topology.ranks_of(0) : numbers_below(topology.size()), input,
        output.data);
  return table;
}

ShardTable ShardTable::of_broadcast(const Topology& topology, const ArrayRef& data, int root) {
  // Beyond this, the root hands out slices, and their owners share the sending to every host.
  constexpr std::size_t kMostSentToEachHost = 64 * kKiB;
  const bool is_sliced =
      topology.host_count() > 2 && data.count * size_of(data.type) > kMostSentToEachHost;
  ShardTable table{.input_type = data.type, .spreads = true};
  slice(table, root, is_sliced ? numbers_below(topology.size()) : std::vector{root}, data,
        topology.rank() == root ? nullptr : data.data);
  return table;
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
  call.trade_letters(nullptr);  // As at the end of a Pipeline.
}

}  // namespace symmem::detail
