#include "api/split_call.hpp"

#include <array>
#include <span>
#include <vector>

#include <symmem/collectives.hpp>
#include <symmem/experts.hpp>

#include "protocol/split_tables.hpp"
#include "support/digest.hpp"

namespace symmem {
namespace detail {

Operand locate_rows(const CollectiveCall& call, const ConstMatrixRef& matrix, const char* name) {
  if (matrix.columns == 0) reject("the ", name, " has no columns; give it at least one");
  if (matrix.rows > 1 && matrix.stride != matrix.columns) {
    reject("the ", name, "'s rows of ", matrix.columns, " are ", matrix.stride,
           " apart; pack them");
  }
  return call.locate_start(extent_of(matrix, name), name);
}

void check_major_align(std::size_t rows) {
  constexpr std::size_t kLargest = std::size_t{1} << 30;
  if (rows == 0 || rows > kLargest) reject("major_align is ", rows, "; use 1 to ", kLargest);
}

SplitCall::SplitCall(CollectiveCall& call, const ConstMatrixRef& input,
                     const ConstMatrixRef& output)
    : call_(call),
      input_(locate_rows(call, input, "input")),
      output_(locate_rows(call, output, "output")),
      moves_(plan_split_moves(call.geometry(), input_.is_symmetric, call.options())),
      fields_{.type = input.array.type, .count = input.columns, .input = input_.location} {
  check_type(output.array.type, input.array.type, "output");
  if (output.columns != input.columns) {
    reject("the output has ", output.columns, " columns, but must have ", input.columns);
  }
  check_apart(input_, "input", output_, "output");
  if (call.ranks() > kMostChunks) {
    reject("an exchange with counts takes at most ", kMostChunks, " ranks; use subgroups");
  }
  call.work.type = fields_.type;
  call.work.op = fields_.op;
  call.work.tokens = {};
  splits().row_bytes = input.columns * size_of(input.array.type);
  splits().input_rows = static_cast<std::int64_t>(input.rows);
  splits().output_rows = static_cast<std::int64_t>(output.rows);
  splits().chunks = 1;
}

void SplitCall::set_chunks(std::size_t entries) const {
  if (entries == 0 || entries % call_.ranks() != 0 || entries > kMostChunks) {
    reject("there are ", entries, " splits; use a multiple of the ", call_.ranks(),
           " ranks, up to ", kMostChunks);
  }
  splits().chunks = static_cast<int>(entries / call_.ranks());
}

void SplitCall::set_major_align(std::size_t rows) const {
  check_major_align(rows);
  splits().major_align = static_cast<std::int64_t>(rows);
}

std::int64_t* SplitCall::locate_table(const ConstArrayRef& table, std::size_t count,
                                      const char* name) const {
  check_type(table.type, DataType::int64, name);
  check_count(table.count, count, name);
  const Operand operand = call_.locate(table, name);
  check_apart(operand, name, input_, "input");
  check_apart(operand, name, output_, "output");
  return reinterpret_cast<std::int64_t*>(operand.data);
}

void SplitCall::launch_planning() {
  fields_.shape =
      digest_of(1, splits().chunks, splits().major_align, call_.spans_hosts() ? 0 : moves_.blocks);
  call_.work.input = input_.data;
  call_.work.output = output_.data;
  if (call_.spans_hosts()) {
    flows_ = plan_splits_across_hosts(call_, fields_);
  } else {
    call_.launch(fields_, {moves_.algorithm, Protocol::plan_splits});
  }
}

Algorithm SplitCall::launch_moves() const {
  if (call_.spans_hosts()) {
    return call_.across_hosts(
        [&](HostsCall& hosts) { exchange_flows(hosts, flows_.flows, flows_.longest); });
  }
  call_.work.input = input_.data;
  call_.work.output = output_.data;
  call_.work.bytes = output_.bytes / call_.ranks();
  call_.remote.inputs = input_.peers;
  return call_.launch(fields_, moves_);
}

}  // namespace detail

namespace {

using detail::CollectiveCall;
using detail::Operation;
using detail::SplitCall;
using detail::Splits;

/// Where each rank's block ends in the array.
void find_bounds(const CollectiveCall& call, const ConstArrayRef& array,
                 std::span<const std::size_t> counts, const char* name, std::byte** ends) {
  if (counts.size() != call.ranks()) {
    detail::reject("the ", name, " has ", counts.size(), " counts; give one for each of the ",
                   call.ranks(), " ranks");
  }
  std::size_t used = 0;
  for (std::size_t rank = 0; rank < counts.size(); ++rank) {
    if (counts[rank] > array.count - used) {
      detail::reject("the counts up to rank ", rank, " pass the ", array.count, " elements of the ",
                     name);
    }
    used += counts[rank];
    ends[rank] =
        static_cast<std::byte*>(const_cast<void*>(array.data)) + used * size_of(array.type);
  }
}

/// `complete(exchange)` says what sets the three forms apart.
template <class Complete>
Algorithm exchange_on_device(const Group& group, Operation operation, const ConstMatrixRef& input,
                             const MatrixRef& output, const ConstArrayRef& in_table,
                             const ArrayRef& out_table, const Options& options, Complete complete) {
  return CollectiveCall::run(group, operation, options, [&](CollectiveCall& call) {
    SplitCall exchange(call, input, output);
    complete(exchange);
    const std::size_t entries = call.ranks() * exchange.splits().chunks;
    const bool has_starts = exchange.splits().source == Splits::Source::table;
    exchange.splits().sizes =
        exchange.locate_table(in_table, has_starts ? 2 * entries : entries, "input's table");
    exchange.splits().result = exchange.locate_table(out_table, 2 * entries, "output's table");
    exchange.launch_planning();
    return exchange.launch_moves();
  });
}

}  // namespace

Algorithm all_to_all(const Group& group, ConstArrayRef input,
                     std::span<const std::size_t> send_counts, ArrayRef output,
                     std::span<const std::size_t> receive_counts, const Options& options) {
  return CollectiveCall::run(group, Operation::all_to_all, options, [&](CollectiveCall& call) {
    SplitCall exchange(call, {input, input.count, 1}, {output, output.count, 1});
    std::array<std::byte*, std::size_t{2} * kMaxRanks> few{};
    std::vector<std::byte*> many(call.ranks() > kMaxRanks ? 2 * call.ranks() : 0);
    std::byte** sent = many.empty() ? few.data() : many.data();
    std::byte** received = sent + call.ranks();
    find_bounds(call, input, send_counts, "input", sent);
    find_bounds(call, output, receive_counts, "output", received);
    exchange.splits().source = Splits::Source::bounds;
    call.remote.inputs = {sent, 0};
    call.remote.outputs = {received, 0};
    exchange.launch_planning();
    return exchange.launch_moves();
  });
}

Algorithm all_to_all_vdev(const Group& group, const ConstMatrixRef& input, const MatrixRef& output,
                          ConstArrayRef in_splits, ArrayRef out_splits_offsets,
                          const Options& options) {
  return exchange_on_device(group, Operation::all_to_all_vdev, input, output, in_splits,
                            out_splits_offsets, options, [](const SplitCall&) {});
}

Algorithm all_to_all_vdev_2d(const Group& group, const ConstMatrixRef& input,
                             const MatrixRef& output, ConstArrayRef in_splits,
                             ArrayRef out_splits_offsets, std::size_t major_align,
                             const Options& options) {
  return exchange_on_device(group, Operation::all_to_all_vdev_2d, input, output, in_splits,
                            out_splits_offsets, options, [&](const SplitCall& exchange) {
                              exchange.set_chunks(in_splits.count);
                              exchange.set_major_align(major_align);
                            });
}

Algorithm all_to_all_vdev_2d_offset(const Group& group, const ConstMatrixRef& input,
                                    const MatrixRef& output, ConstArrayRef in_splits_offsets,
                                    ArrayRef out_splits_offsets, const Options& options) {
  return exchange_on_device(group, Operation::all_to_all_vdev_2d_offset, input, output,
                            in_splits_offsets, out_splits_offsets, options,
                            [&](const SplitCall& exchange) {
                              exchange.set_chunks(in_splits_offsets.count / 2);
                              exchange.splits().source = Splits::Source::table;
                            });
}

}  // namespace symmem
