// The collectives that are a RoutedRequest and nothing more.

#include <symmem/collectives.hpp>

#include "group/operand.hpp"
#include "operations/routed/routed_call.hpp"

namespace symmem {
namespace {

using detail::Operation;
using detail::RoutedRequest;
using detail::run_routed;

/// An array is a matrix of one row, cut by columns.
RoutedRequest flat(Operation operation, const ConstArrayRef& input, const ArrayRef& output) {
  return {.operation = operation,
          .input = {input, 1, input.count},
          .output = {output, 1, output.count},
          .is_flat = true};
}

/// The same for data that is only moved.
RoutedRequest moved(Operation operation, ConstArrayRef input, ArrayRef output) {
  if (input.type != output.type) detail::match_bytes(input, output);
  return flat(operation, input, output);
}

}  // namespace

Algorithm reduce(const Group& group, ConstArrayRef input, ArrayRef output, int root, ReduceOp op,
                 const Options& options) {
  RoutedRequest request = flat(Operation::reduce, input, output);
  request.op = op;
  request.only_receiver = root;
  return run_routed(group, request, options);
}

Algorithm reduce_scatter(const Group& group, ConstArrayRef input, ArrayRef output, ReduceOp op,
                         const Options& options) {
  RoutedRequest request = flat(Operation::reduce_scatter, input, output);
  request.input_axis = Axis::columns;
  request.op = op;
  return run_routed(group, request, options);
}

Algorithm all_gather(const Group& group, ConstDataRef input, DataRef output,
                     const Options& options) {
  RoutedRequest request = moved(Operation::all_gather, input, output);
  request.output_axis = Axis::columns;
  return run_routed(group, request, options);
}

Algorithm gather(const Group& group, ConstDataRef input, DataRef output, int root,
                 const Options& options) {
  RoutedRequest request = flat(Operation::gather, input, output);
  request.output_axis = Axis::columns;
  request.only_receiver = root;
  return run_routed(group, request, options);
}

Algorithm scatter(const Group& group, ConstDataRef input, DataRef output, int root,
                  const Options& options) {
  RoutedRequest request = flat(Operation::scatter, input, output);
  request.input_axis = Axis::columns;
  request.only_sender = root;
  return run_routed(group, request, options);
}

Algorithm broadcast(const Group& group, DataRef data, int root, const Options& options) {
  RoutedRequest request = flat(Operation::broadcast, data, data);
  request.only_sender = root;
  return run_routed(group, request, options);
}

Algorithm all_to_all(const Group& group, ConstDataRef input, DataRef output,
                     const Options& options) {
  RoutedRequest request = moved(Operation::all_to_all, input, output);
  request.input_axis = request.output_axis = Axis::columns;
  return run_routed(group, request, options);
}

Algorithm all_gather(const Group& group, const ConstMatrixRef& input, const MatrixRef& output,
                     Axis axis, const Options& options) {
  return run_routed(group, {Operation::all_gather, input, output, {}, axis}, options);
}

Algorithm reduce_scatter(const Group& group, const ConstMatrixRef& input, const MatrixRef& output,
                         Axis axis, ReduceOp op, const Options& options) {
  return run_routed(group, {Operation::reduce_scatter, input, output, axis, {}, op}, options);
}

Algorithm all_to_all(const Group& group, const ConstMatrixRef& input, const MatrixRef& output,
                     Axis scatter_axis, Axis gather_axis, const Options& options) {
  return run_routed(group, {Operation::all_to_all, input, output, scatter_axis, gather_axis},
                    options);
}

Algorithm tile_reduce(const Group& group, const ConstMatrixRef& input, const MatrixRef& output,
                      int root, ReduceOp op, const Options& options) {
  return run_routed(group, {Operation::tile_reduce, input, output, {}, {}, op, {}, root}, options);
}

}  // namespace symmem
