#include <symmem/norm.hpp>

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "exec/limits.hpp"
#include "group/collective_call.hpp"
#include "group/hosts/shards.hpp"
#include "operations/rms_norm/plan.hpp"
#include "protocol/float_pack.hpp"
#include "support/digest.hpp"
#include "support/float_mode.hpp"
#include "support/rounding.hpp"

namespace symmem {
namespace {

using namespace detail;

struct Named {
  Operand operand;
  const char* name;
};

/// An operand that is absent has a null address.
Named locate_optional(const CollectiveCall& call, const ConstArrayRef& array, DataType type,
                      std::size_t count, const char* name) {
  if (array.count == 0) return {{}, name};
  check_type(array.type, type, name);
  check_count(array.count, count, name);
  return {call.locate(array, name), name};
}

void check_settings(const ConstArrayRef& input, const RmsNorm& norm) {
  if (!is_model_float(input.type)) {
    reject("the input is ", to_string(input.type), "; use float32, float16 or bfloat16");
  }
  const std::size_t columns = norm.weight.count;
  if (columns == 0 || columns > kMostNormColumns) {
    reject("the weight has ", columns, " elements; use 1 to ", kMostNormColumns);
  }
  if (input.count % columns != 0) {
    reject("the input's ", input.count, " elements are not whole rows of the weight's ", columns);
  }
  if (!(norm.epsilon >= 0) || !std::isfinite(norm.epsilon + norm.weight_offset)) {
    reject("epsilon is ", norm.epsilon, " and weight_offset ", norm.weight_offset,
           "; use finite numbers, and no negative epsilon");
  }
}

/// How many scales there are to choose, and where they go.
void lay_out_scales(const RmsNorm& given, Norm& norm) {
  if (given.scale_output.count == 0) return;
  if (given.fp8_output.count == 0 || given.scale.count != 0) {
    reject(
        "a scale output takes the place of the scale of an fp8 output; pass fp8_output, and no "
        "scale");
  }
  if (given.scale_layout > ScaleLayout::groups_by_column ||
      given.scale_rounding > ScaleRounding::power_of_two) {
    reject("the scale layout or rounding is not one of their enumerators");
  }
  norm.rounds_scales = given.scale_rounding == ScaleRounding::power_of_two;
  norm.scaling = given.scale_layout == ScaleLayout::per_row ? Scaling::per_row : Scaling::per_group;
  if (norm.scaling == Scaling::per_group && norm.columns % kScaleGroup != 0) {
    reject("rows of ", norm.columns, " are not whole groups of ", kScaleGroup,
           "; use a scale for each row");
  }
  const std::size_t groups = norm.scaling == Scaling::per_row ? 1 : norm.columns / kScaleGroup;
  const bool by_column = given.scale_layout == ScaleLayout::groups_by_column;
  const std::size_t padded_rows = std::max(norm.rows, given.scale_output.count / groups);
  check_count(given.scale_output.count, groups * (by_column ? padded_rows : norm.rows),
              "scale output");
  norm.scale_row_step = by_column ? 1 : groups;
  norm.scale_group_step = by_column ? padded_rows : 1;
}

/// The sums stay in float32, and each rank then norms them alone, as many rows at a time as fit the
/// scratch. Those take too few rounds for any result to arrive while inputs are still staged there.
[[gnu::cold]] Algorithm norm_across_hosts(CollectiveCall& call, const ConstArrayRef& input,
                                          std::byte* output, const Norm& whole) {
  const Hosts& hosts = *call.group().hosts;
  std::byte* sums = hosts.area(call.group().rank, call.options().lane, Area::staged, 0);
  const auto small =
      small_reduction(hosts, input, {sums, input.count, DataType::float32}, ReduceOp::sum);
  const auto norm_rows = [&](HostsCall& steps) {
    const std::size_t most_rows = 2 * hosts.area_bytes / sizeof(float) / whole.columns;
    for (std::size_t first = 0; first < whole.rows; first += most_rows) {
      const auto part_of = [&](auto* array, std::size_t element_bytes) {
        return array == nullptr ? nullptr : array + first * whole.columns * element_bytes;
      };
      const std::size_t size = size_of(input.type);
      Norm norm = whole;
      norm.rows = std::min(most_rows, whole.rows - first);
      norm.residual = part_of(whole.residual, size);
      norm.residual_output = part_of(whole.residual_output, size);
      norm.fp8_output = part_of(whole.fp8_output, 1);
      norm.scales += first * whole.scale_row_step;
      const std::size_t count = norm.rows * whole.columns;
      if (!small) {
        ShardTable::of_reduction(
            steps.topology(),
            {part_of(static_cast<const std::byte*>(input.data), size), count, input.type},
            {sums, count, DataType::float32}, ReduceOp::sum)
            .move(steps);
      }
      call.work.input = sums;
      call.work.output = part_of(output, size);
      call.work.type = input.type;
      call.work.op = ReduceOp::sum;
      call.work.set(norm);
      call.launch_unsigned(
          plan_norm_of_sums(call.geometry(), norm.rows, whole.columns, call.options()));
    }
  };
  return call.across_hosts(
      {.type = input.type, .count = input.count, .shape = digest_of(1, whole.columns)}, norm_rows,
      small ? &*small : nullptr);
}

}  // namespace

Algorithm all_reduce_rms_norm(const Group& group, ConstArrayRef input, ArrayRef output,
                              const RmsNorm& norm, const Options& options) {
  const auto body = [&](CollectiveCall& call) {
    const DefaultFloatMode float_mode;  // The protocol's constants are rounded here.
    const Named from{call.locate(input, "input"), "input"};
    check_settings(input, norm);
    const DataType type = input.type;
    const std::size_t count = input.count;
    const std::size_t columns = norm.weight.count;
    const bool has_float_weight = norm.weight.type == DataType::float32;
    const Named weight = locate_optional(
        call, norm.weight, has_float_weight ? DataType::float32 : type, columns, "weight");
    const Named scale = locate_optional(call, norm.scale, DataType::float32, 1, "scale");
    const Named residual = locate_optional(call, norm.residual, type, count, "residual");
    const Named to = locate_optional(call, output, type, count, "output");
    const Named sums = locate_optional(call, norm.residual_output, type, count, "residual output");
    const bool as_bytes = norm.fp8_output.type == DataType::uint8;
    const Named fp8 =
        locate_optional(call, norm.fp8_output, as_bytes ? DataType::uint8 : DataType::float8_e4m3,
                        count, "fp8 output");
    const Named scales = locate_optional(call, norm.scale_output, DataType::float32,
                                         norm.scale_output.count, "scale output");
    if (norm.fp8_output.count == 0) check_count(output.count, count, "output");

    for (const Named& written : {to, sums, fp8}) {
      for (const Named& read : {from, residual}) {
        check_same_or_apart(read.operand, read.name, written.operand, written.name);
      }
      for (const Named& read : {weight, scale}) {
        check_apart(read.operand, read.name, written.operand, written.name);
      }
    }
    check_apart(to.operand, to.name, sums.operand, sums.name);
    for (const Named& other : {to, sums}) {
      check_apart(other.operand, other.name, fp8.operand, fp8.name);
    }

    for (const Named& other : {from, weight, residual, to, sums, fp8}) {
      check_apart(other.operand, other.name, scales.operand, scales.name);
    }

    const std::byte* data = from.operand.data;
    Norm work{
        .weight = weight.operand.data,
        .residual = residual.operand.data,
        .residual_output = sums.operand.data,
        .fp8_output = fp8.operand.data,
        .scales = reinterpret_cast<float*>((norm.scale.count != 0 ? scale : scales).operand.data),
        .rows = count / columns,
        .columns = static_cast<std::uint32_t>(columns),
        .epsilon = norm.epsilon,
        .weight_offset = norm.weight_offset,
        .per_column = 1.0F / static_cast<float>(columns),
        .has_float_weight = has_float_weight,
        .overwrites_input = count != 0 && (to.operand.data == data || sums.operand.data == data),
        .is_simple = columns % FloatPack::kSize == 0 && columns / FloatPack::kSize <= kRowThreads};
    for (const Named& array : {from, weight, residual, to, sums, fp8}) {
      work.is_simple &= reinterpret_cast<std::uintptr_t>(array.operand.data) % sizeof(Packet) == 0;
    }
    if (count != 0) lay_out_scales(norm, work);
    if (call.spans_hosts()) return norm_across_hosts(call, input, to.operand.data, work);

    const auto [plan, rows_per_round] =
        plan_norm(call.geometry(), from.operand.is_symmetric, work, size_of(type), options);
    work.rows_per_round = rows_per_round;
    call.work.input = data;
    call.work.output = to.operand.data;
    call.work.bytes = from.operand.bytes;
    call.work.route = Route::among_all(from.operand.bytes, work.overwrites_input);
    call.work.set(work);
    return call.launch(
        {.type = type,
         .count = count,
         .shape = digest_of(1, columns),
         .overwrites_input = work.overwrites_input && plan.algorithm == Algorithm::one_shot,
         .input = from.operand.location},
        plan);
  };
  return CollectiveCall::run(group, Operation::all_reduce_rms_norm, options, body);
}

}  // namespace symmem
