#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "exec/cpu/simd/row_loops.hpp"
#include "operations/rms_norm/rows.hpp"

// The epilogue on the CPU, where a block is one thread and hands whole rows to the SIMD loops.
namespace symmem::detail {

/// Writes the kept results of a row as fp8.
inline void quantize_row(const simd::RowLoops& loops, const Norm& norm, std::size_t row,
                         const float* kept) {
  const std::uint32_t width = norm.scaling == Scaling::per_group ? kScaleGroup : norm.columns;
  for (std::uint32_t first = 0; first < norm.columns; first += width) {
    float scale = 1;
    if (norm.scaling != Scaling::given) {
      scale = choose_scale(norm, loops.largest_magnitude(kept + first, width));
      norm.scales[row * norm.scale_row_step + first / width * norm.scale_group_step] = scale;
    } else if (norm.scales != nullptr) {
      scale = *norm.scales;
    }
    loops.write_fp8(kept + first, 1 / scale, norm.fp8_output + row * norm.columns + first, width);
  }
}

template <class U, class Rows, class Source, class MayWrite>
bool normalize_in_loops(const Rows& rows, std::size_t row, Source source, int sources,
                        MayWrite may_write, const RowRun& run) {
  static_assert(kLinePair % (simd::kRowStep * sizeof(float)) == 0, "a kept row is whole steps");
  const Norm& norm = rows.norm;
  const simd::RowLoops& loops = rows.machine.row_loops();
  std::array<const std::byte*, kMaxRanks> addresses;
  for (int index = 0; index < sources; ++index) addresses[index] = source(index);
  const auto row_in = [&](auto* operand) {
    return operand == nullptr ? nullptr : operand + rows.offset_of(row);
  };
  const simd::NormRow work{.sources = {addresses.data(), static_cast<std::size_t>(sources)},
                           .has_float_sources = !std::is_same_v<U, typename Rows::T>,
                           .ready_columns = (run.end - row) * norm.columns,
                           .is_on_its_way = row != run.first,
                           .lines = run.is_rewritten ? simd::Lines::taken : simd::Lines::shared,
                           .columns = norm.columns,
                           .kept = reinterpret_cast<float*>(rows.kept_row()),
                           .residual = row_in(norm.residual),
                           .weight = norm.weight,
                           .has_float_weight = norm.has_float_weight,
                           .weight_offset = norm.weight_offset,
                           .output = row_in(rows.call.output),
                           .residual_output = row_in(norm.residual_output),
                           .keeps_result = norm.fp8_output != nullptr};
  const float squares = loops.keep_sum(work);
  if (!may_write()) return false;
  loops.write_norm(work, 1 / std::sqrt(squares * norm.per_column + norm.epsilon));
  if (work.keeps_result) quantize_row(loops, norm, row, work.kept);
  return true;
}

}  // namespace symmem::detail
