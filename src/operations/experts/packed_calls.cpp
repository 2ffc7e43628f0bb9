// The dispatch whose rows are packed by expert, and its combine.

#include <algorithm>
#include <cstdint>

#include <symmem/experts.hpp>

#include "operations/all_to_all_v/split_call.hpp"
#include "operations/experts/exchange.hpp"
#include "protocol/common.hpp"

namespace symmem::detail::moe {
namespace {

/// A packed call's operands, checked.
struct PackedOperands {
  PackedOperands(const CollectiveCall& call, const ExchangeState& exchange,
                 const ConstMatrixRef& home, const ConstMatrixRef& away,
                 const ConstArrayRef& splits_offsets, const ConstArrayRef& places) {
    const ExpertOptions& shape = exchange.shape;
    const bool dispatches = call.work.operation == Operation::dispatch;
    const char* away_name = dispatches ? "output" : "input";
    if (!exchange.has_equal_ranks()) {
      reject("packed rows need as many experts on every rank; use the calls with a fixed capacity");
    }
    tokens = locate_rows(call, home, dispatches ? "tokens" : "output");
    if (home.columns != shape.hidden) {
      reject("the tokens have ", home.columns, " columns, but must have ", shape.hidden);
    }
    check_token_count(home.rows, shape.max_tokens, "max_tokens");
    const DataType type = home.array.type;
    if (size_of(type) > size_of(shape.type)) {
      reject(to_string(type), " is wider than the exchange's ", to_string(shape.type),
             "; make the exchange with the wider type");
    }
    rows = locate_rows(call, away, away_name);
    check_type(away.array.type, type, away_name);
    if (away.columns != home.columns) {
      reject("the ", away_name, " has ", away.columns, " columns, but must have ", home.columns);
    }
    entries = home.rows * shape.top_k;
    table = locate_array(call, splits_offsets, DataType::int64, 2 * shape.experts, "table");
    positions = locate_array(call, places, DataType::int64, entries, "list of positions");
    check_apart(table, "table", rows, away_name);
    check_apart(positions, "list of positions", rows, away_name);
    check_apart(positions, "list of positions", table, "table");
    check_apart(table, "table", tokens, "tokens");
    check_apart(positions, "list of positions", tokens, "tokens");
    if (exchange.packs_in_one_launch() && (exchange.holds(rows) || exchange.holds(tokens))) {
      reject("packed rows cannot lie in the exchange's buffers; give them memory of their own");
    }
  }

  /// For one launch. The caller adds the cargo.
  ExpertWork& describe(CollectiveCall& call, const ExchangeState& exchange,
                       const ConstMatrixRef& home, const ConstMatrixRef& away) const {
    ExpertWork& work = exchange.describe(call, Order::packed, home.rows, exchange.shape.max_tokens);
    work.table = reinterpret_cast<std::int64_t*>(table.data);
    work.positions = reinterpret_cast<std::int64_t*>(positions.data);
    work.room = static_cast<std::int64_t>(away.rows);
    work.cargo_count = 1;
    work.cargo[0].row_bytes = static_cast<std::uint32_t>(home.columns * size_of(home.array.type));
    work.keeps_own_rows = true;
    return work;
  }

  /// For an exchange of Splits.
  void describe(const SplitCall& splits, const ExchangeState& exchange,
                const Operand& per_entry) const {
    splits.set_chunks(exchange.shape.experts);
    Tokens& routing = splits.tokens();
    routing.per_entry = per_entry.data;
    routing.positions = reinterpret_cast<std::int64_t*>(positions.data);
    routing.entries = static_cast<std::int64_t>(entries);
    routing.top_k = static_cast<int>(exchange.shape.top_k);
  }

  /// The exchange's own rows, one for each entry.
  [[nodiscard]] MatrixRef sorted(const ExchangeState& exchange, DataType type) const {
    const std::size_t hidden = exchange.shape.hidden;
    return {{exchange.spare_rows(), entries * hidden, type}, entries, hidden};
  }

