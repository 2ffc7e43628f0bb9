#include <algorithm>
#include <cstdint>
#include <exception>
#include <string>
#include <vector>

#include <symmem/collectives.hpp>
#include <symmem/experts.hpp>

#include "bootstrap/agreement.hpp"
#include "operations/all_to_all_v/split_call.hpp"
#include "operations/all_to_all_v/tables.hpp"
#include "operations/experts/protocol.hpp"

namespace symmem {
namespace {

using detail::CollectiveCall;
using detail::Operand;
using detail::Operation;
using detail::reject;
using detail::SplitCall;
using detail::Splits;

void check_shape(const ExpertOptions& shape, std::size_t ranks) {
  if (shape.experts == 0 || shape.experts % ranks != 0 || shape.experts > detail::kMostChunks) {
    reject("there are ", shape.experts, " experts; use a multiple of the ", ranks, " ranks, up to ",
           detail::kMostChunks);
  }
  constexpr std::size_t kMostEntries = std::size_t{1} << 30;
  constexpr std::size_t kMostHidden = std::size_t{1} << 24;
  if (shape.top_k == 0 || shape.max_tokens == 0 || shape.max_tokens > kMostEntries / shape.top_k) {
    reject("top_k is ", shape.top_k, " and max_tokens ", shape.max_tokens,
           "; use positive numbers whose product is at most ", kMostEntries);
  }
  if (shape.hidden == 0 || shape.hidden > kMostHidden) {
    reject("hidden is ", shape.hidden, "; use 1 to ", kMostHidden);
  }
  if (size_of(shape.type) == 0) reject(static_cast<int>(shape.type), " is not a DataType");
  detail::check_major_align(shape.major_align);
}

/// The exchange's own rows for a matrix of tokens: one for each of their entries.
MatrixRef entries_for(const ConstMatrixRef& tokens, const ExpertOptions& shape,
                      const Buffer<std::byte>& sorted) {
  if (tokens.columns != shape.hidden) {
    reject("the tokens have ", tokens.columns, " columns, but must have ", shape.hidden);
  }
  if (tokens.rows > shape.max_tokens) {
    reject("there are ", tokens.rows, " tokens, but max_tokens is ", shape.max_tokens,
           "; raise it");
  }
  const DataType type = tokens.array.type;
  if (size_of(type) > size_of(shape.type)) {
    reject(to_string(type), " is wider than the exchange's ", to_string(shape.type),
           "; make the exchange with the wider type");
  }
  const std::size_t rows = tokens.rows * shape.top_k;
  return {{sorted.data(), rows * shape.hidden, type}, rows, shape.hidden};
}

void describe_tokens(const CollectiveCall& call, detail::Tokens& tokens,
                     const ConstArrayRef& per_entry, const char* name, std::size_t entries,
                     const Operand& output) {
  detail::check_count(per_entry.count, entries, name);
  const Operand operand = call.locate(per_entry, name);
  detail::check_apart(operand, name, output, "output");
  tokens.per_entry = operand.data;
  tokens.entries = static_cast<std::int64_t>(entries);
}

}  // namespace

ExpertExchange::ExpertExchange(const Group& group, const ExpertOptions& shape,
                               const Options& options)
    : group_(group), shape_(shape) {
  const std::string terms = detail::concat(
      shape.experts, " experts, top ", shape.top_k, ", hidden ", shape.hidden, ", ",
      shape.max_tokens, " tokens of ", to_string(shape.type), ", major_align ", shape.major_align);
  detail::GroupAccess::state(group).set_up(
      "making an expert exchange", options,
      [&](detail::Step& step) {
        check_shape(shape, static_cast<std::size_t>(group.size()));
        detail::require_agreement(step, "the options", terms, "pass the same on every rank");
      },
      [] {}, {.text = terms});
  // A step of its own: an allocation may be collective, and one that fails must fail on all.
  std::exception_ptr failure;
  const std::size_t entries = shape.max_tokens * shape.top_k;
  try {
    sorted_ =
        group.allocate<std::byte>(entries * shape.hidden * size_of(shape.type), options.stream);
    routing_ = group.allocate<std::int64_t>(entries, options.stream);
    splits_offsets_ = group.allocate<std::int64_t>(2 * shape.experts, options.stream);
    copy(group, std::vector<std::int64_t>(splits_offsets_.size()), splits_offsets_, options);
  } catch (const Error&) {
    failure = std::current_exception();
  }
  detail::GroupAccess::state(group).set_up(
      "making an expert exchange", options,
      [&](detail::Step&) {
        if (failure) std::rethrow_exception(failure);
      },
      [] {});
  group.rendezvous(sorted_, options);
}

void ExpertExchange::dispatch(const ConstMatrixRef& tokens, ConstArrayRef expert_ids,
                              const MatrixRef& output, const Options& options) const {
  dispatch(tokens, expert_ids, output, splits_offsets_, positions_for(tokens.rows), options);
}

void ExpertExchange::combine(const ConstMatrixRef& results, ConstArrayRef weights,
                             const MatrixRef& output, const Options& options) const {
  combine(results, weights, output, splits_offsets_, positions_for(output.rows), options);
}

/// Too many tokens are left for the call to reject, which counts the rejection.
Buffer<std::int64_t> ExpertExchange::positions_for(std::size_t tokens) const {
  return routing_.slice(0, std::min(tokens, shape_.max_tokens) * shape_.top_k);
}

void ExpertExchange::dispatch(const ConstMatrixRef& tokens, ConstArrayRef expert_ids,
                              const MatrixRef& output, ArrayRef splits_offsets, ArrayRef positions,
                              const Options& options) const {
  CollectiveCall::run(group_, Operation::dispatch, options, [&](CollectiveCall& call) {
    const Operand unsorted = detail::locate_rows(call, tokens, "tokens");
    const MatrixRef sorted = entries_for(tokens, shape_, sorted_);
    SplitCall exchange(call, sorted, output);
    exchange.set_chunks(shape_.experts);
    exchange.set_major_align(shape_.major_align);
    exchange.splits().source = Splits::Source::expert_ids;
    exchange.splits().result = exchange.locate_table(splits_offsets, 2 * shape_.experts, "table");
    if (expert_ids.type != DataType::int32) {
      detail::check_type(expert_ids.type, DataType::int64, "list of experts");
    }
    detail::Tokens& routing = exchange.tokens();
    describe_tokens(call, routing, expert_ids, "list of experts", sorted.rows, Operand{});
    routing.positions = exchange.locate_table(positions, sorted.rows, "list of positions");
    // Sorting trusts the positions that it has just written.
    const Operand placed = call.locate(positions, "list of positions");
    detail::check_apart(placed, "list of positions", call.locate(splits_offsets, "table"), "table");
    detail::check_apart(placed, "list of positions", call.locate(expert_ids, "list of experts"),
                        "list of experts");
    routing.top_k = static_cast<int>(shape_.top_k);
    routing.has_wide_ids = expert_ids.type == DataType::int64;

    exchange.launch_planning();
    call.work.input = unsorted.data;
    call.work.output = sorted_.data();
    call.launch_unsigned({Algorithm::automatic, &detail::protocols::sort_tokens,
                          detail::blocks_for(call.geometry(), sorted.rows, options)});
    exchange.launch_moves();
  });
}

void ExpertExchange::combine(const ConstMatrixRef& results, ConstArrayRef weights,
                             const MatrixRef& output, ConstArrayRef splits_offsets,
                             ConstArrayRef positions, const Options& options) const {
  CollectiveCall::run(group_, Operation::combine, options, [&](CollectiveCall& call) {
    const Operand combined = detail::locate_rows(call, output, "output");
    if (!detail::is_model_float(output.array.type)) {
      reject("the output is ", to_string(output.array.type), "; use float32, float16 or bfloat16");
    }
    const MatrixRef sorted = entries_for(output, shape_, sorted_);
    SplitCall exchange(call, results, sorted);
    exchange.set_chunks(shape_.experts);
    exchange.splits().source = Splits::Source::table;
    exchange.splits().sizes = exchange.locate_table(splits_offsets, 2 * shape_.experts, "table");
    // This also shows that the positions are those of as many tokens.
    exchange.splits().must_fill_output = true;
    detail::check_type(weights.type, DataType::float32, "list of weights");
    detail::Tokens& routing = exchange.tokens();
    describe_tokens(call, routing, weights, "list of weights", sorted.rows, combined);
    routing.positions = exchange.locate_table(positions, sorted.rows, "list of positions");
    routing.top_k = static_cast<int>(shape_.top_k);

    exchange.launch_planning();
    exchange.launch_moves();
    call.work.input = sorted_.data();
    call.work.output = combined.data;
    call.launch_unsigned({Algorithm::automatic, &detail::protocols::weigh_tokens,
                          detail::blocks_for(call.geometry(), output.rows, options)});
  });
}

}  // namespace symmem
