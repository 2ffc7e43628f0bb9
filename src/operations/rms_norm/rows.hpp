#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "protocol/call.hpp"
#include "protocol/float_pack.hpp"

// The epilogue: the residual, the RMS norm and fp8, on a row of float32 sums. A block, or
// Call::parts of them as one, takes whole rows.
namespace symmem::detail {

/// How the fp8 output is scaled: by Norm::scales[0], or by scales that are chosen and put there.
enum class Scaling : std::uint8_t { given, per_row, per_group };
inline constexpr std::uint32_t kScaleGroup = 128;

/// See RmsNorm. An absent operand is null.
struct Norm {
  const std::byte* weight;
  const std::byte* residual;
  std::byte* residual_output;
  std::byte* fp8_output;
  float* scales;
  std::size_t rows;
  /// From one row's scale to the next row's, and from one group's to the next group's.
  std::size_t scale_row_step = 0;
  std::size_t scale_group_step = 0;
  std::uint32_t columns;
  /// What a block sums between two barriers. The same on all ranks.
  std::uint32_t rows_per_round = 1;
  float epsilon;
  float weight_offset;
  /// 1 / columns.
  float per_column;
  Scaling scaling = Scaling::given;
  bool rounds_scales = false;
  bool has_float_weight;
  bool overwrites_input;
  /// Whether rows are whole, aligned packs, no more than kRowThreads.
  bool is_simple;
};

/// A row of float32, padded to whole lines.
SYMMEM_INLINE std::size_t wide_row_bytes(std::size_t columns) {
  return (columns * sizeof(float) + kLinePair - 1) / kLinePair * kLinePair;
}

inline constexpr int kAnyPacks = 0;

/// The scale for values whose largest magnitude is that. The floors, for zeros, are vLLM's.
SYMMEM_INLINE float choose_scale(const Norm& norm, float largest) {
  constexpr float kLargestFp8 = 448;
  const float scale = norm.scaling == Scaling::per_row
                          ? fmaxf(largest / kLargestFp8, 1 / (kLargestFp8 * 512))
                          : fmaxf(largest, 1e-10F) / kLargestFp8;
  if (!norm.rounds_scales) return scale;
  return bits_as<float>((bits_as<std::uint32_t>(scale) + 0x7FFFFF) & 0x7F800000);
}

/// Rows that a block normalises one after another, and whose sources follow each other too.
struct RowRun {
  std::size_t first;
  std::size_t end;
  /// Whether the block will be the next to write where they lie.
  bool is_rewritten = false;
};

template <class M>
concept HasRowLoops = requires(const M machine) {
  machine.row_loops();
};

/// For such a machine; see cpu_rows.hpp.
template <class U, class Rows, class Source, class MayWrite>
bool normalize_in_loops(const Rows& rows, std::size_t row, Source source, int sources,
                        MayWrite may_write, const RowRun& run);

/// Unless kPacks is kAnyPacks, a thread has at most so many packs of a row, whole and aligned: one
/// in a block that is one of several parts, else two. The arithmetic is the same, in far fewer
/// instructions.
template <class Type, class M, int kPacks>
struct RowNormalizer {
  using T = Type;
  static constexpr bool kSimple = kPacks != kAnyPacks;

  const M& machine;
  const Call& call;
  const Norm& norm = call.as<Norm>();

  /// The packs that a thread holds in registers.
  static constexpr int kHeld = kSimple ? kPacks : 1;

  /// With several parts it is the block's only row.
  std::uint32_t first_row = machine.block() >> call.part_shift;
  std::uint32_t first_column =
      ((machine.block() - (first_row << call.part_shift)) * machine.workers() + machine.thread()) *
      FloatPack::kSize;

  [[nodiscard]] SYMMEM_INLINE std::uint32_t column_of(int index) const {
    return first_column + index * (machine.workers() * FloatPack::kSize << call.part_shift);
  }
  [[nodiscard]] SYMMEM_INLINE bool has_pack(int index) const {
    return column_of(index) < norm.columns;
  }

  /// Calls `visit(column, index)` for this thread's packs.
  template <class Visit>
  SYMMEM_INLINE void for_each_pack(Visit visit) const {
    if constexpr (kSimple) {
      for_each_held([&](std::uint32_t column, int index) {
        if (has_pack(index)) visit(column, index);
      });
    } else {
      SYMMEM_NO_UNROLL
      for (int index = 0; has_pack(index); ++index) visit(column_of(index), index);
    }
  }

