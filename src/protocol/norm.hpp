#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "protocol/collective.hpp"
#include "protocol/octet.hpp"

// All-reduce, residual and RMS norm. A block, or Call::parts of them as one, takes whole rows. The
// protocols differ only in how a row's float32 sums reach it, so the bits are the same for all.
namespace symmem::detail {

/// A block's part of the staging area, in rows of float32 that are padded to whole lines.
struct RowScratch {
  enum Row : std::uint8_t { kept, staged_input, even_sums, odd_sums, kRows };

  static SYMMEM_INLINE std::size_t row_bytes(std::size_t columns) {
    return (columns * sizeof(float) + kLinePair - 1) / kLinePair * kLinePair;
  }
};

template <class T, class M>
struct RowNormalizer {
  const M& machine;
  const Call& call;
  const Norm& norm = call.norm;

  template <class Visit>
  SYMMEM_INLINE void for_each_octet(Visit visit) const {
    SYMMEM_NO_UNROLL
    for (std::uint32_t column = first_column(); column < norm.columns;
         column += call.parts * machine.workers() * Octet::kSize) {
      visit(column);
    }
  }

  [[nodiscard]] SYMMEM_INLINE std::uint32_t first_column() const {
    if (machine.thread() >= machine.workers()) return norm.columns;
    const int part = machine.block() & (call.parts - 1);
    return (part * machine.workers() + machine.thread()) * Octet::kSize;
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
  [[nodiscard]] SYMMEM_INLINE Words<sizeof(T)> load(const std::byte* row,
                                                    std::uint32_t column) const {
    return load_words<T>(machine, row, column, norm.columns);
  }

  SYMMEM_INLINE void prefetch_weight(std::uint32_t column) const {
    machine.prefetch(norm.weight + column * (norm.has_float_weight ? sizeof(float) : sizeof(T)));
  }

  /// Before the session exists, so that the block's first row is on its way while the epoch is.
  SYMMEM_INLINE void prefetch_first_row() const {
    if (first_column() >= norm.columns || norm.rows == 0) return;
    const std::size_t at = offset_of(first_row()) + first_column() * sizeof(T);
    machine.prefetch(call.input + at);
    if (norm.residual != nullptr) machine.prefetch(norm.residual + at);
  }

  /// Of `source(rank)`'s octets, in rank order.
  template <class Source>
  SYMMEM_INLINE Octet sum_over_ranks(Source source, std::uint32_t column) const {
    constexpr int kBatch = 8 / sizeof(T);
    Octet sum{};
    for (int first = 0; first < call.world_size; first += kBatch) {
      Words<sizeof(T)> loaded[kBatch] = {};
      SYMMEM_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (first + i < call.world_size) loaded[i] = load(source(first + i), column);
      }
      SYMMEM_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (first + i < call.world_size) accumulate(sum, first + i, loaded[i]);
      }
    }
    return sum;
  }

  static SYMMEM_INLINE void accumulate(Octet& sum, int rank, const Words<sizeof(T)>& words) {
    sum = rank == 0 ? Octet::from<T>(words) : sum + Octet::from<T>(words);
  }

  /// `sum_at(column, sum)` gives the ranks' sum, or false. The block calls `may_write(ok)` between
  /// its last read and its first write, so outputs can be the inputs; `ok` is false in a thread
  /// that gave up a wait.
  template <class SumAt, class MayWrite>
  SYMMEM_INLINE bool normalize(const Session<M>& session, std::size_t row, SumAt sum_at,
                               MayWrite may_write) const {
    // A thread's first octet stays in registers, which covers a usual row on a GPU.
    auto* kept = reinterpret_cast<Octet*>(call.lane + scratch(RowScratch::kept));
    Octet first{};
    Octet squares{};
    for_each_octet([&](std::uint32_t column) {
      Words<sizeof(T)> residual{};
      if (norm.residual != nullptr) residual = load(norm.residual + offset_of(row), column);
      prefetch_weight(column);
      Octet x{};
      // Without a word from every peer, one may still be reading the scratch for its last call.
      if (!sum_at(column, x)) return;
      if (norm.residual != nullptr) x = x + Octet::from<T>(residual);
      squares = squares + x * x;
      if (column == first_column()) {
        first = x;
      } else {
        kept[column / Octet::kSize] = x;
      }
    });
    float total = squares.total();
    bool ok = true;
    if constexpr (M::kSplitsRows) {
      if (call.parts > 1) ok = M::Mailbox::sum_over_parts(session, total);
    }
    if (!may_write(ok)) return false;
    if (call.parts == 1) total = machine.sum(total);
    const float mean = total / static_cast<float>(norm.columns);
    const float factor = 1.0F / sqrtf(mean + norm.epsilon);
    for_each_octet([&](std::uint32_t column) {
      Octet x = first;
      if (column != first_column()) x = kept[column / Octet::kSize];
      write(row, column, x, factor);
    });
    return true;
  }

  SYMMEM_INLINE void write(std::size_t row, std::uint32_t column, const Octet& x,
                           float factor) const {
    const Octet weight = norm.has_float_weight
                             ? load_octet<float>(machine, norm.weight, column, norm.columns)
                             : load_octet<T>(machine, norm.weight, column, norm.columns);
    const Octet y = x * factor * (weight + Octet::of([&](auto) { return norm.weight_offset; }));
    if (norm.residual_output != nullptr) {
      store_octet<T>(machine, norm.residual_output + offset_of(row), column, norm.columns, x);
    }
    if (call.output != nullptr) {
      store_octet<T>(machine, call.output + offset_of(row), column, norm.columns, y);
    }
    if (norm.fp8_output != nullptr) {
      const float inverse = norm.scale == nullptr ? 1.0F : 1.0F / *norm.scale;
      store_octet<Float8>(machine, norm.fp8_output + row * norm.columns, column, norm.columns,
                          y * inverse);
    }
  }
};

