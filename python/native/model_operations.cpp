// The exchanges with counts on the device, and the fused norm.

#include "call.hpp"
#include "memory.hpp"
#include "module.hpp"

namespace symmem::python {
namespace {

using namespace nb::literals;

/// Reads the operands of an exchange with counts, and runs `operation(operands..., options)`.
template <class Operation>
std::string_view run_split(const Group& group, const Keywords& keywords, ArrayLike input,
                           ArrayLike output, ArrayLike in_splits, ArrayLike out_splits_offsets,
                           Late<std::size_t> major_align, Operation operation) {
  return run_collective(group, keywords, [&](Call& call) {
    auto [source, target] = call.move(input, output);
    return
        [operation, from = source.data_rows(), to = target.data_rows(),
         splits = call.read(in_splits, "table of input splits").numbers(),
         table = call.write(out_splits_offsets, "table of output splits").numbers(),
         align = major_align.object ? major_align.get("major_align") : 1](const Options& options) {
          return operation(from, to, splits, table, align, options);
        };
  });
}

template <auto operation>
std::string_view py_vdev(const Group& group, const Keywords& keywords, ArrayLike input,
                         ArrayLike output, ArrayLike in_splits, ArrayLike out_splits_offsets) {
  return run_split(group, keywords, input, output, in_splits, out_splits_offsets, {},
                   [&](auto from, auto to, auto splits, auto table, auto, const Options& options) {
                     return operation(group, from, to, splits, table, options);
                   });
}

std::string_view py_vdev_2d(const Group& group, const Keywords& keywords, ArrayLike input,
                            ArrayLike output, ArrayLike in_splits, ArrayLike out_splits_offsets,
                            Late<std::size_t> major_align) {
  return run_split(group, keywords, input, output, in_splits, out_splits_offsets, major_align,
                   [&](const auto&... operands) { return all_to_all_vdev_2d(group, operands...); });
}

ScaleLayout read_scale_layout(std::string_view name) {
  if (name == "per_row") return ScaleLayout::per_row;
  if (name == "groups_by_row") return ScaleLayout::groups_by_row;
  if (name == "groups_by_column") return ScaleLayout::groups_by_column;
  detail::reject("scale_layout is '", name, "'; use per_row, groups_by_row or groups_by_column");
}

std::string_view py_norm(const Group& group, const Keywords& keywords, ArrayLike input,
                         ArrayLike output, ArrayLike weight, Late<float> epsilon,
                         ArrayLike residual, ArrayLike residual_output, Late<float> weight_offset,
                         ArrayLike fp8_output, ArrayLike scale, ArrayLike scale_output,
                         Late<std::string_view> scale_layout, Late<bool> power_of_two) {
  return run_collective(group, keywords, [&](Call& call) {
    const Operand from = call.read(input, "input");
    const RmsNorm norm{
        .weight = call.read(weight, "weight").numbers(),
        .epsilon = epsilon.get("epsilon"),
        .weight_offset = weight_offset.get("weight_offset"),
        .residual = call.read_if_any(residual, "residual").numbers(),
        .residual_output = call.write_if_any(residual_output, "residual output").numbers(),
        .fp8_output = call.write_if_any(fp8_output, "fp8 output").data(),
        .scale = call.read_if_any(scale, "scale").numbers(),
        .scale_output = call.write_if_any(scale_output, "scale output").numbers(),
        .scale_layout = read_scale_layout(scale_layout.get("scale_layout")),
        .scale_rounding =
            power_of_two.get("power_of_two") ? ScaleRounding::power_of_two : ScaleRounding::none};
    if (from.last_dimension() != norm.weight.count) {
      detail::reject("the input's rows have ", from.last_dimension(), " elements, but the weight ",
                     norm.weight.count, "; give a weight for each");
    }
    return [&, norm, in = from.numbers(),
            out = call.write_if_any(output, "output").numbers()](const Options& options) {
      return all_reduce_rms_norm(group, in, out, norm, options);
    };
  });
}

}  // namespace

void bind_model_operations(nb::module_& module) {
  const auto group = "group"_a;
  const auto input = "input"_a;
  const auto output = "output"_a;
  const auto table = "out_splits_offsets"_a;
  define(module, "all_to_all_vdev", py_vdev<all_to_all_vdev>,
         "`in_splits[r]` rows go to rank r. The table gets the sizes, then the first rows.", group,
         input, output, "in_splits"_a, table);
  define(module, "all_to_all_vdev_2d", py_vdev_2d,
         "`in_splits[r * E + e]` rows go to expert e of rank r, and arrive by expert.", group,
         input, output, "in_splits"_a, table, "major_align"_a.none() = 1);
  define(module, "all_to_all_vdev_2d_offset", py_vdev<all_to_all_vdev_2d_offset>,
         "The inverse of all_to_all_vdev_2d.", group, input, output, "in_splits_offsets"_a, table);
  define(module, "all_reduce_rms_norm", py_norm,
         "RMSNorm, over the last axis, of the sum of all ranks' inputs and the residual.", group,
         input, output, "weight"_a, "epsilon"_a.none() = 1e-6, "residual"_a = nb::none(),
         "residual_output"_a = nb::none(), "weight_offset"_a.none() = 0.0,
         "fp8_output"_a = nb::none(), "scale"_a = nb::none(), "scale_output"_a = nb::none(),
         "scale_layout"_a.none() = "per_row", "power_of_two"_a.none() = false);
}

}  // namespace symmem::python
