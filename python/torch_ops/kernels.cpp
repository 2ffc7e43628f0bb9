#include "kernels.hpp"

#include <cstddef>
#include <functional>
#include <map>
#include <mutex>
#include <numeric>
#include <tuple>
#include <utility>
#include <vector>

#include <nanobind/stl/string.h>

#include "native/waiting.hpp"
#include "support/text.hpp"

namespace symmem::torch {
namespace {

/// What Python has found or made for the names of torch's groups. Keys start with that name.
template <class Key, class Entry>
class Table {
 public:
  std::optional<Entry> find(const Key& key) {
    const std::scoped_lock lock(mutex_);
    const auto found = entries_.find(key);
    return found != entries_.end() ? std::optional(found->second) : std::nullopt;
  }

  void add(const Key& key, const Entry& entry) {
    const std::scoped_lock lock(mutex_);
    entries_.insert_or_assign(key, entry);
  }

  void forget(const std::string& name) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(entries_, [&](const auto& entry) { return std::get<0>(entry.first) == name; });
  }

 private:
  std::mutex mutex_;
  std::map<Key, Entry> entries_;
};

int ordinal_of(Device device) {
  return device.is_cuda() ? device.index() : -1;
}

auto exchange_key(const std::string& name, Device device, const ExpertOptions& shape) {
  return std::tuple(name, ordinal_of(device), shape.experts, shape.top_k, shape.hidden,
                    shape.max_tokens, shape.type, shape.major_align);
}

struct Tables {
  Table<std::pair<std::string, int>, Group> groups;
  Table<decltype(exchange_key({}, Device::host(), {})), ExpertExchange> exchanges;
};

Tables& tables() {
  static auto& instance = *new Tables;  // Threads may be in a kernel at exit.
  return instance;
}

Group group_of(const std::string& name, Device device) {
  const std::pair key(name, ordinal_of(device));
  if (std::optional<Group> group = tables().groups.find(key)) return *std::move(group);
  Group group = [&] {
    const python::Locked lock;
    return nb::cast<Group>(
        nb::module_::import_("symmem.torch._session").attr("group_by_ordinal")(name, key.second));
  }();
  tables().groups.add(key, group);
  return group;
}

const Tensor& tensor(const Argument& argument) {
  return std::get<Tensor>(argument);
}
const std::string& text(const Argument& argument) {
  return std::get<std::string>(argument);
}
float real(const Argument& argument) {
  return static_cast<float>(std::get<double>(argument));
}
/// A negative one becomes a size that no exchange has.
std::size_t size(const Argument& argument) {
  return std::get<std::int64_t>(argument);
}

/// Reads a call's tensors, and notes whether all of them suit the fast path.
class Operands {
 public:
  explicit Operands(const Tensor& first) : first_(read(first)) {}

  [[nodiscard]] bool are_usual() const noexcept { return are_usual_; }
  [[nodiscard]] const ArrayRef& first() const noexcept { return first_; }
  [[nodiscard]] Device device() const noexcept { return first_.device.value_or(Device::host()); }
  [[nodiscard]] Options options(Algorithm algorithm = Algorithm::automatic) const {
    return {.stream = current_stream(device()), .algorithm = algorithm};
  }

  void require(bool condition) noexcept { are_usual_ = are_usual_ && condition; }

  ArrayRef read(const Tensor& tensor) {
    ArrayRef elements;
    require(tensor.describe(elements));
    return elements;
  }

  ArrayRef allocate(Tensor& result, Shape shape, DataType type) {
    if (are_usual_) result = Tensor::empty(shape, type, device());
    require(static_cast<bool>(result));
    return read(result);
  }

