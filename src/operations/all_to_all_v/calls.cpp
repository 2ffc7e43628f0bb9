// The forms of all-to-all and all-gather with counts.

#include <array>
#include <optional>
#include <span>
#include <vector>

#include <symmem/collectives.hpp>
#include <symmem/experts.hpp>

#include "operations/all_to_all_v/split_call.hpp"
#include "operations/routed/across_hosts.hpp"
#include "operations/routed/shard_counts.hpp"

namespace symmem {
namespace {

using detail::CollectiveCall;
using detail::Operation;
using detail::SplitCall;
using detail::Splits;

/// Where each rank's shard ends in the array.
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

/// Without `send_counts`, every rank gets the whole input.
Algorithm exchange_counted(CollectiveCall& call, const ConstArrayRef& input,
                           std::optional<std::span<const std::size_t>> send_counts,
                           const ArrayRef& output, std::span<const std::size_t> receive_counts) {
  SplitCall exchange(call, {input, input.count, 1}, {output, output.count, 1});
  std::array<std::byte*, std::size_t{2} * kMaxRanks> few{};
  std::vector<std::byte*> many(call.ranks() > kMaxRanks ? 2 * call.ranks() : 0);
  std::byte** sent = many.empty() ? few.data() : many.data();
  std::byte** received = sent + call.ranks();
  if (send_counts) find_bounds(call, input, *send_counts, "input", sent);
  find_bounds(call, output, receive_counts, "output", received);
  if (!send_counts && call.spans_hosts()) {
    return detail::gather_unevenly_across_hosts(call, input, output, receive_counts);
  }
  exchange.splits().source = Splits::Source::bounds;
  exchange.splits().repeats_input = !send_counts;
  call.remote.inputs = {sent, 0};
  call.remote.outputs = {received, 0};
  exchange.launch_planning();
  return exchange.launch_moves();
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
    return exchange_counted(call, input, send_counts, output, receive_counts);
  });
}

Algorithm all_gather_v(const Group& group, ConstArrayRef input, ArrayRef output,
                       std::span<const std::size_t> counts, const Options& options) {
  if (detail::are_even(counts, group, input)) return all_gather(group, input, output, options);
  return CollectiveCall::run(group, Operation::all_gather, options, [&](CollectiveCall& call) {
    detail::check_shard_counts(counts, call.rank(), call.ranks(), input, "input", output, "output");
    return exchange_counted(call, input, std::nullopt, output, counts);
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
