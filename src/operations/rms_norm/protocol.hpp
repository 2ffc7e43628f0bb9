#pragma once

#include <cstddef>
#include <cstdint>

#include "operations/rms_norm/rows.hpp"
#include "protocol/collective.hpp"

// All-reduce, residual and RMS norm. The protocols differ only in how a row's float32 sums reach
// its block, so the bits are the same for all.
namespace symmem::detail {

/// Every rank receives every row through the mailbox.
template <class M>
SYMMEM_INLINE bool norm_packet(const M& machine, const Call& call, const Remote& remote) {
  return with_rows(machine, call, [&]<class Rows>(const Rows& rows) {
    using T = typename Rows::T;
    const auto slot = [&](std::size_t row, std::uint32_t column) {
      const std::uint32_t padded =
          (call.as<Norm>().columns + FloatPack::kSize - 1) & -FloatPack::kSize;
      const std::uint32_t row_bytes = padded * sizeof(T);
      return PayloadSlot{static_cast<std::uint32_t>(row) * row_bytes + column, padded};
    };
    const auto own = [&](std::size_t row, std::uint32_t column) {
      return rows.load(call.input + rows.offset_of(row), column);
    };
    const auto send = [&](Session<M>& session) {
      for (std::size_t row = rows.first_row(); row < call.as<Norm>().rows;
           row += machine.blocks()) {
        rows.for_each_pack([&](std::uint32_t column) {
          M::Mailbox::send(session, slot(row, column), own(row, column));
        });
      }
    };
    return run_with_payload(machine, call, remote, send, [&](Session<M>& session) {
      if (call.as<Norm>().rows == 0) return session.agreed();
      bool ok = session.heard_agreement;
      for (std::size_t row = rows.first_row(); row < call.as<Norm>().rows;
           row += machine.blocks()) {
        const auto sum_at = [&](std::uint32_t column, FloatPack& sum) {
          ok = ok && M::Mailbox::receive(session, slot(row, column), own(row, column),
                                         [&](int, const Words<sizeof(T)>& words) {
                                           sum = sum + FloatPack::from<T>(words);
                                         });
          return ok;
        };
        const auto may_write = [&] { return session.agreed(ok); };
        if (!rows.normalize(row, sum_at, may_write)) return false;
      }
      return true;
    });
  });
}

/// Every rank reads all inputs where they lie.
template <class M>
SYMMEM_INLINE bool norm_direct(const M& machine, const Call& call, const Remote& remote) {
  return with_rows(machine, call, [&](const auto& rows) {
    const auto body = [&](Session<M>& session) {
      const bool agreed = session.agreed();
      if (call.as<Norm>().rows == 0) return agreed;
      for (std::size_t row = rows.first_row(); row < call.as<Norm>().rows;
           row += machine.blocks()) {
        const auto source = [&](int rank) { return remote.inputs[rank] + rows.offset_of(row); };
        const auto sum_at = [&](std::uint32_t column, FloatPack& sum) {
          if (agreed) sum = rows.sum_over_ranks(source, column);
          return agreed;
        };
        const auto may_write = [&] {
          if (!agreed) return false;
          if (call.as<Norm>().overwrites_input) return session.barrier(Announces::end_of_reads);
          if (row + machine.blocks() >= call.as<Norm>().rows)
            session.arrive(Announces::end_of_reads);
          return true;
        };
        if (!rows.normalize(row, sum_at, may_write)) return false;
      }
      return call.as<Norm>().overwrites_input || session.await_peers();
    };
    return run_with_payload(
        machine, call, remote, [](Session<M>&) {}, body, true);
  });
}

/// Every rank sums one slice of a row's columns for all. An ordinary input is staged first.
template <class M>
SYMMEM_INLINE bool norm_sliced(const M& machine, const Call& call, const Remote& remote) {
  return with_rows(machine, call, [&]<class Rows>(const Rows& rows) {
    using T = typename Rows::T;
    return run_collective(machine, call, remote, [&](Session<M>& session) {
      const std::uint32_t columns = call.as<Norm>().columns;
      const std::uint32_t unit = call.world_size * FloatPack::kSize;
      const std::uint32_t slice = (columns + unit - 1) / unit * FloatPack::kSize;
      const bool is_staged = call.algorithm == Algorithm::staged;
      const std::size_t staged = rows.scratch(RowScratch::staged_input);
      // A peer may still read one row's sums while this rank writes the next's.
      int sums = RowScratch::even_sums;
      for (std::size_t row = machine.block(); row < call.as<Norm>().rows; row += machine.blocks()) {
        if (is_staged) {
          rows.for_each_pack([&](std::uint32_t column) {
            machine.template store<sizeof(T), true>(
                call.lane + staged + column * sizeof(T),
                rows.load(call.input + rows.offset_of(row), column), sizeof(FloatPack));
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
             column < own.begin + own.bytes; column += machine.threads() * FloatPack::kSize) {
          machine.template store<4, true>(sum_of(call.rank, column),
                                          bits_as<Words<4>>(rows.sum_over_ranks(source, column)),
                                          sizeof(FloatPack));
        }
        if (!session.barrier()) return false;
        const auto sum_at = [&](std::uint32_t column, FloatPack& sum) {
          const std::byte* from = sum_of(static_cast<int>(column / slice), column);
          sum = bits_as<FloatPack>(machine.template load<4, true>(from, sizeof(FloatPack)));
          return true;
        };
        rows.normalize(row, sum_at, [] { return true; });
        sums = RowScratch::even_sums + RowScratch::odd_sums - sums;
      }
      return is_staged || call.as<Norm>().rows == 0 || session.nobody_withdrew();
    });
  });
}

// clang-format off
#define SYMMEM_PROTOCOLS_rms_norm(X) \
  X(norm_packet, kRowThreads, floating) \
  X(norm_direct, kRowThreads, floating) \
  X(norm_sliced, kRowThreads, floating)
// clang-format on
SYMMEM_PROTOCOLS_rms_norm(SYMMEM_DECLARE_PROTOCOL)

}  // namespace symmem::detail