 private:
  bool are_usual_ = true;
  ArrayRef first_;
};

enum class Output : std::uint8_t { new_tensor, in_place, last_argument };

/// The schema is ([buffer,] input, reduce_op, group_name [, output]). PyTorch copies the input to
/// the buffer first, for which there is no need here.
template <Output kOutput, bool kHasBuffer, Algorithm kAlgorithm>
std::optional<Device> run_all_reduce(Arguments all, Results& results) {
  const Arguments arguments = all.subspan(kHasBuffer ? 1 : 0);
  const Tensor& input = tensor(arguments[0]);
  Operands operands(input);
  const ArrayRef from = operands.first();
  if (kHasBuffer) operands.require(operands.read(tensor(all[0])).count == from.count);
  ReduceOp op = ReduceOp::sum;
  try {
    if (text(arguments[1]) != "sum") op = detail::parse_reduce_op(text(arguments[1]), "reduce_op");
  } catch (const Error&) {
    return std::nullopt;
  }
  ArrayRef to = from;
  if (kOutput == Output::last_argument) to = operands.read(tensor(arguments[3]));
  if (kOutput == Output::new_tensor) to = operands.allocate(results[0], input.shape(), from.type);
  if (!operands.are_usual()) return std::nullopt;
  all_reduce(group_of(text(arguments[2]), operands.device()), from, to, op,
             operands.options(kAlgorithm));
  return operands.device();
}

/// (input, group_name, out)
std::optional<Device> run_all_gather(Arguments arguments, Results& /*results*/) {
  Operands operands(tensor(arguments[0]));
  const ArrayRef output = operands.read(tensor(arguments[2]));
  if (!operands.are_usual()) return std::nullopt;
  all_gather(group_of(text(arguments[1]), operands.device()), operands.first(), output,
             operands.options());
  return operands.device();
}

/// (input, root, group_name, out)
std::optional<Device> run_gather(Arguments arguments, Results& /*results*/) {
  Operands operands(tensor(arguments[0]));
  const ArrayRef output = operands.read(tensor(arguments[3]));
  const auto root = std::get<std::int64_t>(arguments[1]);
  if (!operands.are_usual() || !std::in_range<int>(root)) return std::nullopt;
  gather(group_of(text(arguments[2]), operands.device()), operands.first(), output,
         static_cast<int>(root), operands.options());
  return operands.device();
}

/// The schema is (input, dim, group_name), with reduce_op before the last for a reduce-scatter.
template <bool kReduces>
std::optional<Device> run_along_dimension(Arguments arguments, Results& results) {
  const Tensor& input = tensor(arguments[0]);
  Operands operands(input);
  if (!operands.are_usual() || (kReduces && text(arguments[2]) != "sum")) return std::nullopt;
  std::vector<std::int64_t> shape(input.shape().begin(), input.shape().end());
  std::int64_t dim = std::get<std::int64_t>(arguments[1]);
  if (dim < 0) dim += std::ssize(shape);
  if (dim < 0 || dim >= std::ssize(shape) || operands.first().count == 0) return std::nullopt;
  const Group group = group_of(text(arguments.back()), operands.device());
  if (kReduces && shape[dim] % group.size() != 0) return std::nullopt;
  shape[dim] = kReduces ? shape[dim] / group.size() : shape[dim] * group.size();
  const ArrayRef from = operands.first();
  const ArrayRef to = operands.allocate(results[0], shape, from.type);
  if (!operands.are_usual()) return std::nullopt;

  const std::size_t rows =
      std::accumulate(shape.begin(), shape.begin() + dim, std::size_t{1}, std::multiplies());
  const MatrixRef in{from, rows, from.count / rows};
  const MatrixRef out{to, rows, to.count / rows};
  const Options options = operands.options();
  // Only arrays can travel as packets.
  if constexpr (kReduces) {
    rows == 1 ? reduce_scatter(group, from, to, ReduceOp::sum, options)
              : reduce_scatter(group, in, out, Axis::columns, ReduceOp::sum, options);
  } else {
    rows == 1 ? all_gather(group, from, to, options)
              : all_gather(group, in, out, Axis::columns, options);
  }
  return operands.device();
}

/// Both schemas start with (input, weight, epsilon, group_name).
std::optional<Device> finish_norm(Arguments arguments, Operands& operands, ArrayRef output,
                                  RmsNorm norm) {
  norm.weight = operands.read(tensor(arguments[1]));
  norm.epsilon = real(arguments[2]);
  if (!operands.are_usual()) return std::nullopt;
  const Shape shape = tensor(arguments[0]).shape();
  if (shape.empty() || std::cmp_not_equal(shape.back(), norm.weight.count)) return std::nullopt;
  all_reduce_rms_norm(group_of(text(arguments[3]), operands.device()), operands.first(), output,
                      norm, operands.options());
  return operands.device();
}

/// (..., residual, weight_offset)
std::optional<Device> run_norm(Arguments arguments, Results& results) {
  const Tensor& input = tensor(arguments[0]);
  Operands operands(input);
  const DataType type = operands.first().type;
  const ArrayRef output = operands.allocate(results[0], input.shape(), type);
  return finish_norm(arguments, operands, output,
                     {.weight_offset = real(arguments[5]),
                      .residual = operands.read(tensor(arguments[4])),
                      .residual_output = operands.allocate(results[1], input.shape(), type)});
}

/// (..., out, residual, weight_offset, fp8_out, scale)
std::optional<Device> run_norm_out(Arguments arguments, Results& /*results*/) {
  Operands operands(tensor(arguments[0]));
  const ArrayRef output = operands.read(tensor(arguments[4]));
  const ArrayRef residual = operands.read(tensor(arguments[5]));
  const ArrayRef fp8 = operands.read(tensor(arguments[7]));
  operands.require(!tensor(arguments[7]) || fp8.type == DataType::float8_e4m3);
  return finish_norm(arguments, operands, output,
                     {.weight_offset = real(arguments[6]),
                      .residual = residual,
                      .residual_output = residual,
                      .fp8_output = fp8,
                      .scale = operands.read(tensor(arguments[8]))});
}

MatrixRef matrix(ArrayRef elements, Shape shape) {
  return {elements, static_cast<std::size_t>(shape[0]), static_cast<std::size_t>(shape[1])};
}

/// (tokens, expert_ids, experts, max_tokens, group_name, major_align, capacity)
std::optional<Device> run_dispatch(Arguments arguments, Results& results) {
  Operands operands(tensor(arguments[0]));
  const ArrayRef ids = operands.read(tensor(arguments[1]));
  if (!operands.are_usual()) return std::nullopt;
  const Shape tokens = tensor(arguments[0]).shape();
  const Shape routes = tensor(arguments[1]).shape();
  if (tokens.size() != 2 || routes.size() != 2) return std::nullopt;
  const ExpertOptions shape{.experts = size(arguments[2]),
                            .top_k = static_cast<std::size_t>(routes[1]),
                            .hidden = static_cast<std::size_t>(tokens[1]),
                            .max_tokens = size(arguments[3]),
                            .type = operands.first().type,
                            .major_align = size(arguments[5])};
  const std::string& name = text(arguments[4]);
  const auto exchange = tables().exchanges.find(exchange_key(name, operands.device(), shape));
  if (!exchange) return std::nullopt;

  const std::size_t ranks = group_of(name, operands.device()).size();
  const auto* given = std::get_if<std::int64_t>(&arguments[6]);
  const auto for_any_routing = static_cast<std::int64_t>(ranks * shape.max_tokens * shape.top_k +
                                                         shape.experts / ranks * shape.major_align);
  const std::array rows{given != nullptr ? *given : for_any_routing, tokens[1]};
  operands.require(rows[0] >= 0);
  const ArrayRef output = operands.allocate(results[0], rows, shape.type);
  const ArrayRef table = operands.allocate(
      results[1], std::array<std::int64_t, 2>{2, std::get<std::int64_t>(arguments[2])},
      DataType::int64);
  const ArrayRef positions = operands.allocate(results[2], routes, DataType::int64);
  if (!operands.are_usual()) return std::nullopt;
  results[0].fill_with_zeros();
  exchange->dispatch(matrix(operands.first(), tokens), ids, matrix(output, rows), table, positions,
                     operands.options());
  return operands.device();
}

/// (results, weights, splits_offsets, positions, max_tokens, group_name, major_align)
std::optional<Device> run_combine(Arguments arguments, Results& results) {
  Operands operands(tensor(arguments[0]));
  const ArrayRef weights = operands.read(tensor(arguments[1]));
  const ArrayRef table = operands.read(tensor(arguments[2]));
  const ArrayRef positions = operands.read(tensor(arguments[3]));
  if (!operands.are_usual() || weights.type != DataType::float32) return std::nullopt;
  const Shape rows = tensor(arguments[0]).shape();
  const Shape routes = tensor(arguments[1]).shape();
  const Shape splits = tensor(arguments[2]).shape();
  if (rows.size() != 2 || routes.size() != 2 || splits.size() != 2) return std::nullopt;
  const ExpertOptions shape{.experts = static_cast<std::size_t>(splits[1]),
                            .top_k = static_cast<std::size_t>(routes[1]),
                            .hidden = static_cast<std::size_t>(rows[1]),
                            .max_tokens = size(arguments[4]),
                            .type = operands.first().type,
                            .major_align = size(arguments[6])};
  const auto exchange =
      tables().exchanges.find(exchange_key(text(arguments[5]), operands.device(), shape));
  if (!exchange) return std::nullopt;

  const std::array tokens{routes[0], rows[1]};
  const ArrayRef output = operands.allocate(results[0], tokens, shape.type);
  if (!operands.are_usual()) return std::nullopt;
  exchange->combine(matrix(operands.first(), rows), weights, matrix(output, tokens), table,
                    positions, operands.options());
  return operands.device();
}

template <Output kOutput, bool kHasBuffer = false>
constexpr FastPath kUnicast = run_all_reduce<kOutput, kHasBuffer, Algorithm::automatic>;
template <Output kOutput>
constexpr FastPath kMulticast = run_all_reduce<kOutput, false, Algorithm::multicast>;

}  // namespace

FastPath fast_path_of(const std::string& name) {
  // Every unicast algorithm gives the same bits, so each name gets the fastest.
  static const std::map<std::string, FastPath> paths{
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
      {"all_gather_out", run_all_gather},
      {"gather_out", run_gather},
      {"all_gather", run_along_dimension<false>},
      {"reduce_scatter", run_along_dimension<true>},
      {"all_reduce_rms_norm", run_norm},
      {"all_reduce_rms_norm_out", run_norm_out},
      {"moe_dispatch", run_dispatch},
      {"moe_combine", run_combine},
  };
  return paths.at(name);
}

void remember_exchange(const std::string& group_name, Device device, const ExpertOptions& shape,
                       const ExpertExchange& exchange) {
  tables().exchanges.add(exchange_key(group_name, device, shape), exchange);
}

void forget_group(const std::string& name) {
  tables().exchanges.forget(name);
  tables().groups.forget(name);
}

}  // namespace symmem::torch
