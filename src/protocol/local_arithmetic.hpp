#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/collective.hpp"
#include "protocol/small_floats.hpp"

// The steps of a reduction across hosts that meet no peer.
namespace symmem::detail {

/// Combines the Call::world_size arrays of Remote::inputs, in order, into the output.
template <class M>
SYMMEM_INLINE bool fold_arrays(const M& machine, const Call& call, const Remote& remote) {
  const Piece piece(call, static_cast<std::size_t>(machine.block()) * call.piece_bytes);
  if (piece.bytes == 0) return true;
  machine.reduce([&](int index) -> const std::byte* { return remote.inputs[index] + piece.begin; },
                 call.world_size, [&](int) { return call.output + piece.begin; }, 1, piece.bytes,
                 Reuse::soon);
  return true;
}

template <class From, class To, class M, class Convert>
SYMMEM_INLINE void convert_each(const M& machine, const Call& call, Convert convert) {
  const auto* from = reinterpret_cast<const From*>(call.input);
  auto* to = reinterpret_cast<To*>(call.output);
  const std::size_t count = call.bytes / sizeof(From);
  const auto threads = static_cast<std::size_t>(machine.threads());
  const std::size_t step = threads * machine.blocks();
  for (std::size_t at = threads * machine.block() + machine.thread(); at < count; at += step) {
    to[at] = convert(from[at]);
  }
}

template <class To, class M>
SYMMEM_INLINE void divide_floats(const M& machine, const Call& call) {
  convert_each<float, To>(machine, call,
                          [divisor = static_cast<float>(call.conversion.divisor)](float value) {
                            To pair[2];
                            narrow(value / divisor, 0, pair);
                            return pair[0];
                          });
}

template <class T, class M>
SYMMEM_INLINE void divide_integers(const M& machine, const Call& call) {
  convert_each<T, T>(machine, call, [divisor = call.conversion.divisor](T value) {
    return static_cast<T>(value / divisor);
  });
}

/// Widens 16-bit floats to float32. Any other type it divides, and float32 it then rounds to
/// Conversion::type.
template <class M>
SYMMEM_INLINE bool convert_array(const M& machine, const Call& call, const Remote&) {
  switch (call.type) {
    case DataType::float16:
      convert_each<Float16, float>(machine, call, [](Float16 value) { return widen(value); });
      break;
    case DataType::bfloat16:
      convert_each<BFloat16, float>(machine, call, [](BFloat16 value) { return widen(value); });
      break;
    case DataType::float32:
      if (call.conversion.type == DataType::float16) {
        divide_floats<Float16>(machine, call);
      } else if (call.conversion.type == DataType::bfloat16) {
        divide_floats<BFloat16>(machine, call);
      } else {
        divide_floats<float>(machine, call);
      }
      break;
    case DataType::float64:
      convert_each<double, double>(
          machine, call, [divisor = static_cast<double>(call.conversion.divisor)](double value) {
            // A GPU's division need not keep a NaN's bits.
            const bool is_nan = bits_as<std::uint64_t>(value) << 1 > 0x7FFULL << 53;
            return is_nan ? value : value / divisor;
          });
      break;
    case DataType::int8: divide_integers<std::int8_t>(machine, call); break;
    case DataType::uint8: divide_integers<std::uint8_t>(machine, call); break;
    case DataType::int32: divide_integers<std::int32_t>(machine, call); break;
    case DataType::int64: divide_integers<std::int64_t>(machine, call); break;
  }
  return true;
}

}  // namespace symmem::detail
