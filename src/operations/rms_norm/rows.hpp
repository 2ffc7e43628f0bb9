#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "protocol/call.hpp"
#include "protocol/float_pack.hpp"

// The arithmetic of the residual and RMS norm. A block, or Call::parts of them as one, takes whole
// rows.
namespace symmem::detail {

/// See RmsNorm. An absent operand is null.
struct Norm {
  const std::byte* weight;
  const std::byte* residual;
  std::byte* residual_output;
  std::byte* fp8_output;
  const float* scale;
  std::size_t rows;
  std::uint32_t columns;
  float epsilon;
  float weight_offset;
  bool has_float_weight;
  bool overwrites_input;
  /// Whether rows are whole, aligned packs, no more than a block has threads.
  bool is_simple;
  /// 1 / columns.
  float per_column;
};

/// A block's part of the staging area, in rows of float32 that are padded to whole lines.
struct RowScratch {
  enum Row : std::uint8_t { kept, staged_input, even_sums, odd_sums };
  static constexpr int kRows = odd_sums + 1;

  static SYMMEM_INLINE std::size_t row_bytes(std::size_t columns) {
    return (columns * sizeof(float) + kLinePair - 1) / kLinePair * kLinePair;
  }
};

/// With `kSimple`, a thread has at most one pack of a row, whole and aligned. The arithmetic is
/// the same, in far fewer instructions.
template <class Type, class M, bool kSimple>
struct RowNormalizer {
  using T = Type;

  const M& machine;
  const Call& call;
  const Norm& norm = call.as<Norm>();

  template <class Visit>
  SYMMEM_INLINE void for_each_pack(Visit visit) const {
    SYMMEM_NO_UNROLL
    for (std::uint32_t column = first_column(); column < norm.columns;
         column += call.parts * machine.workers() * FloatPack::kSize) {
      visit(column);
      if constexpr (kSimple) break;
    }
  }

  [[nodiscard]] SYMMEM_INLINE std::uint32_t first_column() const {
    if (machine.thread() >= machine.workers()) return norm.columns;
    const int part = machine.block() & (call.parts - 1);
    return (part * machine.workers() + machine.thread()) * FloatPack::kSize;
  }
  /// With several parts it is the only row. A shift, since a GPU takes long to divide.
  [[nodiscard]] SYMMEM_INLINE std::size_t first_row() const {
    return machine.block() >> ((call.parts > 1) + (call.parts > 2) + (call.parts > 4));
  }
  [[nodiscard]] SYMMEM_INLINE std::size_t offset_of(std::size_t row) const {
    return row * norm.columns * sizeof(T);
  }
  [[nodiscard]] SYMMEM_INLINE std::size_t scratch(int which) const {
    return call.layout.staging +
           (machine.block() * RowScratch::kRows + which) * RowScratch::row_bytes(norm.columns);
  }

  template <class U = T>
  [[nodiscard]] SYMMEM_INLINE Words<sizeof(U)> load(const std::byte* row,
                                                    std::uint32_t column) const {
    return machine.template load<sizeof(U), kSimple>(row + column * sizeof(U),
                                                     (norm.columns - column) * sizeof(U));
  }

  template <class U>
  SYMMEM_INLINE void store(std::byte* row, std::uint32_t column, const FloatPack& pack) const {
    machine.template store<sizeof(U), kSimple>(row + column * sizeof(U), pack.to<U>(),
                                               (norm.columns - column) * sizeof(U));
  }

  /// What a sum starts from: adding to it changes no value, not even a zero's sign.
  static SYMMEM_INLINE FloatPack nothing() {
    return FloatPack::of([](auto) { return -0.0F; });
  }

