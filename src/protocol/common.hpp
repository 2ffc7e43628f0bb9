#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/collective.hpp"
#include "protocol/conversions.hpp"
#include "support/arithmetic.hpp"

// The protocols that belong to no operation. None of them meets a peer.
namespace symmem::detail {

/// Combines the Call::world_size arrays of Remote::inputs, in order, into the output.
template <class M>
SYMMEM_INLINE bool fold_arrays(const M& machine, const Call& call, const Remote& remote) {
  const Piece piece(call, static_cast<std::size_t>(machine.block()) * call.piece_bytes);
  if (device::has_failed(machine, call.watch)) return false;
  if (piece.bytes == 0) return true;
  machine.reduce([&](int index) -> const std::byte* { return remote.inputs[index] + piece.begin; },
                 call.world_size, [&](int) { return call.output + piece.begin; }, 1, piece.bytes,
                 Reuse::soon);
  return true;
}

/// What convert_array makes of each element.
struct Conversion {
  DataType type;
  std::int64_t divisor;
};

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

/// Widens narrow floats to float32. Any other type it divides, and float32 it then rounds to
/// Conversion::type.
template <class M>
SYMMEM_INLINE bool convert_array(const M& machine, const Call& call, const Remote&) {
  const auto [to, divisor] = call.as<Conversion>();
  visit_scalar(call.type == DataType::float32 ? to : call.type, [&, divisor = divisor]<class T>(T) {
    if constexpr (std::is_integral_v<T>) {
      using Wide = std::conditional_t<std::is_signed_v<T>, std::int64_t, std::uint64_t>;
      convert_each<T, T>(machine, call, [&](T value) {
        return static_cast<T>(value / static_cast<Wide>(divisor));
      });
    } else if constexpr (std::is_same_v<T, double>) {
      convert_each<T, T>(machine, call, [&](T value) {
        // A GPU's division need not keep a NaN's bits.
        const bool is_nan = bits_as<std::uint64_t>(value) << 1 > 0x7FFULL << 53;
        return is_nan ? value : value / static_cast<T>(divisor);
      });
    } else if (NarrowFloat<T> && call.type != DataType::float32) {
      convert_each<T, float>(machine, call, [](T value) { return widen(value); });
    } else {
      convert_each<float, T>(machine, call, [&](float value) {
        T pair[2];
        narrow(value / static_cast<float>(divisor), 0, pair);
        return pair[0];
      });
    }
  });
  return true;
}

/// Tries the switch when a group forms. It sums the input, and
/// writes that to all.
template <class M>
SYMMEM_INLINE bool multicast_probe(const M& machine, const Call& call, const Remote&) {
  if constexpr (M::kMulticast) {
    machine.fence_alias();
    machine.multicast_sum(call.type, call.multicast_input, call.multicast_output, call.bytes, true);
    machine.fence_alias();
  }
  return M::kMulticast;
}

// clang-format off
#define SYMMEM_PROTOCOLS_common(X)            \
  X(fold_arrays, kBulkThreads, reducing)      \
  X(convert_array, kBulkThreads, moving)      \
  X(multicast_probe, kBulkThreads, moving)
// clang-format on
SYMMEM_PROTOCOLS_common(SYMMEM_DECLARE_PROTOCOL)

}  // namespace symmem::detail
