// Compiled once per instruction set. Its table must be the only symbol that it exports: the linker
// keeps one copy of an inline function, and an AVX-512 copy would crash callers on other CPUs. So
// the code lies in an unnamed namespace, and is always optimised, which inlines what it uses of
// std.

#include "exec/cpu/simd/formats.hpp"
#include "exec/cpu/simd/levels.hpp"
#include "exec/cpu/simd/loops.hpp"
#include "exec/cpu/simd/operators.hpp"
#include "exec/cpu/simd/rows.hpp"

namespace symmem::detail::simd {
namespace {

template <class Format, ReduceOp Op>
struct Reduction {
  using Number = typename Format::Number;
  using Total = typename Format::Wide;
  static constexpr bool kIsHot =
      std::is_floating_point_v<Number> && sizeof(Total) <= 2 * kVectorBytes && Op == ReduceOp::sum;

  [[gnu::always_inline]] static Total start(Raw first) { return Format::widen(first); }

  [[gnu::always_inline]] static Total add(Total total, Raw next) {
    const Total wide = Format::widen(next);
#pragma GCC unroll 4
    for (std::size_t i = 0; i < sizeof(Total) / kVectorBytes; ++i) {
      total.parts[i] = combine<Op, Number>(total.parts[i], wide.parts[i]);
    }
    return total;
  }

  [[gnu::always_inline]] static Raw finish(Total total, [[maybe_unused]] std::size_t count) {
    if constexpr (Op == ReduceOp::avg) {
#pragma GCC unroll 4
      for (Vector<Number>& part : total.parts) part = divide<Number>(part, count);
    }
    return Format::narrow(total);
  }
};

template <class Fold>
void reduce(SourceList sources, DestinationList destinations, std::size_t bytes, Stores stores) {
  run<Fold>(sources, destinations, bytes, stores);
}

/// Any fold of one source of bytes is a copy; this one is marked for unrolling.
struct Copy : Reduction<FormatOf<std::uint8_t>, ReduceOp::bit_or> {
  static constexpr bool kIsHot = true;
};

void copy(const std::byte* source, std::byte* destination, std::size_t bytes, Stores stores) {
  run<Copy>(std::array{source}, std::array{destination}, bytes, stores);
}

/// Types whose bits an operator treats alike share a loop.
template <class T, ReduceOp kOp>
constexpr ReduceFunction loop_for() {
  if constexpr (is_bitwise(kOp)) {
    return reduce<Reduction<FormatOf<std::uint8_t>, kOp>>;
  } else if constexpr (kOp == ReduceOp::sum || kOp == ReduceOp::product) {
    return reduce<Reduction<FormatOf<Wrapping<T>>, kOp>>;
  } else {
    return reduce<Reduction<FormatOf<T>, kOp>>;
  }
}

template <DataType kType, class T, std::size_t kIndex = 0>
constexpr void add_operators(Kernels& kernels) {
  if constexpr (kIndex < kReduceOps.size()) {
    constexpr ReduceOp kOp = kReduceOps[kIndex];
    if constexpr (has_operator(kType, kOp)) {
      kernels.reduce[static_cast<std::size_t>(kType)][static_cast<std::size_t>(kOp)] =
          loop_for<Scalar<T>, scalar_operator(kType, kOp)>();
    }
    add_operators<kType, T, kIndex + 1>(kernels);
  }
}

constexpr Kernels make_kernels(std::string_view name) {
  Kernels kernels{name, {}, copy, {}};
#define SYMMEM_ROW(type, T, ...) add_operators<DataType::type, T>(kernels);
  SYMMEM_DATA_TYPES(SYMMEM_ROW)
#undef SYMMEM_ROW
  kernels.rows[static_cast<std::size_t>(DataType::float32)] = row_loops<float>();
  kernels.rows[static_cast<std::size_t>(DataType::float16)] = row_loops<Float16>();
  kernels.rows[static_cast<std::size_t>(DataType::bfloat16)] = row_loops<BFloat16>();
  return kernels;
}

}  // namespace

// Constant initialisation: no instruction of this level may run before the CPU is known to have it.
#if defined(SYMMEM_SIMD_AVX512)
constinit const Kernels kAvx512 = make_kernels("avx512");
#elif defined(SYMMEM_SIMD_AVX2)
constinit const Kernels kAvx2 = make_kernels("avx2");
#elif defined(SYMMEM_SIMD_SSE2)
constinit const Kernels kSse2 = make_kernels("sse2");
#else
constinit const Kernels kNeon = make_kernels("neon");
#endif

}  // namespace symmem::detail::simd
