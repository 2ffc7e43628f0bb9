#pragma once

#include <chrono>
#include <complex>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <type_traits>

#include <symmem/export.hpp>

struct CUstream_st;

namespace symmem {

/// Storage for the narrow floats, laid out as CUDA's __half, __nv_bfloat16 and __nv_fp8_*.
struct Float16 {
  std::uint16_t bits;
};
struct BFloat16 {
  std::uint16_t bits;
};
struct Float8E4M3 {
  std::uint8_t bits;
};
struct Float8E5M2 {
  std::uint8_t bits;
};

// clang-format off
/// Internal: the table of types, which all else reads. A row is the enumerator of DataType, the C++
/// type, its kind, a float's exponent bits, DLPack's code, and the spellings, of which the first is
/// printed. New rows go at the end.
#define SYMMEM_DATA_TYPES(X)                                                                      \
  X(float32,     float,                floating, 8,  kDLFloat,   "float32 fp32 f32 float")        \
  X(float64,     double,               floating, 11, kDLFloat,   "float64 fp64 f64 double")       \
  X(float16,     Float16,              floating, 5,  kDLFloat,   "float16 fp16 f16 half")         \
  X(bfloat16,    BFloat16,             floating, 8,  kDLBfloat,  "bfloat16 bf16")                 \
  X(int8,        std::int8_t,          integer,  0,  kDLInt,     "int8 i8")                       \
  X(uint8,       std::uint8_t,         integer,  0,  kDLUInt,    "uint8 u8")                      \
  X(int32,       std::int32_t,         integer,  0,  kDLInt,     "int32 i32 int")                 \
  X(int64,       std::int64_t,         integer,  0,  kDLInt,     "int64 i64 long")                \
  X(boolean,     bool,                 boolean,  0,  kDLBool,    "bool boolean")                  \
  X(int16,       std::int16_t,         integer,  0,  kDLInt,     "int16 i16 short")               \
  X(uint16,      std::uint16_t,        integer,  0,  kDLUInt,    "uint16 u16")                    \
  X(uint32,      std::uint32_t,        integer,  0,  kDLUInt,    "uint32 u32")                    \
  X(uint64,      std::uint64_t,        integer,  0,  kDLUInt,    "uint64 u64")                    \
  X(complex64,   std::complex<float>,  complex,  8,  kDLComplex, "complex64 c64 cfloat")          \
  X(complex128,  std::complex<double>, complex,  11, kDLComplex, "complex128 c128 cdouble")       \
  X(float8_e4m3, Float8E4M3,           floating, 4,  kDLFloat8_e4m3fn,                            \
    "float8_e4m3fn float8_e4m3 fp8_e4m3 fp8_e4m3fn f8e4m3 e4m3 e4m3fn fp8")                       \
  X(float8_e5m2, Float8E5M2,           floating, 5,  kDLFloat8_e5m2,                              \
    "float8_e5m2 fp8_e5m2 f8e5m2 e5m2")
// clang-format on

/// float32, float64, float16, bfloat16, and the rest of the table's first column.
enum class DataType : std::uint8_t {
#define SYMMEM_ROW(name, ...) name,
  SYMMEM_DATA_TYPES(SYMMEM_ROW)
#undef SYMMEM_ROW
};

enum class ReduceOp : std::uint8_t { sum, avg, product, min, max, bit_and, bit_or, bit_xor };

/// How a collective moves its data. Every choice but `multicast` and `engine` gives the same bits.
enum class Algorithm : std::uint8_t {
  automatic,
  packet,    ///< Data travels beside its flag: NCCL's LL. Any memory, small sizes.
  one_shot,  ///< Ranks read the inputs where they lie. Needs a symmetric input.
  two_shot,  ///< Every rank reduces one slice for all. Needs symmetric operands.
  staged,    ///< Chunks pass through the lane's scratch. Any memory, any size.
  /// NVLS: through the switch, which sums in its own order. Where it cannot, `automatic`.
  multicast,
  /// all_gather and reduce_scatter by the GPU's copy engines. Needs a symmetric input.
  copy_engine,
  /// Across hosts, NCCL's own all-reduce, which sums in its own order. Elsewhere `automatic`.
  engine,
};

/// How a word is tested: `word < value`, and so on.
enum class Compare : std::uint8_t { equal, not_equal, less, less_equal, greater, greater_equal };

/// How a word is changed, atomically.
enum class Update : std::uint8_t { set, add };

enum class Backend : std::uint8_t { automatic, host, cuda, nccl, nvshmem };

SYMMEM_API std::string_view to_string(DataType type) noexcept;
SYMMEM_API std::string_view to_string(ReduceOp op) noexcept;
SYMMEM_API std::string_view to_string(Algorithm algorithm) noexcept;
SYMMEM_API std::string_view to_string(Backend backend) noexcept;

namespace detail {

enum class TypeKind : std::uint8_t { invalid, boolean, integer, floating, complex };

struct TypeInfo {
  DataType type = {};
  std::size_t size = 0;
  std::size_t alignment = 0;
  TypeKind kind = TypeKind::invalid;
  int exponent_bits = 0;
  std::string_view spellings = "invalid";
};

inline constexpr TypeInfo kTypes[] = {
#define SYMMEM_ROW(name, T, kind, exponent_bits, dlpack, spellings) \
  {DataType::name, sizeof(T), alignof(T), TypeKind::kind, exponent_bits, spellings},
    SYMMEM_DATA_TYPES(SYMMEM_ROW)
#undef SYMMEM_ROW
};
inline constexpr std::size_t kTypeCount = sizeof(kTypes) / sizeof(TypeInfo);

constexpr TypeInfo info_of(DataType type) noexcept {
  const auto row = static_cast<std::size_t>(type);
  return row < kTypeCount ? kTypes[row] : TypeInfo{};
}

template <class Element>
constexpr std::optional<DataType> find_data_type() noexcept {
#define SYMMEM_ROW(name, T, ...) \
  if (std::is_same_v<Element, T>) return DataType::name;
  SYMMEM_DATA_TYPES(SYMMEM_ROW)
#undef SYMMEM_ROW
  return std::nullopt;
}

}  // namespace detail

/// Bytes per element; 0 for a value that is not a DataType.
constexpr std::size_t size_of(DataType type) noexcept {
  // A switch, unlike the table, can be used in kernels.
  switch (type) {
#define SYMMEM_ROW(name, T, ...) \
  case DataType::name: return sizeof(T);
    SYMMEM_DATA_TYPES(SYMMEM_ROW)  // NOLINT(bugprone-branch-clone)
#undef SYMMEM_ROW
  }
  return 0;
}

/// False for the complex types.
constexpr bool is_floating(DataType type) noexcept {
  switch (type) {
#define SYMMEM_ROW(name, T, kind, ...) \
  case DataType::name: return detail::TypeKind::kind == detail::TypeKind::floating;
    SYMMEM_DATA_TYPES(SYMMEM_ROW)  // NOLINT(bugprone-branch-clone)
#undef SYMMEM_ROW
  }
  return false;
}

/// The DataType of a C++ type. Specialise it for your own narrow floats.
template <class T>
inline constexpr std::optional<DataType> kDataTypeOf = detail::find_data_type<T>();

/// Host memory, or one CUDA device.
class Device {
 public:
  constexpr Device() = default;
  static constexpr Device host() noexcept { return {}; }
  static constexpr Device cuda(int index = 0) noexcept {
    Device device;
    device.is_cuda_ = true;
    device.index_ = index;
    return device;
  }

  [[nodiscard]] constexpr bool is_cuda() const noexcept { return is_cuda_; }
  /// The CUDA ordinal; 0 for the host.
  [[nodiscard]] constexpr int index() const noexcept { return index_; }
  constexpr bool operator==(const Device&) const = default;

 private:
  int index_ = 0;
  bool is_cuda_ = false;
};

/// A cudaStream_t or CUstream; null is the default stream. Host groups ignore it.
using Stream = CUstream_st*;

using Duration = std::chrono::nanoseconds;

/// What every operation takes as its last argument.
struct Options {
  Stream stream = nullptr;
  /// Collectives on different lanes progress independently. See GroupOptions::lanes.
  int lane = 0;
  /// How long one wait may last; the group's timeout if unset.
  std::optional<Duration> timeout = std::nullopt;
  Algorithm algorithm = Algorithm::automatic;
  /// The most thread blocks that a kernel may use; 0 lets the library choose.
  int max_blocks = 0;
};

}  // namespace symmem
