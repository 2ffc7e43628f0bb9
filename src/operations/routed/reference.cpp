#include "operations/routed/selftest.hpp"

namespace symmem::selftest {
namespace {

using Given = const RoutedArguments&;

constexpr std::optional<Axis> kUncut;
constexpr std::optional kByRows = Axis::rows;
constexpr std::optional kByColumns = Axis::columns;

/// A call on matrices. The sides that it cuts tell which one.
template <const std::optional<Axis>& kFrom, const std::optional<Axis>& kTo>
constexpr RoutedOperation along(const char* name) {
  const auto call = [](Given a) {
    if (!kFrom) return all_gather(a.group, a.input, a.output, *kTo, a.options);
    if (!kTo) return reduce_scatter(a.group, a.input, a.output, *kFrom, a.op, a.options);
    return all_to_all(a.group, a.input, a.output, *kFrom, *kTo, a.options);
  };
  return {name, call, false, kFrom, kTo, !kTo};
}

// clang-format off
constexpr std::array kRoutedOperations = {
    RoutedOperation{
        .name = "all_reduce",
        .call = [](Given a) {
          return all_reduce(a.group, a.input.array, a.output.array, a.op, a.options); },
        .reduces = true, .has_multicast_form = true},
    RoutedOperation{
        .name = "reduce",
        .call = [](Given a) {
          return symmem::reduce(a.group, a.input.array, a.output.array, a.root, a.op, a.options); },
        .reduces = true, .root = Root::receives, .has_multicast_form = true},
    RoutedOperation{
        .name = "reduce_scatter",
        .call = [](Given a) {
          return reduce_scatter(a.group, a.input.array, a.output.array, a.op, a.options); },
        .input_axis = Axis::columns, .reduces = true,
        .has_copy_engine_form = true, .has_multicast_form = true},
    RoutedOperation{
        .name = "all_gather",
        .call = [](Given a) {
          return all_gather(a.group, a.input.array, a.output.array, a.options); },
        .output_axis = Axis::columns, .has_copy_engine_form = true, .has_multicast_form = true},
    RoutedOperation{
        .name = "gather",
        .call = [](Given a) {
          return gather(a.group, a.input.array, a.output.array, a.root, a.options); },
        .output_axis = Axis::columns, .root = Root::receives},
    RoutedOperation{
        .name = "scatter",
        .call = [](Given a) {
          return scatter(a.group, a.input.array, a.output.array, a.root, a.options); },
        .input_axis = Axis::columns, .root = Root::sends},
    RoutedOperation{
        .name = "broadcast",
        .call = [](Given a) { return broadcast(a.group, a.output.array, a.root, a.options); },
        .root = Root::sends, .has_multicast_form = true, .has_one_operand = true},
    RoutedOperation{
        .name = "all_to_all",
        .call = [](Given a) {
          return all_to_all(a.group, a.input.array, a.output.array, a.options); },
        .input_axis = Axis::columns, .output_axis = Axis::columns},
    RoutedOperation{
        .name = "tile_reduce",
        .call = [](Given a) {
          return tile_reduce(a.group, a.input, a.output, a.root, a.op, a.options); },
        .is_flat = false, .reduces = true, .root = Root::receives},
    along<kUncut, kByRows>("all_gather by rows"),
    along<kUncut, kByColumns>("all_gather by columns"),
    along<kByRows, kUncut>("reduce_scatter by rows"),
    along<kByColumns, kUncut>("reduce_scatter by columns"),
    along<kByRows, kByRows>("all_to_all from rows to rows"),
    along<kByRows, kByColumns>("all_to_all from rows to columns"),
    along<kByColumns, kByRows>("all_to_all from columns to rows"),
    along<kByColumns, kByColumns>("all_to_all from columns to columns"),
};
// clang-format on

class RoutedModel {
 public:
  RoutedModel(CaseData& data, const RoutedCase& call)
      : data_(data),
        call_(call),
        operation_(*call.operation),
        root_(static_cast<int>(call.root % data.ranks())),
        values_(call.algorithm == Algorithm::multicast && operation_.reduces ? Values::summable
                                                                             : Values::special) {
    place_operands();
    input_.give(data.pattern(call.type, data.rank(), values_), 0, input_.columns);
    if (receives()) expect_output();
  }