/// Every rank receives every row through the mailbox.
template <class M>
SYMMEM_INLINE bool norm_packet(const M& machine, const Call& call, const Remote& remote) {
  return machine.with_float([&]<class T>(T) {
    const RowNormalizer<T, M> rows{machine, call};
    rows.prefetch_first_row();
    const auto slot = [&](std::size_t row, std::uint32_t column) {
      const std::uint32_t padded = (call.norm.columns + Octet::kSize - 1) & -Octet::kSize;
      const std::uint32_t row_bytes = padded * sizeof(T);
      return PayloadSlot{static_cast<std::uint32_t>(row) * row_bytes + column, padded};
    };
    const auto own = [&](std::size_t row, std::uint32_t column) {
      return rows.load(call.input + rows.offset_of(row), column);
    };
    const auto send = [&](Session<M>& session) {
      for (std::size_t row = rows.first_row(); row < call.norm.rows; row += machine.blocks()) {
        rows.for_each_octet([&](std::uint32_t column) {
          M::Mailbox::send(session, slot(row, column), own(row, column));
        });
      }
    };
    return run_with_payload(machine, call, remote, send, [&](Session<M>& session) {
      if (call.norm.rows == 0) return session.agreed();
      bool ok = session.heard_agreement;
      for (std::size_t row = rows.first_row(); row < call.norm.rows; row += machine.blocks()) {
        const auto sum_at = [&](std::uint32_t column, Octet& sum) {
          ok = ok && M::Mailbox::receive(session, slot(row, column), own(row, column),
                                         [&](int rank, const Words<sizeof(T)>& words) {
                                           rows.accumulate(sum, rank, words);
                                         });
          return ok;
        };
        const auto may_write = [&](bool summed) { return session.agreed(ok && summed); };
        if (!rows.normalize(session, row, sum_at, may_write)) return false;
      }
      return true;
    });
  });
}

/// Every rank reads all inputs where they lie.
template <class M>
SYMMEM_INLINE bool norm_direct(const M& machine, const Call& call, const Remote& remote) {
  return machine.with_float([&]<class T>(T) {
    return run_collective(machine, call, remote, [&](Session<M>& session) {
      const RowNormalizer<T, M> rows{machine, call};
      for (std::size_t row = rows.first_row(); row < call.norm.rows; row += machine.blocks()) {
        const auto source = [&](int rank) { return remote.inputs[rank] + rows.offset_of(row); };
        const auto sum_at = [&](std::uint32_t column, Octet& sum) {
          sum = rows.sum_over_ranks(source, column);
          return true;
        };
        const bool is_last = row + machine.blocks() >= call.norm.rows;
        const auto may_write = [&](bool ok) {
          if (call.parts > 1 && !machine.sync_all(ok)) return false;
          if (call.norm.overwrites_input) return session.barrier(Announces::end_of_reads);
          if (is_last) session.arrive(Announces::end_of_reads);
          return true;
        };
        if (!rows.normalize(session, row, sum_at, may_write)) return false;
      }
      return call.norm.overwrites_input || call.norm.rows == 0 || session.await_peers();
    });
  });
}

/// Every rank sums one slice of a row's columns for all. An ordinary input is staged first.
template <class M>
SYMMEM_INLINE bool norm_sliced(const M& machine, const Call& call, const Remote& remote) {
  return machine.with_float([&]<class T>(T) {
    return run_collective(machine, call, remote, [&](Session<M>& session) {
      const RowNormalizer<T, M> rows{machine, call};
      const std::uint32_t columns = call.norm.columns;
      const std::uint32_t unit = call.world_size * Octet::kSize;
      const std::uint32_t slice = (columns + unit - 1) / unit * Octet::kSize;
      const bool is_staged = call.algorithm == Algorithm::staged;
      const std::size_t staged = rows.scratch(RowScratch::staged_input);
      // A peer may still read one row's sums while this rank writes the next's.
      int sums = RowScratch::even_sums;
      for (std::size_t row = machine.block(); row < call.norm.rows; row += machine.blocks()) {
        if (is_staged) {
          rows.for_each_octet([&](std::uint32_t column) {
            machine.store(call.lane + staged + column * sizeof(T),
                          rows.load(call.input + rows.offset_of(row), column), sizeof(Octet));
          });
          if (!session.barrier()) return false;
        }
        const auto source = [&](int rank) {
          return is_staged ? remote.lanes[rank] + staged
                           : remote.inputs[rank] + rows.offset_of(row);
        };
        const auto sum_of = [&](int owner, std::uint32_t column) {
          return remote.lanes[owner] + rows.scratch(sums) + column * sizeof(float);
        };
        const Piece own(std::size_t{slice} * call.rank, slice, columns);
        for (auto column = static_cast<std::uint32_t>(own.begin) + rows.first_column();
             column < own.begin + own.bytes; column += machine.threads() * Octet::kSize) {
          machine.store(sum_of(call.rank, column),
                        bits_as<Words<4>>(rows.sum_over_ranks(source, column)), sizeof(Octet));
        }
        if (!session.barrier()) return false;
        const auto sum_at = [&](std::uint32_t column, Octet& sum) {
          const std::byte* from = sum_of(static_cast<int>(column / slice), column);
          sum = bits_as<Octet>(machine.template load<4>(from, sizeof(Octet)));
          return true;
        };
        rows.normalize(session, row, sum_at, [](bool) { return true; });
        sums = RowScratch::even_sums + RowScratch::odd_sums - sums;
      }
      return is_staged || call.norm.rows == 0 || session.nobody_withdrew();
    });
  });
}

}  // namespace symmem::detail