  /// The same, but the simple form also visits the packs that this thread lacks. A load in a branch
  /// is waited for at the branch's end, so such code has none.
  template <class Visit>
  SYMMEM_INLINE void for_each_held(Visit visit) const {
    if constexpr (kSimple) {
      visit(column_of(0), 0);
      if constexpr (kPacks == 2) visit(column_of(1), 1);
    } else {
      for_each_pack(visit);
    }
  }

  [[nodiscard]] SYMMEM_INLINE std::size_t offset_of(std::size_t row) const {
    return row * norm.columns * sizeof(T);
  }

  [[nodiscard]] SYMMEM_INLINE std::byte* kept_row() const {
    return call.lane + call.layout.staging + machine.block() * wide_row_bytes(norm.columns);
  }

  /// Anything at all for a pack that is past the row's end, or not wanted.
  template <class U = T>
  [[nodiscard]] SYMMEM_INLINE Words<sizeof(U)> load(const std::byte* row, std::uint32_t column,
                                                    bool is_wanted = true) const {
    if constexpr (kSimple) {
      return machine.template load_if<sizeof(U)>(is_wanted & (column < norm.columns), row,
                                                 column * sizeof(U));
    } else {
      if (!is_wanted) return {};
      return machine.template load<sizeof(U)>(row + column * sizeof(U),
                                              (norm.columns - column) * sizeof(U));
    }
  }

  /// Brings rows of an operand, which may be absent, into the GPU's cache.
  SYMMEM_INLINE void prefetch(const std::byte* operand, std::size_t first,
                              std::uint32_t count) const {
    if constexpr (kSimple) {
      if (operand == nullptr) return;
      const auto bytes = static_cast<std::uint32_t>(offset_of(count));
      SYMMEM_NO_UNROLL
      for (std::uint32_t line = machine.thread(); line * kLinePair < bytes;
           line += machine.threads()) {
        machine.prefetch_to_l2(operand + offset_of(first) + line * kLinePair);
      }
    }
  }

  /// What a sum starts from: adding to it changes no value, not even a zero's sign.
  static SYMMEM_INLINE FloatPack nothing() {
    return FloatPack::of([](auto) { return -0.0F; });
  }

  /// For a row whose sums are those of the rows of U at `source(0)` to `source(sources - 1)`.
  template <class U, class Source, class MayWrite>
  SYMMEM_INLINE bool normalize_sum(std::size_t row, Source source, int sources, MayWrite may_write,
                                   [[maybe_unused]] const RowRun& run) const {
    if constexpr (HasRowLoops<M>) {
      return normalize_in_loops<U>(*this, row, source, sources, may_write, run);
    } else {
      const Operands operands = load_operands(row);
      FloatPack sums[kHeld];
      if constexpr (kSimple) sum_packs<U>(source, sources, first_column, sums);
      const auto sum_at = [&](std::uint32_t column, int index, FloatPack& sum) {
        if constexpr (!kSimple) sum_packs<U>(source, sources, column, sums);
        sum = sums[index % kHeld];
        return true;
      };
      return normalize(row, operands, sum_at, may_write);
    }
  }

  /// This thread's packs of the residual and the weight.
  struct Operands {
    Words<sizeof(T)> residuals[kHeld];
    Words<sizeof(float)> weights[kHeld];
  };

  /// Early, so that they are on their way while the sums are. Only the simple form does.
  [[nodiscard]] SYMMEM_INLINE Operands load_operands(std::size_t row) const {
    Operands operands{};
    if constexpr (kSimple) {
      for_each_held([&](std::uint32_t column, int index) {
        operands.residuals[index] = load_residual(row, column);
        operands.weights[index] = load_weight(column);
      });
    }
    return operands;
  }

