#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include <symmem/types.hpp>

#include "exec/cpu/simd/row_loops.hpp"
#include "support/arithmetic.hpp"

// The CPU's inner loops, built once per instruction set and picked at run time.
namespace symmem::detail::simd {

/// `streaming` bypasses the cache, and fences before it returns so that a release store covers it.
enum class Stores : std::uint8_t { cached, streaming };

/// Combines the sources in order and writes the result to every destination; avg divides by the
/// number of sources. A destination may be one of the sources exactly. Pointers need only the
/// alignment of an element, and no byte outside the `bytes` given is read or written.
/// Neither list may be empty, and the floating-point mode must be the default.
using ReduceFunction = void (*)(std::span<const std::byte* const> sources,
                                std::span<std::byte* const> destinations, std::size_t bytes,
                                Stores stores);
using CopyFunction = void (*)(const std::byte* source, std::byte* destination, std::size_t bytes,
                              Stores stores);

struct Kernels {
  std::string_view name;
  /// By DataType, then ReduceOp; null for an operator that the type lacks.
  ReduceFunction reduce[kTypeCount][kReduceOps.size()];
  CopyFunction copy;
  /// By DataType; null but for the kModelFloats.
  RowLoops rows[kTypeCount];
};

/// The levels that this CPU can run, best first.
std::span<const Kernels* const> supported_levels();

/// The level that SYMMEM_SIMD names, else the best. Throws if this CPU lacks the one named.
SYMMEM_API const Kernels& select_level();

}  // namespace symmem::detail::simd
