#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include <symmem/export.hpp>

struct CUstream_st;

namespace symmem {

enum class DataType : std::uint8_t {
  float32,
  float64,
  float16,
  bfloat16,
  int8,
  uint8,
  int32,
  int64,
};

enum class ReduceOp : std::uint8_t { sum, avg, product, min, max, bit_and, bit_or, bit_xor };

/// How a collective moves its data. Every choice but `multicast` gives the same bits.
enum class Algorithm : std::uint8_t {
  automatic,
  packet,    ///< Data travels beside its flag. Any memory, small sizes.
  one_shot,  ///< Ranks read the inputs where they lie. Needs a symmetric input.
  two_shot,  ///< Every rank reduces one slice for all. Needs symmetric operands.
  staged,    ///< Chunks pass through the lane's scratch. Any memory, any size.
  /// Through the switch, which sums in an order of its own. Where that cannot be done, `automatic`.
  multicast,
  /// all_gather and reduce_scatter by the GPU's copy engines. Needs a symmetric input.
  copy_engine,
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

/// Bytes per element; 0 for a value that is not a DataType.
constexpr std::size_t size_of(DataType type) noexcept {
  switch (type) {
    case DataType::int8:
    case DataType::uint8: return 1;
    case DataType::float16:
    case DataType::bfloat16: return 2;
    case DataType::float32:
    case DataType::int32: return 4;
    case DataType::float64:
    case DataType::int64: return 8;
  }
  return 0;
}

constexpr bool is_floating(DataType type) noexcept {
  return type <= DataType::bfloat16;
}

/// Storage for the 16-bit floats, laid out as CUDA's __half and __nv_bfloat16.
struct Float16 {
  std::uint16_t bits;
};
struct BFloat16 {
  std::uint16_t bits;
};

/// The DataType of a C++ type. Specialise it for your own 16-bit floats.
template <class T>
inline constexpr std::optional<DataType> kDataTypeOf = std::nullopt;
template <>
inline constexpr std::optional<DataType> kDataTypeOf<float> = DataType::float32;
template <>
inline constexpr std::optional<DataType> kDataTypeOf<double> = DataType::float64;
template <>
inline constexpr std::optional<DataType> kDataTypeOf<Float16> = DataType::float16;
template <>
inline constexpr std::optional<DataType> kDataTypeOf<BFloat16> = DataType::bfloat16;
template <>
inline constexpr std::optional<DataType> kDataTypeOf<std::int8_t> = DataType::int8;
template <>
inline constexpr std::optional<DataType> kDataTypeOf<std::uint8_t> = DataType::uint8;
template <>
inline constexpr std::optional<DataType> kDataTypeOf<std::int32_t> = DataType::int32;
template <>
inline constexpr std::optional<DataType> kDataTypeOf<std::int64_t> = DataType::int64;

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