  /// `sum_at(column, index, sum)` adds the ranks' values, or gives false; see for_each_held(). The
  /// block calls `may_write()` between its last read and its first write, so outputs can be the
  /// inputs. Even a part that has failed calls this.
  template <class SumAt, class MayWrite>
  SYMMEM_INLINE bool normalize(std::size_t row, const Operands& operands, SumAt sum_at,
                               MayWrite may_write) const {
    // Packs that are not held go to the block's row of scratch.
    auto* kept = reinterpret_cast<FloatPack*>(kept_row());
    FloatPack held[kHeld] = {};
    bool has_sums = true;
    const auto take = [&](std::uint32_t column, int index) {
      FloatPack x = nothing();
      has_sums = has_sums && sum_at(column, index, x);
      return x;
    };
    if constexpr (kSimple) {
      for_each_held([&](std::uint32_t column, int index) { held[index] = take(column, index); });
    }
    float lower = 0;
    float upper = 0;
    for_each_held([&](std::uint32_t column, int index) {
      const auto residual =
          kSimple ? operands.residuals[index % kHeld] : load_residual(row, column);
      FloatPack x = kSimple ? held[index % kHeld] : take(column, index);
      // Without a word from every peer, one may still be reading the scratch for its last call.
      if (!kSimple && !has_sums) return;
      if (norm.residual != nullptr) x = x + FloatPack::from<T>(residual);
      const float squares = has_pack(index) ? (x * x).total() : 0;
      if (index % 2 != 0 && parts() == 1) {
        upper += squares;
      } else {
        lower += squares;
      }
      if (index < kHeld) {
        held[index % kHeld] = x;
      } else {
        kept[column / FloatPack::kSize] = x;
      }
    });
    // The simple form has made its last read, and listeners can leave once it has asked.
    const bool has_leave = kSimple && may_write();
    const float squares = machine.across_row(
        lower, upper, [](float a, float b) { return a + b; }, 0, parts());
    const float factor = 1.0F / sqrtf(squares * norm.per_column + norm.epsilon);
    const auto x_at = [&](std::uint32_t column, int index) {
      FloatPack x = held[index % kHeld];
      if (index >= kHeld) x = kept[column / FloatPack::kSize];
      return x;
    };
    const auto y_at = [&](std::uint32_t column, int index) {
      return x_at(column, index) * factor *
             weight_of(kSimple ? operands.weights[index % kHeld] : load_weight(column));
    };

    float largest = 0;
    if (norm.scaling == Scaling::per_row) [[unlikely]] {
      for_each_pack([&](std::uint32_t column, int index) {
        if (has_sums) largest = fmaxf(largest, y_at(column, index).largest_magnitude());
      });
      largest = machine.across_row(largest, 0, Larger{}, 1, parts());
    }
    if (kSimple ? !has_leave : !may_write()) return false;

    for_each_pack([&](std::uint32_t column, int index) {
      const FloatPack y = y_at(column, index);
      if (call.output != nullptr) store<T>(call.output + offset_of(row), column, y);
      if (norm.residual_output != nullptr) {
        store<T>(norm.residual_output + offset_of(row), column, x_at(column, index));
      }
      if (norm.fp8_output == nullptr) [[likely]] {
        return;
      }
      if (norm.scaling == Scaling::per_group)
        largest = largest_in_group(column, index, largest, y_at);
      store<Float8E4M3>(norm.fp8_output + row * norm.columns, column,
                        y * (1.0F / scale_at(row, column, largest)));
    });
    return true;
  }

 private:
  [[nodiscard]] SYMMEM_INLINE unsigned parts() const { return 1U << call.part_shift; }