  Operand tokens{};
  Operand rows{};
  Operand table{};
  Operand positions{};
  std::size_t entries = 0;
};

void dispatch_packed_rows(CollectiveCall& call, const ExchangeState& exchange,
                          const ConstMatrixRef& tokens, const ConstArrayRef& expert_ids,
                          const MatrixRef& output, const PackedOperands& operands) {
  const Operand ids = locate_ids(call, expert_ids, operands.entries);
  check_apart(operands.positions, "list of positions", ids, "list of experts");
  check_apart(operands.table, "table", ids, "list of experts");
  check_apart(operands.rows, "output", ids, "list of experts");
  const bool has_wide_ids = size_of(expert_ids.type) == sizeof(std::int64_t);

  if (exchange.packs_in_one_launch()) {
    ExpertWork& work = operands.describe(call, exchange, tokens, output);
    exchange.layout.place_dispatch(work, false);
    work.expert_ids = ids.data;
    work.has_wide_ids = has_wide_ids;
    work.cargo[0].input = operands.tokens.data;
    work.cargo[0].output = operands.rows.data;
    // One block may write the output while another still reads its tokens.
    if (overlap(operands.tokens, operands.rows)) {
      call.copy(operands.tokens.data, exchange.spare_rows(), operands.tokens.bytes);
      work.cargo[0].input = exchange.spare_rows();
    }
    exchange.launch(call, work, tokens.array.type, tokens.columns);
    return;
  }

  SplitCall splits(call, operands.sorted(exchange, tokens.array.type), output);
  operands.describe(splits, exchange, ids);
  splits.set_major_align(exchange.shape.major_align);
  splits.splits().source = Splits::Source::expert_ids;
  splits.splits().result = reinterpret_cast<std::int64_t*>(operands.table.data);
  splits.tokens().has_wide_ids = has_wide_ids;
  splits.launch_planning();
  call.work.input = operands.tokens.data;
  call.work.output = exchange.spare_rows();
  call.launch_unsigned({Algorithm::automatic, &protocols::sort_tokens,
                        blocks_for(for_local_work(call.geometry()), operands.entries,
                                   operands.tokens.bytes, call.options())});
  splits.launch_moves();
}

/// The sum of one array of bytes is a copy that a queued failure stops.
void copy_unless_failed(CollectiveCall& call, std::byte* from, const Operand& to) {
  const int blocks =
      blocks_for(for_local_work(call.geometry()), divide_up(to.bytes, 16 * kKiB), call.options());
  call.work.world_size = 1;
  call.work.type = DataType::uint8;
  call.work.output = to.data;
  call.work.bytes = to.bytes;
  call.remote.inputs = {&from, 0};
  call.launch_unsigned({Algorithm::staged, &protocols::fold_arrays, blocks,
                        round_up(divide_up(to.bytes, blocks), kLinePair)});
}

void combine_packed_rows(CollectiveCall& call, const ExchangeState& exchange,
                         const ConstMatrixRef& results, const ConstArrayRef& given_weights,
                         const MatrixRef& output, const PackedOperands& operands) {
  const Operand weights =
      locate_array(call, given_weights, DataType::float32, operands.entries, "list of weights");
  check_apart(weights, "list of weights", operands.tokens, "output");

  if (exchange.packs_in_one_launch()) {
    ExpertWork& work = operands.describe(call, exchange, output, results);
    exchange.layout.place_combine(work);
    work.weights = reinterpret_cast<const float*>(weights.data);
    work.cargo[0].input = operands.rows.data;
    // One block may write the output while another still reads its results.
    std::byte* sums =
        overlap(operands.tokens, operands.rows) ? exchange.spare_rows() : operands.tokens.data;
    work.cargo[0].output = sums;
    exchange.launch(call, work, output.array.type, output.columns);
    if (sums != operands.tokens.data) copy_unless_failed(call, sums, operands.tokens);
    return;
  }

  SplitCall splits(call, results, operands.sorted(exchange, output.array.type));
  operands.describe(splits, exchange, weights);
  splits.splits().source = Splits::Source::table;
  splits.splits().sizes = reinterpret_cast<const std::int64_t*>(operands.table.data);
  splits.splits().is_combine = true;
  splits.launch_planning();
  splits.launch_moves();
  call.work.input = exchange.spare_rows();
  call.work.output = operands.tokens.data;
  call.launch_unsigned({Algorithm::automatic, &protocols::weigh_tokens,
                        blocks_for(for_local_work(call.geometry()), output.rows,
                                   operands.tokens.bytes, call.options())});
}

/// Too many tokens are left for the call to reject, which counts the rejection.
Buffer<std::int64_t> remembered_positions(const ExchangeState& exchange, std::size_t tokens) {
  const ExpertOptions& shape = exchange.shape;
  return exchange.positions().slice(0, std::min(tokens, shape.max_tokens) * shape.top_k);
}

}  // namespace
}  // namespace symmem::detail::moe

namespace symmem {

void ExpertExchange::dispatch(const ConstMatrixRef& tokens, ConstArrayRef expert_ids,
                              const MatrixRef& output, const Options& options) const {
  dispatch(tokens, expert_ids, output, state_->table(),
           detail::moe::remembered_positions(*state_, tokens.rows), options);
}

void ExpertExchange::combine(const ConstMatrixRef& results, ConstArrayRef weights,
                             const MatrixRef& output, const Options& options) const {
  combine(results, weights, output, state_->table(),
          detail::moe::remembered_positions(*state_, output.rows), options);
}

void ExpertExchange::dispatch(const ConstMatrixRef& tokens, ConstArrayRef expert_ids,
                              const MatrixRef& output, ArrayRef splits_offsets, ArrayRef positions,
                              const Options& options) const {
  using namespace detail;
  CollectiveCall::run(state_->group, Operation::dispatch, options, [&](CollectiveCall& call) {
    moe::dispatch_packed_rows(call, *state_, tokens, expert_ids, output,
                              {call, *state_, tokens, output, splits_offsets, positions});
  });
}

void ExpertExchange::combine(const ConstMatrixRef& results, ConstArrayRef weights,
                             const MatrixRef& output, ConstArrayRef splits_offsets,
                             ConstArrayRef positions, const Options& options) const {
  using namespace detail;
  CollectiveCall::run(state_->group, Operation::combine, options, [&](CollectiveCall& call) {
    moe::check_combined_type(results.array.type, output.array.type);
    moe::combine_packed_rows(call, *state_, results, weights, output,
                             {call, *state_, output, results, splits_offsets, positions});
  });
}

}  // namespace symmem
