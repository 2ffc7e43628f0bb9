#pragma once

#include <cstdint>

#include <symmem/array_ref.hpp>
#include <symmem/export.hpp>
#include <symmem/group.hpp>
#include <symmem/types.hpp>

namespace symmem {

/// Which values share a scale that is chosen for them, and where it goes.
enum class ScaleLayout : std::uint8_t {
  per_row,          ///< One for each row.
  groups_by_row,    ///< One for each 128 columns of a row: [rows, groups].
  groups_by_column  ///< The same as [groups, rows], where `rows` may be padded at the end.
};

/// `power_of_two` rounds a scale up, for GEMMs that keep only its exponent (UE8M0).
enum class ScaleRounding : std::uint8_t { none, power_of_two };

/// The operands of all_reduce_rms_norm besides its input and output. All are this rank's own, and
/// an empty one is absent. Those with a row per token have the input's type and count.
struct RmsNorm {
  /// One per column, which sets the length of a row: in the input's type, or float32.
  ConstArrayRef weight = {};
  float epsilon = 1e-6F;
  /// Added to each weight; 1 for Gemma.
  float weight_offset = 0;
  ConstArrayRef residual = {};
  /// Gets the sum with the residual, before it is normalised.
  ArrayRef residual_output = {};
  /// float8_e4m3, or its bytes as uint8. Gets the result divided by `scale`, saturated.
  ArrayRef fp8_output = {};
  /// One float32, in the memory of the group's device; 1 if absent.
  ConstArrayRef scale = {};
  /// float32, in place of `scale`. Gets scales that bring the largest magnitude of their values to
  /// 448, the largest float8_e4m3.
  ArrayRef scale_output = {};
  ScaleLayout scale_layout = ScaleLayout::per_row;
  ScaleRounding scale_rounding = ScaleRounding::none;
};

/// In one launch and in float32: x is the sum of all ranks' inputs, in rank order, plus the
/// residual, and each row of the output is x / sqrt(mean(x * x) + epsilon) * (weight +
/// weight_offset).
///
/// The type is float32, float16 or bfloat16. The output may be empty if there is an fp8 output, and
/// either output of that type may be the input or the residual. A row's bits depend on neither the
/// other rows nor the algorithm.
SYMMEM_API Algorithm all_reduce_rms_norm(const Group& group, ConstArrayRef input, ArrayRef output,
                                         const RmsNorm& norm, const Options& options = {});

}  // namespace symmem
