#pragma once

#include <cstddef>
#include <cstdint>

#include "operations/all_to_all_v/tables.hpp"
#include "protocol/collective.hpp"
#include "protocol/float_pack.hpp"

// The local steps that make a packed dispatch or combine of an exchange of Splits.
namespace symmem::detail {

/// Copies each entry's token from the input to its position in the output.
template <class M>
SYMMEM_INLINE bool sort_tokens(const M& machine, const Call& call, const Remote&) {
  if (device::has_failed(machine, call.watch)) return false;
  const Tokens& tokens = call.as<Tokens>();
  const std::size_t row_bytes = tokens.splits.row_bytes;
  const std::size_t each = (tokens.entries + machine.blocks() - 1) / machine.blocks();
  const Piece own(machine.block() * each, each, tokens.entries);
  machine.share_out(own.bytes, row_bytes, [&](const auto& group, std::size_t item) {
    const std::size_t entry = own.begin + item;
    if (tokens.positions[entry] < 0) return;
    group.copy(call.input + entry / tokens.top_k * row_bytes,
               call.output + tokens.positions[entry] * row_bytes, row_bytes, Reuse::soon);
  });
  return true;
}

/// Each token's row of the output is the weighted sum of its entries' rows of the input. The plan
/// has checked the positions.
template <class M>
SYMMEM_INLINE bool weigh_tokens(const M& machine, const Call& call, const Remote&) {
  if (device::has_failed(machine, call.watch)) return false;
  const Tokens& tokens = call.as<Tokens>();
  const auto* weights = reinterpret_cast<const float*>(tokens.per_entry);
  const std::size_t row_bytes = tokens.splits.row_bytes;
  machine.with_float([&]<class T>(T) {
    const auto columns = static_cast<std::uint32_t>(row_bytes / sizeof(T));
    const std::int64_t rows = tokens.entries / tokens.top_k;
    for (std::int64_t row = machine.block(); row < rows; row += machine.blocks()) {
      for (std::uint32_t column = machine.thread() * FloatPack::kSize; column < columns;
           column += machine.threads() * FloatPack::kSize) {
        FloatPack total{};
        for (std::int64_t entry = row * tokens.top_k; entry < (row + 1) * tokens.top_k; ++entry) {
          const std::int64_t position = tokens.positions[entry];
          if (position < 0) continue;
          const std::byte* from = call.input + position * row_bytes;
          total = total + load_pack<T>(machine, from, column, columns) * weights[entry];
        }
        store_pack<T>(machine, call.output + row * row_bytes, column, columns, total);
      }
    }
  });
  return true;
}

}  // namespace symmem::detail