  void set_call() const {
    // What the operation says that it ignores, it does not get.
    const bool needs_input = operation_.root != Root::sends || data_.rank() == root_ ||
                             call_.algorithm == Algorithm::one_shot;
    data_.call = [&group = data_.group(), call = call_, root = root_,
                  input = needs_input ? input_.matrix() : MatrixRef(),
                  output = receives() ? output_.matrix() : MatrixRef()](const Options& options) {
      return call.operation->call({group, input, output, root, call.op, options});
    };
    const std::size_t bytes = call_.columns * size_of(call_.type);
    const bool can_sum = has_symmetric_input(call_.placement) && call_.op == ReduceOp::sum &&
                         detail::is_model_float(call_.type);
    data_.only_copies = !operation_.reduces;
    data_.suits_switch = operation_.has_multicast_form && bytes != 0 && bytes % 16 == 0 &&
                         call_.shift == 0 &&
                         (operation_.reduces ? can_sum : has_symmetric_output(call_.placement));
  }

 private:
  [[nodiscard]] bool receives() const {
    return operation_.root != Root::receives || data_.rank() == root_;
  }

  OperandTile add(const char* name, Memory memory, std::optional<Axis> axis, std::size_t scale) {
    const std::size_t ranks = data_.ranks();
    return data_.add_matrix(name, memory, call_.type, call_.rows * (axis == Axis::rows ? ranks : 1),
                            call_.columns * (axis == Axis::columns ? ranks : 1),
                            call_.padding * scale, call_.shift * scale);
  }

  [[nodiscard]] OperandTile shard(const OperandTile& whole, std::optional<Axis> axis,
                                  int rank) const {
    return whole.part(axis == Axis::rows ? rank * call_.rows : 0,
                      axis == Axis::columns ? rank * call_.columns : 0, call_.rows, call_.columns);
  }

  void place_operands() {
    const auto input_axis = operation_.input_axis;
    const auto output_axis = operation_.output_axis;
    const Memory memory = input_memory(call_.placement);
    if (!is_in_place(call_.placement)) {
      input_ = add("input", memory, input_axis, 1);
      output_ = add("output", output_memory(call_.placement), output_axis, 3);
      return;
    }
    input_ = output_ = add("data", memory, input_axis ? input_axis : output_axis, 1);
    // The inputs of a gather lie where the root's does, so that they are symmetric.
    const int own = operation_.root == Root::receives ? root_ : data_.rank();
    if (!input_axis) input_ = shard(output_, output_axis, own);
    if (!output_axis) output_ = shard(input_, input_axis, own);
  }

  void expect_output() const {
    const std::size_t pitch = input_.columns;
    std::size_t start = 0;
    if (operation_.input_axis) {
      start =
          data_.rank() * (operation_.input_axis == Axis::rows ? call_.rows * pitch : call_.columns);
    }
    if (operation_.reduces) {
      output_.expect(data_.reduction(call_.type, call_.op, values_), start, pitch);
      return;
    }
    for (int sender = 0; sender < data_.ranks(); ++sender) {
      if (operation_.root == Root::sends && sender != root_) continue;
      shard(output_, operation_.output_axis, sender)
          .expect(data_.pattern(call_.type, sender, values_), start, pitch);
    }
  }

  CaseData& data_;
  const RoutedCase& call_;
  const RoutedOperation& operation_;
  int root_;
  Values values_;
  OperandTile input_{};
  OperandTile output_{};
};

}  // namespace

std::span<const RoutedOperation> routed_operations() {
  return kRoutedOperations;
}

bool accepts(const RoutedOperation& operation, Algorithm algorithm, Placement placement) noexcept {
  const bool cuts_both = operation.input_axis && operation.output_axis;
  if (is_in_place(placement) ? cuts_both && operation.input_axis != operation.output_axis
                             : operation.has_one_operand) {
    return false;
  }
  switch (algorithm) {
    case Algorithm::packet: return operation.is_flat;
    case Algorithm::one_shot:
      return has_symmetric_input(placement) && !(cuts_both && is_in_place(placement));
    case Algorithm::two_shot:
      return operation.is_flat && operation.root != Root::none && !operation.input_axis &&
             !operation.output_axis && has_symmetric_input(placement) &&
             has_symmetric_output(placement);
    case Algorithm::copy_engine:
      return operation.has_copy_engine_form && has_symmetric_input(placement);
    default: return true;
  }
}

TestCase case_of(const RoutedCase& call) {
  std::string text = concat(call.operation->name, " of shards of ", call.rows, " by ", call.columns,
                            " ", to_string(call.type));
  if (call.operation->reduces) text += concat(", ", to_string(call.op));
  if (call.operation->root != Root::none) text += concat(", root ", call.root);
  text += concat(", ", name_of(call.placement), ", padded by ", call.padding, ", shifted by ",
                 call.shift);
  return {text, [call](CaseData& data) { RoutedModel(data, call).set_call(); }, call.algorithm,
          call.max_blocks};
}

}  // namespace symmem::selftest
