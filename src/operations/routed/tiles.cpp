// Reductions of several tiles, each onto a root of its own.

#include <algorithm>
#include <array>
#include <span>
#include <utility>
#include <vector>

#include <symmem/collectives.hpp>

#include "group/collective_call.hpp"
#include "operations/routed/across_hosts.hpp"
#include "operations/routed/plan.hpp"
#include "operations/routed/shard_counts.hpp"
#include "support/digest.hpp"

namespace symmem {
namespace detail {
namespace {

/// Tiles of one shape with different roots, which are reduced in one launch.
struct Round {
  /// By root; null for a rank that gets nothing.
  std::array<std::byte*, kMaxRanks> starts = {};
  /// The first tile, from which peers find the others, and a digest of how they lie to it.
  const Tile* shape = nullptr;
  std::uint64_t layout = 0;
  /// This rank's, if it is a root.
  const Tile* input = nullptr;
  const Tile* output = nullptr;
  bool is_symmetric = true;
  Plan plan = {};
};

class TileReduction {
 public:
  TileReduction(CollectiveCall& call, std::span<const ConstMatrixRef> inputs,
                std::span<const int> roots, std::span<const MatrixRef> outputs, ReduceOp op)
      : call_(call), roots_(roots) {
    if (roots.size() != inputs.size()) {
      reject("there are ", inputs.size(), " tiles, but ", roots.size(),
             " roots; give one for each");
    }
    fields_.op = op;
    fields_.type = inputs.empty() ? DataType::uint8 : inputs.front().array.type;
    check_operator(op, fields_.type);
    for (std::size_t index = 0; index < inputs.size(); ++index) {
      check_rank(roots[index], call.ranks(), "root");
      check_type(inputs[index].array.type, fields_.type, "input");
      const Tile& tile = inputs_.emplace_back(call.locate(inputs[index], "input"));
      fields_.count += inputs[index].rows * inputs[index].columns;
      fields_.shape = digest_of(fields_.shape, roots[index], tile.rows, tile.row_bytes, tile.pitch);
      if (roots[index] == call.rank()) own_.push_back(index);
    }
    if (outputs.size() != own_.size()) {
      reject("rank ", call.rank(), " is the root of ", own_.size(), " tiles, but has ",
             outputs.size(), " outputs; give one for each");
    }
    for (const MatrixRef& output : outputs) add_output(output, inputs[own_[outputs_.size()]]);
  }

  Algorithm launch() const {
    if (call_.spans_hosts()) return launch_across_hosts();
    std::vector<Round> rounds = form_rounds();
    for (Round& round : rounds) {
      const Workload workload{round.shape->rows * round.shape->row_bytes, round.is_symmetric};
      round.plan =
          plan_route(call_.geometry(), workload, {true, false, false, false}, call_.options());
    }
    if (rounds.empty())
      return call_.launch(fields_, {Algorithm::packet, &protocols::exchange_signatures});
    const Algorithm first = launch(rounds.front());
    for (const Round& round : std::span(rounds).subspan(1)) launch(round);
    return first;
  }

 private:
  void add_output(const MatrixRef& matrix, const ConstMatrixRef& input) {
    check_type(matrix.array.type, fields_.type, "output");
    if (matrix.rows != input.rows || matrix.columns != input.columns) {
      reject("output ", outputs_.size(), " is ", matrix.rows, " by ", matrix.columns,
             ", but must be ", input.rows, " by ", input.columns);
    }
    const Tile output = call_.locate(matrix, "output");
    for (const Tile& other : outputs_) {
      if (overlap(output, other)) reject_overlap("output", "another output", false);
    }
    for (std::size_t index = 0; index < inputs_.size(); ++index) {
      const Tile& other = inputs_[index];
      const bool is_in_place = index == own_[outputs_.size()] && other.data == output.data &&
                               other.pitch == output.pitch;
      if (!is_in_place && overlap(output, other)) reject_overlap("input", "output", true);
    }
    outputs_.push_back(output);
  }

  [[nodiscard]] Algorithm launch_across_hosts() const {
    const auto rows_of = [](const Tile& tile) {
      return Rows{tile.data, tile.rows * tile.row_bytes, tile.row_bytes, tile.pitch};
    };
    std::vector<Shard> shards;
    for (const Tile& tile : inputs_) {
      const Rows input = rows_of(tile);
      shards.push_back(
          {kEveryRank, roots_[shards.size()], input.bytes / size_of(fields_.type), {input}, {}});
    }
    for (std::size_t index = 0; index < own_.size(); ++index) {
      shards[own_[index]].output = {rows_of(outputs_[index])};
    }
    return reduce_tiles_across_hosts(call_, fields_, shards);
  }

  [[nodiscard]] std::vector<Round> form_rounds() const {
    std::vector<Round> rounds;
    std::size_t next_output = 0;
    for (std::size_t index = 0; index < inputs_.size(); ++index) {
      const Tile& tile = inputs_[index];
      const int root = roots_[index];
      const Tile* output = root == call_.rank() ? &outputs_[next_output++] : nullptr;
      if (tile.bytes == 0) continue;
      const auto takes_it = [&](const Round& round) {
        return round.starts[root] == nullptr && round.shape->rows == tile.rows &&
               round.shape->row_bytes == tile.row_bytes && round.shape->pitch == tile.pitch;
      };
      if (rounds.empty() || !takes_it(rounds.back())) rounds.push_back({.shape = &tile});
      Round& round = rounds.back();
      round.starts[root] = tile.data;
      round.layout = digest_of(round.layout, tile.location - round.shape->location);
      round.is_symmetric = round.is_symmetric && tile.is_symmetric;
      if (output != nullptr) {
        round.input = &tile;
        round.output = output;
      }
    }
    return rounds;
  }

