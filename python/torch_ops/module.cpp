// symmem._torch_ops: the all-reduces of torch.ops.symmem, with no Python on their path.

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>

#include <nanobind/stl/string.h>

#include <symmem/symmem.hpp>

#include "api/bindings.hpp"
#include "native/waiting.hpp"
#include "stable_abi.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"

namespace symmem::torch {
namespace {

namespace nb = nanobind;

/// The groups that Python has found for torch's names.
class Groups {
 public:
  static Groups& instance() {
    static auto& groups = *new Groups;  // Threads may be in a kernel at exit.
    return groups;
  }

  Group find(const std::string& name, Device device) {
    Key key{name, device.is_cuda() ? device.index() : -1};
    std::unique_lock lock(mutex_);
    if (const auto found = groups_.find(key); found != groups_.end()) return found->second;
    lock.unlock();
    Group group = ask_python(key);
    lock.lock();
    groups_.insert_or_assign(std::move(key), group);
    return group;
  }

  void forget(const std::string& name) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(groups_, [&](const auto& entry) { return entry.first.first == name; });
  }

 private:
  using Key = std::pair<std::string, int>;

  static Group ask_python(const Key& key) {
    const python::Locked lock;
    try {
      const nb::object find =
          nb::module_::import_("symmem.torch._session").attr("group_by_ordinal");
      return nb::cast<Group>(find(key.first, key.second));
    } catch (const nb::python_error& error) {
      detail::fail(
          error.matches(PyExc_ValueError) ? ErrorCode::invalid_argument : ErrorCode::system,
          nb::str(error.value()).c_str());
    }
  }

  std::mutex mutex_;
  std::map<Key, Group> groups_;
};

/// Only C++ exceptions pass through torch, so the handler's own is dropped.
bool was_interrupted() noexcept {
  if (!python::has_handler_raised()) return false;
  const python::Locked lock;
  PyErr_Clear();
  return true;
}

enum class Output : std::uint8_t { new_tensor, in_place, last_argument };

/// The schema is ([buffer,] input, reduce_op, group_name [, output]). PyTorch copies the input to
/// the buffer first, for which there is no need here.
template <Output kOutput, bool kHasBuffer, Algorithm kAlgorithm>
void all_reduce_kernel(Value* stack, std::uint64_t /*arguments*/, std::uint64_t results) try {
  const Value* next = stack;
  const std::optional<Tensor> buffer = kHasBuffer ? std::optional(Tensor(*next++)) : std::nullopt;
  Tensor input(*next++);
  const std::string op_name = take_string(*next++);
  const std::string group_name = take_string(*next++);
  std::optional<Tensor> output;
  if (kOutput == Output::last_argument) output.emplace(*next);

  const Device device = input.device();
  const Group group = Groups::instance().find(group_name, device);
  const Options options{.stream = current_stream(device), .algorithm = kAlgorithm};
  ArrayRef from;
  ArrayRef to;
  ReduceOp op = ReduceOp::sum;
  try {
    if (op_name != "sum") op = detail::parse_reduce_op(op_name, "reduce_op");
    from = input.numbers("input");
    if (buffer && buffer->count() != from.count) {
      detail::reject("the input has ", from.count, " elements, but the symmetric buffer ",
                     buffer->count(), "; give them one shape");
    }
    if (kOutput == Output::new_tensor) output = input.empty_like();
    to = output ? output->numbers("output") : from;
  } catch (const Error&) {
    detail::count_rejected_call(group, detail::CallKind::collective, options);
    throw;
  }
  const InterruptScope scope(was_interrupted);
  all_reduce(group, from, to, op, options);
  if (results != 0) stack[0] = output ? output->release() : input.release();
} catch (const Error& error) {
  if (error.code() != ErrorCode::invalid_argument) throw;
  throw std::invalid_argument(error.what());  // A ValueError.
}

template <Output kOutput, bool kHasBuffer = false>
constexpr Kernel kUnicast = all_reduce_kernel<kOutput, kHasBuffer, Algorithm::automatic>;
template <Output kOutput>
constexpr Kernel kMulticast = all_reduce_kernel<kOutput, false, Algorithm::multicast>;

/// Every unicast algorithm gives the same bits, so each name gets the fastest.
const std::map<std::string, Kernel> kKernels{
    {"all_reduce", kUnicast<Output::new_tensor>},
    {"all_reduce_", kUnicast<Output::in_place>},
    {"all_reduce_out", kUnicast<Output::last_argument>},
    {"one_shot_all_reduce", kUnicast<Output::new_tensor>},
    {"one_shot_all_reduce_out", kUnicast<Output::last_argument>},
    {"one_shot_all_reduce_copy", kUnicast<Output::new_tensor, true>},
    {"one_shot_all_reduce_copy_out", kUnicast<Output::last_argument, true>},
    {"two_shot_all_reduce_", kUnicast<Output::in_place>},
    {"two_shot_all_reduce_out", kUnicast<Output::last_argument>},
    {"multimem_all_reduce_", kMulticast<Output::in_place>},
    {"multimem_one_shot_all_reduce", kMulticast<Output::new_tensor>},
    {"multimem_one_shot_all_reduce_out", kMulticast<Output::last_argument>},
};

}  // namespace
}  // namespace symmem::torch

NB_MODULE(_torch_ops, module) {
  using namespace symmem::torch;
  using namespace nanobind::literals;
  module.def(
      "register_kernel",
      [](const std::string& library, const std::string& name, const std::string& kernel) {
        register_kernel(library, name, kKernels.at(kernel));
      },
      "library"_a, "name"_a, "kernel"_a);
  module.def(
      "forget_group", [](const std::string& name) { Groups::instance().forget(name); }, "name"_a);
}
