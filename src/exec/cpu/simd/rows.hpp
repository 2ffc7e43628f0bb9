#pragma once

#include <array>
#include <type_traits>

#include "exec/cpu/simd/row_loops.hpp"
#include "exec/cpu/simd/row_steps.hpp"

// The RowLoops. Each is flattened and copies its arguments, so that all stays in registers although
// a store of bytes may alias anything.
namespace symmem::detail::simd {
namespace {

/// Most of the sources lie in other cores' caches, and the arithmetic fills the CPU's window.
constexpr std::size_t kRowLookAhead = 1024;

enum class Cache : std::uint8_t { second = 2, first = 3 };

/// `kBytes` at that offset of each source, unless it is past `end`. Unless it is inlined early, g++
/// takes it for a function without effect, and drops the call.
template <Cache kCache, std::size_t kBytes, class Sources>
[[gnu::always_inline]] inline void fetch(const Sources& sources, std::size_t offset,
                                         std::size_t end) {
  if (offset >= end) return;
  for (const std::byte* source : sources) {
    for (std::size_t at = 0; at < kBytes; at += kLineBytes) {
      __builtin_prefetch(source + offset + at, 0, static_cast<int>(kCache));
    }
  }
}

/// A row arrives no faster than the norm's two passes run. So each pass fetches half a row, from
/// `start` on, and the transfer never pauses.
template <class U, class Sources>
[[gnu::always_inline]] inline void fetch_half_a_row(const Sources& sources, std::size_t column,
                                                    std::size_t start, std::size_t end) {
  if (column % (2 * kRowStep) != 0) return;
  fetch<Cache::second, kRowStep * sizeof(U)>(sources,
                                             (start + column / 2) * sizeof(U) + kRowLookAhead, end);
}

template <class U, class Step, class Sources>
Floats sum_of(const Step& step, const Sources& sources, std::size_t ready_bytes) {
  fetch<Cache::first, kRowStep * sizeof(U)>(sources, step.first * sizeof(U) + kRowLookAhead,
                                            ready_bytes);
  Floats sum = step.template read<U>(sources[0]);
  for (std::size_t i = 1; i < sources.size(); ++i) sum = sum + step.template read<U>(sources[i]);
  return sum;
}

template <class T>
[[gnu::flatten]] void sum_wide(SourceList sources, DestinationList destinations,
                               std::size_t columns) {
  for_each_step<T>(columns, [&](auto step) {
    const Floats sum = sum_of<T>(step, sources, columns * sizeof(T));
    for (std::byte* to : destinations) step.template write<float, Nans::kept>(to, sum);
  });
}

template <class T>
[[gnu::flatten]] void sum_weighted(SourceList sources, const float* weights, float start,
                                   std::byte* destination, std::size_t columns) {
  for_each_step<T>(columns, [&](auto step) {
    fetch<Cache::first, kRowStep * sizeof(T)>(sources, step.first * sizeof(T) + kRowLookAhead,
                                              columns * sizeof(T));
    Floats sum = Floats::all(start);
    for (std::size_t i = 0; i < sources.size(); ++i) sum = sum + step.read(sources[i]) * weights[i];
    step.write(destination, sum);
  });
}

template <class T, class U, class Sources>
[[gnu::flatten, gnu::noinline]] float keep_sum_of(const NormRow row, const Sources sources) {
  Floats squares{};
  for_each_step<T>(row.columns, [&](auto step) {
    fetch_half_a_row<U>(sources, step.first, row.columns / 2, row.ready_bytes);
    Floats x = sum_of<U>(step, sources, row.ready_bytes);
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

/// `kIsUsual` stands for a layer's usual call. Without branches, the constants stay in registers.
template <class T, bool kIsUsual>
[[gnu::flatten, gnu::noinline]] void write_norm_of(const NormRow row, float factor) {
  const Floats offset = Floats::all(row.weight_offset);
  for_each_step<T>(row.columns, [&](auto step) {
    if (row.has_float_sources) {
      fetch_half_a_row<float>(row.sources, step.first, row.columns, row.ready_bytes);
    } else {
      fetch_half_a_row<T>(row.sources, step.first, row.columns, row.ready_bytes);
    }
    const Floats x = Floats::load_kept(row.kept + step.first);
    const Floats weight = !kIsUsual && row.has_float_weight ? step.template read<float>(row.weight)
                                                            : step.read(row.weight);
    const Floats y = x * factor * (weight + offset);
    if (kIsUsual || row.residual_output != nullptr) step.write(row.residual_output, x);
    if (kIsUsual || row.output != nullptr) step.write(row.output, y);
    if (!kIsUsual && row.keeps_result) y.keep(row.kept + step.first);
  });
}

template <class T>
void write_norm(const NormRow& row, float factor) {
  const bool is_usual = row.output != nullptr && row.residual_output != nullptr &&
                        !row.keeps_result && (std::is_same_v<T, float> || !row.has_float_weight);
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
  for_each_step<T>(columns, [&](auto step) {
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
