#include <symmem/collectives.hpp>

#include "api/collective_call.hpp"
#include "api/fault_text.hpp"
#include "api/group_access.hpp"
#include "support/errors.hpp"

namespace symmem {
namespace {

using detail::CollectiveCall;
using detail::GroupAccess;
using detail::Operand;
using detail::reject;
using device::Operation;

void check_alike(const ConstArrayRef& input, const ArrayRef& output) {
  if (input.type != output.type) {
    reject("the input is ", to_string(input.type), ", but the output is ", to_string(output.type),
           "; use one type");
  }
  if (input.count != output.count) {
    reject("the input has ", input.count, " elements, but the output has ", output.count,
           "; use one count");
  }
}

void check_operator(ReduceOp op, DataType type) {
  if (op > ReduceOp::bit_xor) reject(static_cast<int>(op), " is not a ReduceOp");
  if (op >= ReduceOp::bit_and && is_floating(type)) {
    reject(to_string(op), " needs an integer type, not ", to_string(type));
  }
}

bool overlap_in_part(const void* first, const void* second, std::size_t bytes) {
  const auto one = reinterpret_cast<std::uintptr_t>(first);
  const auto other = reinterpret_cast<std::uintptr_t>(second);
  return one != other && (one < other ? other - one : one - other) < bytes;
}

}  // namespace

Algorithm all_reduce(const Group& group, ConstArrayRef input, ArrayRef output, ReduceOp op,
                     const Options& options) {
  return CollectiveCall::run(
      GroupAccess::state(group), Operation::all_reduce, options, [&](CollectiveCall& call) {
        const Operand from = call.locate(input, "input");
        const Operand to = call.locate(output, "output");
        check_alike(input, output);
        check_operator(op, input.type);
        if (overlap_in_part(from.data, to.data, from.bytes)) {
          reject("the input and output overlap in part; make them the same memory, or apart");
        }
        const detail::Workload work{from.bytes, from.is_symmetric, to.is_symmetric,
                                    from.data == to.data};
        call.describe({.type = input.type, .op = op, .count = input.count},
                      detail::plan_all_reduce(call.geometry(), work, options), from, to);
      });
}

void barrier(const Group& group, const Options& options) {
  CollectiveCall::run(GroupAccess::state(group), Operation::barrier, options,
                      [&](CollectiveCall& call) {
                        call.describe({}, {Algorithm::packet, 1, 0}, Operand{}, Operand{});
                      });
}

void copy(const Group& group, ConstArrayRef source, ArrayRef destination, const Options& options) {
  try {
    check_alike(source, destination);
    std::size_t bytes = 0;
    if (size_of(source.type) == 0) reject(static_cast<int>(source.type), " is not a DataType");
    if (__builtin_mul_overflow(source.count, size_of(source.type), &bytes)) {
      reject(source.count, " elements overflow the size of memory; check the count");
    }
    if (bytes == 0) return;
    if (source.data == nullptr || destination.data == nullptr) {
      reject("a pointer is null, but there are ", source.count, " elements");
    }
    if (overlap_in_part(source.data, destination.data, bytes)) {
      reject("the source and destination overlap in part; keep them apart");
    }
    const auto is_on_gpu = [](const auto& array) {
      return array.device && array.device->is_cuda();
    };
    if (!group.device().is_cuda() && (is_on_gpu(source) || is_on_gpu(destination))) {
      reject("a group on the host cannot reach GPU memory; use a group on that device");
    }
    if (source.data == destination.data) return;
    GroupAccess::state(group).executor->copy(static_cast<const std::byte*>(source.data),
                                             static_cast<std::byte*>(destination.data), bytes,
                                             options.stream);
  } catch (const Error& error) {
    throw detail::prefixed("copy", error);
  }
}

}  // namespace symmem
