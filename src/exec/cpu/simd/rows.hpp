#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "exec/cpu/simd/row_loops.hpp"
#include "exec/cpu/simd/row_steps.hpp"

// The RowLoops. Each is flattened and copies its arguments, so that all stays in registers although
// a store of bytes may alias anything.
namespace symmem::detail::simd {
namespace {

/// Most of the sources lie in other cores' caches, and the arithmetic fills the CPU's window.
constexpr std::size_t kColumnsAhead = 512;

enum class Fetch : std::uint8_t { soon, later, for_writing };

/// That many columns of each row of U.
template <class U, std::size_t kColumns, Fetch kHow, class Rows>
void fetch(const Rows& rows, std::size_t column) {
  for (const std::byte* row : rows) {
    unroll<kColumns * sizeof(U) / kLineBytes>([&](std::size_t i) {
      const std::byte* line = row + column * sizeof(U) + i * kLineBytes;
      if constexpr (kHow == Fetch::for_writing) {
        prefetch_for_writing(line);
      } else {
        __builtin_prefetch(line, 0, kHow == Fetch::soon ? 3 : 2);
        asm volatile("");  // g++ would drop the calls of a function that only prefetches.
      }
    });
  }
}

/// A row takes about as long to arrive as the norm's two passes to run. So for each stretch, a pass
/// fetches half of one: the first pass the row's second half, and the second the next row's first.
template <class T, class U, class Sources>
void fetch_half_a_stretch(const NormRow& row, const Sources& sources, std::size_t column) {
  constexpr std::size_t kHalf = kRowStretch / 2;
  if (column >= row.ready_columns) return;
  if (row.lines == Lines::taken) {
    fetch<U, kHalf, Fetch::for_writing>(sources, column);
  } else {
    fetch<U, kHalf, Fetch::later>(sources, column);
  }
  if (row.residual != nullptr) fetch<T, kHalf, Fetch::later>(std::array{row.residual}, column);
}

template <class U, class Step, class Sources>
Floats sum_of(const Step& step, const Sources& sources) {
  Floats sum = step.template read<U>(sources[0]);
  for (std::size_t i = 1; i < sources.size(); ++i) sum = sum + step.template read<U>(sources[i]);
  return sum;
}

/// For a single pass, keeps `fetch_stretch(column)` ahead of the steps.
template <class T, class FetchStretch, class Visit>
void stream_steps(std::size_t columns, FetchStretch fetch_stretch, Visit visit) {
  for (std::size_t at = 0; at < kColumnsAhead && at < columns; at += kRowStretch) fetch_stretch(at);
  const auto fetch_ahead = [&](std::size_t column) {
    if (column + kColumnsAhead < columns) fetch_stretch(column + kColumnsAhead);
  };
  for_each_step<T>(columns, fetch_ahead, visit);
}

template <class T>
[[gnu::flatten]] void sum_wide(SourceList sources, DestinationList destinations,
                               std::size_t columns) {
  const auto fetch_stretch = [&](std::size_t column) {
    fetch<T, kRowStretch, Fetch::soon>(sources, column);
    fetch<float, kRowStretch, Fetch::for_writing>(destinations, column);
  };
  stream_steps<T>(columns, fetch_stretch, [&](auto step) {
    const Floats sum = sum_of<T>(step, sources);
    for (std::byte* to : destinations) step.template write<float, Nans::kept>(to, sum);
  });
}

template <class T>
[[gnu::flatten]] void sum_weighted(SourceList sources, const float* weights, float start,
                                   std::byte* destination, std::size_t columns) {
  const auto fetch_stretch = [&](std::size_t column) {
    fetch<T, kRowStretch, Fetch::soon>(sources, column);
    fetch<T, kRowStretch, Fetch::for_writing>(std::array{destination}, column);
  };
  stream_steps<T>(columns, fetch_stretch, [&](auto step) {
    Floats sum = Floats::all(start);
    for (std::size_t i = 0; i < sources.size(); ++i) sum = sum + step.read(sources[i]) * weights[i];
    step.write(destination, sum);
  });
}

template <class T, class U, class Sources>
[[gnu::flatten, gnu::noinline]] float keep_sum_of(const NormRow row, const Sources sources) {
  const std::size_t lead = row.columns / 2 + kColumnsAhead;
  for (std::size_t at = 0; !row.is_on_its_way && at < lead; at += kRowStretch / 2) {
    fetch_half_a_stretch<T, U>(row, sources, at);
  }
  const auto fetch_ahead = [&](std::size_t column) {
    fetch_half_a_stretch<T, U>(row, sources, lead + column / 2);
  };
  Floats squares{};
  for_each_step<T>(row.columns, fetch_ahead, [&](auto step) {
    Floats x = sum_of<U>(step, sources);
    if (row.residual != nullptr) x = x + step.read(row.residual);
    x.keep(row.kept + step.first);
    squares = squares + x * x;
  });
  float sums[kRowStep];
  Step<T, true>{0, kRowStep}.template write<float, Nans::kept>(reinterpret_cast<std::byte*>(sums),
                                                               squares);
  for (std::size_t half = kRowStep / 2; half != 0; half /= 2) {
    for (std::size_t i = 0; i < half; ++i) sums[i] += sums[i + half];
  }
  return sums[0];
}

template <class T>
float keep_sum(const NormRow& row) {
  if (row.has_float_sources) return keep_sum_of<T, float>(row, row.sources);
  if (row.sources.size() != 2) return keep_sum_of<T, T>(row, row.sources);
  return keep_sum_of<T, T>(row, std::array{row.sources[0], row.sources[1]});
}

/// `kIsUsual` stands for a layer's usual call on finite values. The arithmetic bounds it, so it
/// leaves out all that it can. Only a weight that is not finite can then make a NaN.
template <class T, bool kIsUsual>
[[gnu::flatten, gnu::noinline]] void write_norm_of(const NormRow row, float factor) {
  constexpr Nans kNans = kIsUsual ? Nans::kept : Nans::canonical;
  const auto fetch_ahead = [&](std::size_t column) {
    const std::size_t ahead = row.columns + kColumnsAhead + column / 2;
    if (row.has_float_sources) return fetch_half_a_stretch<T, float>(row, row.sources, ahead);
    fetch_half_a_stretch<T, T>(row, row.sources, ahead);
  };
  for_each_step<T>(row.columns, fetch_ahead, [&](auto step) {
    const Floats x = Floats::load_kept(row.kept + step.first);
    Floats weight = !kIsUsual && row.has_float_weight ? step.template read<float>(row.weight)
                                                      : step.read(row.weight);
    if (!kIsUsual && row.weight_offset != 0) weight = weight + Floats::all(row.weight_offset);
    const Floats y = x * factor * weight;
    if (kIsUsual || row.residual_output != nullptr) {
      step.template write<T, kNans>(row.residual_output, x);
    }
    if (kIsUsual || row.output != nullptr) step.template write<T, kNans>(row.output, y);
    if (!kIsUsual && row.keeps_result) y.keep(row.kept + step.first);
  });
}

template <class T>
void write_norm(const NormRow& row, float factor) {
  const bool is_finite = factor > 0 && factor <= std::numeric_limits<float>::max();
  const bool is_usual = is_finite && row.output != nullptr && row.residual_output != nullptr &&
                        !row.keeps_result && row.weight_offset == 0 &&
                        (std::is_same_v<T, float> || !row.has_float_weight);
  is_usual ? write_norm_of<T, true>(row, factor) : write_norm_of<T, false>(row, factor);
}

/// The columns that pad the last step are zero, or NaN.
[[gnu::flatten]] inline float largest_magnitude(const float* kept, std::size_t columns) {
  const auto larger = [](auto known, auto value) { return value > known ? value : known; };
  Floats largest{};
  for (std::size_t first = 0; first < columns; first += kRowStep) {
    const Floats values = Floats::load_kept(kept + first);
    largest = Floats::of([&](std::size_t i) {
      return larger(largest.parts[i],
                    cast_to<float>(cast_to<std::uint32_t>(values.parts[i]) & 0x7FFFFFFF));
    });
  }
  Vector<float> lanes = largest.parts[0];
  unroll<kStepVectors>([&](std::size_t i) { lanes = larger(lanes, largest.parts[i]); });
  // Each round halves the number of different lanes.
  for (std::size_t left = kVectorBytes / sizeof(float); left > 1; left /= 2) {
    lanes = larger(alternate<0>(lanes, lanes), alternate<1>(lanes, lanes));
  }
  return lanes[0];
}

template <class T>
[[gnu::flatten]] void write_fp8(const float* kept, float factor, std::byte* destination,
                                std::size_t columns) {
  const auto fetch_nothing = [](std::size_t) {};
  for_each_step<T>(columns, fetch_nothing, [&](auto step) {
    step.template write<Float8E4M3>(destination, Floats::load_kept(kept + step.first) * factor);
  });
}

template <class T>
constexpr RowLoops row_loops() {
  return {sum_wide<T>,   sum_weighted<T>,   keep_sum<T>,
          write_norm<T>, largest_magnitude, write_fp8<T>};
}

}  // namespace
}  // namespace symmem::detail::simd
