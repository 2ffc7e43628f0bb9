#pragma once

#include <cstddef>
#include <span>

// The CPU's loops over a model's rows. They compute in float32, round once, and give the same bits
// at every level. As for a reduction, rows need only the alignment of an element, no byte beyond
// their columns is touched, and the floating-point mode must be the default.
namespace symmem::detail::simd {

using SourceList = std::span<const std::byte* const>;
using DestinationList = std::span<std::byte* const>;

/// The loops take this many columns at a time.
inline constexpr std::size_t kRowStep = 32;

/// Whether this core will write next where it now reads. If so it takes the lines from their last
/// writer, and saves a second trip for each.
enum class Lines : bool { shared, taken };

/// One row on its way through the norm. An absent operand is null.
struct NormRow {
  /// Added in order: rows of the loops' type, or of float32.
  SourceList sources;
  bool has_float_sources;
  /// How much of each source is ready to be read: this row, and any that follow it.
  std::size_t ready_columns;
  /// Whether it followed so on the row before, which has then fetched its start.
  bool is_on_its_way;
  Lines lines;
  std::size_t columns;
  /// Scratch for the columns, rounded up to kRowStep. Their order within a step is the loops' own.
  float* kept;
  const std::byte* residual;
  const std::byte* weight;
  bool has_float_weight;
  float weight_offset;
  std::byte* output;
  std::byte* residual_output;
  bool keeps_result;
};

/// For rows of one type.
struct RowLoops {
  /// Each destination gets the sources' sum, as float32.
  void (*sum_wide)(SourceList sources, DestinationList destinations, std::size_t columns);
  /// The destination gets `start` plus each source times its weight, in order.
  void (*sum_weighted)(SourceList sources, const float* weights, float start,
                       std::byte* destination, std::size_t columns);

  /// Keeps x, the sum of the sources and the residual, and gives the sum of its squares. Column c
  /// joins partial sum c % 32; then the upper half of those joins the lower, until one is left.
  float (*keep_sum)(const NormRow& row);
  /// Writes x, and y = x * factor * (weight + weight_offset). With `keeps_result`, keeps y. The
  /// factor must be zero or NaN unless x is finite.
  void (*write_norm)(const NormRow& row, float factor);
  /// Of kept columns, from a multiple of kRowStep to another or to the row's end. Ignores NaN.
  float (*largest_magnitude)(const float* kept, std::size_t columns);
  /// Writes such columns, times the factor, as float8_e4m3.
  void (*write_fp8)(const float* kept, float factor, std::byte* destination, std::size_t columns);
};

}  // namespace symmem::detail::simd
