// symmem._torch_ops: kernels of torch.ops.symmem that run no Python in the usual case.

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <symmem/symmem.hpp>

#include "abi.hpp"
#include "kernels.hpp"
#include "native/exchange.hpp"
#include "native/waiting.hpp"

namespace symmem::torch {
namespace {

constexpr std::size_t kMostArguments = 10;
constexpr std::size_t kMostOperations = 64;

enum class Kind : std::uint8_t { tensor, optional_tensor, string, integer, optional_integer, real };

Kind kind_of(const std::string& type) {
  constexpr std::array kTypes{"Tensor", "Optional[Tensor]", "str", "int", "Optional[int]", "float"};
  const auto* found = std::ranges::find(kTypes, type);
  if (found == kTypes.end()) throw std::invalid_argument("no native kernel takes a " + type);
  return static_cast<Kind>(found - kTypes.begin());
}

Argument take(Value value, Kind kind) {
  // An optional is null, or owns its value.
  const auto unbox = [&] { return *std::unique_ptr<Value>(reinterpret_cast<Value*>(value)); };
  switch (kind) {
    case Kind::tensor: return Tensor(value);
    case Kind::optional_tensor: return value != 0 ? Tensor(unbox()) : Tensor();
    case Kind::string: return take_string(value);
    case Kind::integer: return std::bit_cast<std::int64_t>(value);
    case Kind::optional_integer:
      return value != 0 ? Argument(std::bit_cast<std::int64_t>(unbox())) : Argument();
    case Kind::real: return std::bit_cast<double>(value);
  }
  return {};
}

struct Operation {
  FastPath fast_path = nullptr;
  /// Takes every call that the fast path leaves.
  nb::handle python_kernel;
  std::vector<Kind> kinds;
  std::vector<std::size_t> written;
  /// The argument that is the result, if one is.
  std::optional<std::size_t> returned;
  /// The first argument and the first result are the compiler's tokens.
  bool is_ordered = false;
  /// It stands in autograd's place, so the layers beneath have yet to see the call.
  bool is_outermost = false;
};

/// A handler's exception waits in the interpreter. This says so without taking the lock.
thread_local bool is_interrupted = false;

bool check_signals() noexcept {
  is_interrupted = is_interrupted || python::has_handler_raised();
  return is_interrupted;
}

bool is_watched(const Argument& argument) {
  const auto* tensor = std::get_if<Tensor>(&argument);
  return tensor != nullptr && tensor->is_watched();
}

bool run_natively(const Operation& operation, std::span<Argument> arguments,
                  std::span<Value> results) {
  if (operation.is_outermost && std::ranges::any_of(arguments, is_watched)) return false;
  const std::size_t tokens = operation.is_ordered ? 1 : 0;
  Results made;
  const InterruptScope scope(check_signals);
  const std::optional<Device> device = operation.fast_path(arguments.subspan(tokens), made);
  if (!device) return false;
  for (const std::size_t index : operation.written) {
    std::get<Tensor>(arguments[index]).bump_version();
  }
  // The peers may have arrived just as a handler raised.
  if (is_interrupted) throw std::runtime_error("interrupted");
  if (operation.returned) made[0] = std::get<Tensor>(std::move(arguments[*operation.returned]));
  if (operation.is_ordered) {
    results[0] = Tensor::empty(std::array<std::int64_t, 1>{0}, DataType::uint8, *device).release();
  }
  for (std::size_t index = tokens; index < results.size(); ++index) {
    results[index] = made[index - tokens].release();
  }
  return true;
}

nb::object to_python(const Argument& argument) {
  return std::visit(
      []<class T>(const T& value) -> nb::object {
        if constexpr (std::is_same_v<T, Tensor>) {
          return value.to_python();
        } else if constexpr (std::is_same_v<T, std::monostate>) {
          return nb::none();
        } else {
          return nb::cast(value);
        }
      },
      argument);
}

void run_in_python(const Operation& operation, Arguments arguments, std::span<Value> results) {
  const python::Locked lock;
  nb::list objects;
  for (const Argument& argument : arguments) objects.append(to_python(argument));
  const nb::object given = operation.python_kernel(*objects);
  for (std::size_t index = 0; index < results.size(); ++index) {
    results[index] = Tensor::from_python(results.size() == 1 ? given : given[index]).release();
  }
}

/// Torch would make a plain RuntimeError of our exception, but passes on those of Python code that
/// it has called itself. So this has it call some: that of a tensor which raises the exception.
[[noreturn]] void raise_through_torch(const std::exception_ptr& error) {
  const python::Locked lock;
  const nb::object raised = std::exchange(is_interrupted, false)
                                ? nb::borrow(nb::python_error().value())
                                : python::translate(error);
  const nb::object carrier = nb::module_::import_("symmem.torch._library").attr("Raising")(raised);
  Tensor::from_python(carrier).touch();
  throw std::runtime_error(nb::str(raised).c_str());  // The caller has turned subclasses off.
}

void run(const Operation& operation, Value* stack, std::size_t result_count) try {
  std::array<Argument, kMostArguments> room;
  const std::span arguments(room.data(), operation.kinds.size());
  for (std::size_t index = 0; index < arguments.size(); ++index) {
    arguments[index] = take(stack[index], operation.kinds[index]);
  }
  const std::span results(stack, result_count);
  if (!run_natively(operation, arguments, results)) run_in_python(operation, arguments, results);
} catch (const std::exception&) {
  raise_through_torch(std::current_exception());
}

// Torch's kernels are bare functions, so each operation gets one that knows its place here. They
// are never deleted, since threads may be in a kernel at exit.
std::array<const Operation*, kMostOperations> operations;
std::size_t operation_count = 0;

constexpr auto kKernels = []<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
  return std::array<Kernel, kMostOperations>{
      [](Value* stack, std::uint64_t /*arguments*/, std::uint64_t results) {
        run(*operations[kIndex], stack, results);
      }...};
}
(std::make_index_sequence<kMostOperations>());

void add_operation(const std::string& library, const std::string& name,
                   const std::vector<std::string>& keys, const std::string& fast_path,
                   nb::callable python_kernel, const std::vector<std::string>& types,
                   std::vector<std::size_t> written, std::optional<std::size_t> returned,
                   bool is_ordered) {
  if (types.size() > kMostArguments) throw std::length_error(name + " has too many arguments");
  std::vector<Kind> kinds(types.size());
  std::ranges::transform(types, kinds.begin(), kind_of);
  operations.at(operation_count) = new Operation{.fast_path = fast_path_of(fast_path),
                                                 .python_kernel = python_kernel.release(),
                                                 .kinds = std::move(kinds),
                                                 .written = std::move(written),
                                                 .returned = returned,
                                                 .is_ordered = is_ordered,
                                                 .is_outermost = keys.at(0) == "Autograd"};
  const Kernel kernel = kKernels[operation_count++];
  for (const std::string& key : keys) register_kernel(library, name, key, kernel);
}

void add_exchange(const std::string& group_name, nb::handle exchange, std::size_t experts,
                  std::size_t top_k, std::size_t hidden, std::size_t max_tokens, nb::handle like,
                  std::size_t major_align) {
  ArrayRef elements;
  if (!Tensor::from_python(like).describe(elements)) return;  // No fast path takes that type.
  const auto& held = *nb::inst_ptr<python::Exchange>(exchange);
  remember_exchange(group_name, held.group.device(),
                    {experts, top_k, hidden, max_tokens, elements.type, major_align},
                    held.exchange);
}

/// For a store's `_symmem_threads`.
nb::capsule lend_threads(int most, std::size_t grain_bytes) {
  auto* threads = new CpuThreads(intra_op_threads(most));
  threads->grain_bytes = grain_bytes;
  return {threads, [](void* held) noexcept { delete static_cast<CpuThreads*>(held); }};
}

}  // namespace
}  // namespace symmem::torch

NB_MODULE(_torch_ops, module) {
  using namespace symmem::torch;
  using namespace nanobind::literals;
  module.def("register_kernel", add_operation, "library"_a, "name"_a, "keys"_a, "fast_path"_a,
             "python_kernel"_a, "types"_a, "written"_a, "returned"_a.none(), "is_ordered"_a);
  module.def("remember_exchange", add_exchange, "group_name"_a, "exchange"_a, "experts"_a,
             "top_k"_a, "hidden"_a, "max_tokens"_a, "like"_a, "major_align"_a);
  module.def("lend_threads", lend_threads, "most"_a, "grain_bytes"_a);
  module.def("forget_group", forget_group, "name"_a);
}