  Algorithm launch(const Round& round) const {
    const bool receives = round.output != nullptr;
    call_.work.output = receives ? round.output->data : nullptr;
    call_.work.bytes = round.shape->rows * round.shape->row_bytes;
    call_.work.route = {.input_step = 0,
                        .output_step = 0,
                        .sender = kEveryRank,
                        .receiver = kEveryRank,
                        .receives = receives,
                        .is_shared = false,
                        .overwrites_input = false,
                        .row_bytes = round.shape->row_bytes,
                        .input_pitch = round.shape->pitch,
                        .output_pitch = receives ? round.output->pitch : 0};
    call_.work.input_shift = receives ? round.input->location - round.shape->location : 0;
    call_.remote.outputs = {round.starts.data(), 0};
    SignatureFields fields = fields_;
    fields.input = round.shape->location;
    fields.output = round.layout;
    return call_.launch(fields, round.plan);
  }

  CollectiveCall& call_;
  std::span<const int> roots_;
  std::vector<Tile> inputs_;
  /// Which inputs this rank is the root of.
  std::vector<std::size_t> own_;
  std::vector<Tile> outputs_;
  SignatureFields fields_;
};

std::vector<ConstMatrixRef> cut_at(const ConstMatrixRef& input, Axis axis,
                                   std::span<const std::size_t> ends) {
  check_axis(axis);
  extent_of(input, "input");
  const std::size_t length = axis == Axis::rows ? input.rows : input.columns;
  std::vector<ConstMatrixRef> tiles;
  std::size_t start = 0;
  for (const std::size_t end : ends) {
    if (end < start || end > length) {
      reject("shard ", tiles.size(), " ends at ", end, "; use ends that rise from 0 to at most ",
             length);
    }
    tiles.push_back(axis == Axis::rows ? input.tile(start, 0, end - start, input.columns)
                                       : input.tile(0, start, input.rows, end - start));
    start = end;
  }
  return tiles;
}

/// Cuts every shard at the length of each shorter one. The tiles between two cuts have one shape,
/// so they share a round, and all ranks receive at once instead of in turn.
Algorithm reduce_uneven_shards(CollectiveCall& call, const ConstArrayRef& input,
                               const ArrayRef& output, std::span<const std::size_t> counts,
                               ReduceOp op) {
  check_shard_counts(counts, call.rank(), call.ranks(), output, "output", input, "input");
  std::vector<std::size_t> cuts(counts.begin(), counts.end());
  std::ranges::sort(cuts);
  cuts.erase(std::unique(cuts.begin(), cuts.end()), cuts.end());

  const ConstMatrixRef whole{input, 1, input.count};
  const MatrixRef own{output, 1, output.count};
  std::vector<ConstMatrixRef> tiles;
  std::vector<int> roots;
  std::vector<MatrixRef> outputs;
  std::size_t done = 0;
  for (const std::size_t cut : cuts) {
    std::size_t start = 0;
    for (int root = 0; std::cmp_less(root, counts.size()); start += counts[root++]) {
      if (counts[root] < cut) continue;
      tiles.push_back(whole.tile(0, start + done, 1, cut - done));
      roots.push_back(root);
      if (root == call.rank()) outputs.push_back(own.tile(0, done, 1, cut - done));
    }
    done = cut;
  }
  return TileReduction(call, tiles, roots, outputs, op).launch();
}

}  // namespace
}  // namespace detail

using detail::CollectiveCall;
using detail::Operation;

Algorithm tile_reduce(const Group& group, std::span<const ConstMatrixRef> inputs,
                      std::span<const int> roots, std::span<const MatrixRef> outputs, ReduceOp op,
                      const Options& options) {
  return CollectiveCall::run(group, Operation::tile_reduce, options, [&](CollectiveCall& call) {
    return detail::TileReduction(call, inputs, roots, outputs, op).launch();
  });
}

Algorithm reduce_scatter_v(const Group& group, ConstArrayRef input, ArrayRef output,
                           std::span<const std::size_t> counts, ReduceOp op,
                           const Options& options) {
  if (detail::are_even(counts, group, output))
    return reduce_scatter(group, input, output, op, options);
  return CollectiveCall::run(group, Operation::reduce_scatter, options, [&](CollectiveCall& call) {
    return detail::reduce_uneven_shards(call, input, output, counts, op);
  });
}

Algorithm reduce_scatter(const Group& group, const ConstMatrixRef& input, Axis axis,
                         std::span<const std::size_t> ends, std::span<const int> roots,
                         std::span<const MatrixRef> outputs, ReduceOp op, const Options& options) {
  return CollectiveCall::run(group, Operation::reduce_scatter, options, [&](CollectiveCall& call) {
    return detail::TileReduction(call, detail::cut_at(input, axis, ends), roots, outputs, op)
        .launch();
  });
}

}  // namespace symmem