  /// Of `source(rank)`'s packs, in rank order.
  template <class Source>
  SYMMEM_INLINE FloatPack sum_over_ranks(Source source, std::uint32_t column) const {
    constexpr int kBatch = 8 / sizeof(T);
    FloatPack sum = nothing();
    SYMMEM_NO_UNROLL
    for (int first = 0; first < call.world_size; first += kBatch) {
      Words<sizeof(T)> loaded[kBatch] = {};
      SYMMEM_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (first + i < call.world_size) loaded[i] = load(source(first + i), column);
      }
      SYMMEM_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (first + i >= call.world_size) break;
        sum = sum + FloatPack::from<T>(loaded[i]);
      }
    }
    return sum;
  }

  /// `sum_at(column, sum)` gives the ranks' sum, or false. The block calls `may_write()` between
  /// its last read and its first write, so outputs can be the inputs. Even a part that has failed
  /// calls this.
  template <class SumAt, class MayWrite>
  SYMMEM_INLINE bool normalize(std::size_t row, SumAt sum_at, MayWrite may_write) const {
    // A thread's first pack stays in registers.
    auto* kept = reinterpret_cast<FloatPack*>(call.lane + scratch(RowScratch::kept));
    FloatPack first{};
    float squares = 0;
    for_each_pack([&](std::uint32_t column) {
      Words<sizeof(T)> residual{};
      if (norm.residual != nullptr) residual = load(norm.residual + offset_of(row), column);
      machine.prefetch(norm.weight + column * (norm.has_float_weight ? sizeof(float) : sizeof(T)));
      FloatPack x = nothing();
      // Without a word from every peer, one may still be reading the scratch for its last call.
      if (!sum_at(column, x)) return;
      if (norm.residual != nullptr) x = x + FloatPack::from<T>(residual);
      squares += (x * x).total();
      if (kSimple || column == first_column()) {
        first = x;
      } else {
        kept[column / FloatPack::kSize] = x;
      }
    });
    if constexpr (M::kSplitsRows) {
      if (call.parts > 1) squares = machine.sum_over_parts(squares, call.parts);
    }
    if (!may_write()) return false;
    if (call.parts == 1) squares = machine.sum(squares);
    const float factor = 1.0F / sqrtf(squares * norm.per_column + norm.epsilon);
    for_each_pack([&](std::uint32_t column) {
      FloatPack x = first;
      if (!kSimple && column != first_column()) x = kept[column / FloatPack::kSize];
      write(row, column, x, factor);
    });
    return true;
  }

  SYMMEM_INLINE void write(std::size_t row, std::uint32_t column, const FloatPack& x,
                           float factor) const {
    const FloatPack weight = norm.has_float_weight
                                 ? FloatPack::from<float>(load<float>(norm.weight, column))
                                 : FloatPack::from<T>(load(norm.weight, column));
    const FloatPack y =
        x * factor * (weight + FloatPack::of([&](auto) { return norm.weight_offset; }));
    if (norm.residual_output != nullptr) store<T>(norm.residual_output + offset_of(row), column, x);
    if (call.output != nullptr) store<T>(call.output + offset_of(row), column, y);
    if (norm.fp8_output != nullptr) {
      const float inverse = norm.scale == nullptr ? 1.0F : 1.0F / *norm.scale;
      store<Float8E4M3>(norm.fp8_output + row * norm.columns, column, y * inverse);
    }
  }
};

/// Comes first in a kernel that normalises rows.
template <class M>
SYMMEM_INLINE void start_rows(const M& machine, const Call& call) {
  if constexpr (M::kSplitsRows) {
    if (call.parts > 1) machine.start_cluster();
  }
}

/// Calls `work` with the RowNormalizer for the call.
template <class T, class M, class Work>
SYMMEM_INLINE bool with_started_rows(const M& machine, const Call& call, Work work) {
  if constexpr (M::kSplitsRows) {
    if (call.as<Norm>().is_simple) return work(RowNormalizer<T, M, true>{machine, call});
  }
  return work(RowNormalizer<T, M, false>{machine, call});
}

/// Both of those.
template <class M, class Work>
SYMMEM_INLINE bool with_rows(const M& machine, const Call& call, Work work) {
  start_rows(machine, call);
  return machine.with_float([&]<class T>(T) { return with_started_rows<T>(machine, call, work); });
}

}  // namespace symmem::detail