  /// The held packs from `column` on. Their loads are in flight together.
  template <class U, class Source>
  SYMMEM_INLINE void sum_packs(Source source, int sources, std::uint32_t column,
                               FloatPack (&sums)[kHeld]) const {
    constexpr int kBatch = kSimple && sizeof(U) > sizeof(T) ? 1 : 8 / sizeof(U);
    SYMMEM_UNROLL
    for (FloatPack& sum : sums) sum = nothing();
    int first = 0;
    SYMMEM_NO_UNROLL
    do {
      Words<sizeof(U)> loaded[kBatch][kHeld];
      SYMMEM_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const bool exists = first + i < sources;
        const std::byte* from = source(exists ? first + i : first);
        SYMMEM_UNROLL
        for (int pack = 0; pack < kHeld; ++pack) {
          loaded[i][pack] = load<U>(from, column + (column_of(pack) - first_column), exists);
        }
      }
      SYMMEM_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (first + i >= sources) break;
        SYMMEM_UNROLL
        for (int pack = 0; pack < kHeld; ++pack) {
          sums[pack] = sums[pack] + FloatPack::from<U>(loaded[i][pack]);
        }
      }
      first += kBatch;
    } while (first < sources);
  }

  struct Larger {
    SYMMEM_INLINE float operator()(float a, float b) const { return fmaxf(a, b); }
  };

  template <class U>
  SYMMEM_INLINE void store(std::byte* row, std::uint32_t column, const FloatPack& pack) const {
    machine.template store<sizeof(U), kSimple>(row + column * sizeof(U), pack.to<U>(),
                                               (norm.columns - column) * sizeof(U));
  }

  [[nodiscard]] SYMMEM_INLINE Words<sizeof(T)> load_residual(std::size_t row,
                                                             std::uint32_t column) const {
    const bool exists = norm.residual != nullptr;
    return load(norm.residual + (exists ? offset_of(row) : 0), column, exists);
  }

  /// As it is stored: a conversion would wait for the load.
  [[nodiscard]] SYMMEM_INLINE Words<sizeof(float)> load_weight(std::uint32_t column) const {
    if constexpr (kSimple && sizeof(T) == 2) {
      const std::uint32_t at = column * (norm.has_float_weight ? sizeof(float) : sizeof(T));
      const bool exists = column < norm.columns;
      const Words<2> halves[] = {machine.template load_if<2>(exists, norm.weight, at),
                                 machine.template load_if<2>(exists & norm.has_float_weight,
                                                             norm.weight, at + sizeof(Words<2>))};
      return bits_as<Words<sizeof(float)>>(halves);
    }
    if (sizeof(T) == sizeof(float) || norm.has_float_weight)
      return load<float>(norm.weight, column);
    const Words<sizeof(T)> narrow_weight = load(norm.weight, column);
    Words<sizeof(float)> words{};
    memcpy(&words, &narrow_weight, sizeof(narrow_weight));
    return words;
  }

  [[nodiscard]] SYMMEM_INLINE FloatPack weight_of(const Words<sizeof(float)>& words) const {
    Words<sizeof(T)> narrow_weight;
    memcpy(&narrow_weight, &words, sizeof(narrow_weight));
    const FloatPack weight =
        norm.has_float_weight ? FloatPack::from<float>(words) : FloatPack::from<T>(narrow_weight);
    return weight + FloatPack::of([&](auto) { return norm.weight_offset; });
  }

  /// A group's packs are with neighbours in a warp, or else one thread has all of them in turn, and
  /// `so_far` is what it found at the pack before.
  template <class YAt>
  SYMMEM_INLINE float largest_in_group(std::uint32_t column, int index, float so_far,
                                       YAt y_at) const {
    if constexpr (M::kWarp > 1) {
      return machine.template across_neighbours<kScaleGroup / FloatPack::kSize>(
          y_at(column, index).largest_magnitude(), Larger{});
    } else {
      if (column % kScaleGroup != 0) return so_far;
      float largest = 0;
      for (std::uint32_t at = column; at < column + kScaleGroup; at += FloatPack::kSize) {
        largest = fmaxf(largest, y_at(at, index++).largest_magnitude());
      }
      return largest;
    }
  }

  /// The thread with the first of the values that share a chosen scale also stores it.
  SYMMEM_INLINE float scale_at(std::size_t row, std::uint32_t column, float largest) const {
    if (norm.scaling == Scaling::given) return norm.scales == nullptr ? 1.0F : *norm.scales;
    const float scale = choose_scale(norm, largest);
    if ((norm.scaling == Scaling::per_row ? column : column % kScaleGroup) == 0) {
      norm.scales[row * norm.scale_row_step + column / kScaleGroup * norm.scale_group_step] = scale;
    }
    return scale;
  }
};

/// Comes first in a kernel that normalises rows.
template <class M>
SYMMEM_INLINE void start_rows(const M& machine, const Call& call) {
  if constexpr (M::kSplitsRows) {
    if (call.part_shift != 0) machine.start_cluster();
  }
}

/// Calls `work` with a RowNormalizer, the simple one only if `may_be_simple`.
template <class T, class M, class Work>
SYMMEM_INLINE bool with_normalizer(const M& machine, const Call& call, bool may_be_simple,
                                   Work work) {
  if constexpr (M::kSplitsRows) {
    if (call.as<Norm>().is_simple && may_be_simple) [[likely]] {
      return work(RowNormalizer<T, M, 2>{machine, call});
    }
  }
  return work(RowNormalizer<T, M, kAnyPacks>{machine, call});
}

}  // namespace symmem::detail
