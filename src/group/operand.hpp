#pragma once

#include <cstddef>
#include <cstdint>

#include <symmem/array_ref.hpp>

#include "memory/address_map.hpp"
#include "protocol/call.hpp"
#include "protocol/signature.hpp"
#include "support/arithmetic.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"

// The arguments of collectives, and the checks that several make.
namespace symmem::detail {

/// Small enough that sums over ranks and chunks cannot overflow.
inline constexpr std::size_t kMostElements = std::size_t{1} << 48;

/// An array, checked and looked up.
struct Operand {
  std::byte* data;
  std::size_t bytes;
  Location location;
  /// Null for ordinary memory.
  const Region* region;
  std::byte* multicast;
  bool is_symmetric;

  /// Whether the switch can work on shards of that size in it.
  [[nodiscard]] bool suits_switch(std::size_t shard_bytes) const noexcept {
    return multicast != nullptr && (location | shard_bytes) % 16 == 0;
  }
};

struct Tile : Operand {
  std::size_t rows;
  std::size_t row_bytes;
  std::size_t pitch;
};

[[noreturn]] void reject_matrix(const ConstMatrixRef& matrix, const char* name);

/// From a matrix's first element to its last. Throws if its array does not hold them.
inline ConstArrayRef extent_of(const ConstMatrixRef& matrix, const char* name) {
  ConstArrayRef extent = matrix.array;
  if (matrix.rows > kMostElements || matrix.columns > kMostElements) reject_matrix(matrix, name);
  if (matrix.rows == 0 || matrix.columns == 0) {
    extent.count = 0;
  } else if ((matrix.rows > 1 && matrix.stride < matrix.columns) ||
             __builtin_mul_overflow(matrix.rows - 1, matrix.stride, &extent.count) ||
             __builtin_add_overflow(extent.count, matrix.columns, &extent.count) ||
             extent.count > matrix.array.count) {
    reject_matrix(matrix, name);
  }
  return extent;
}

inline bool overlap(const void* first, std::size_t first_bytes, const void* second,
                    std::size_t second_bytes) noexcept {
  const auto one = reinterpret_cast<std::uintptr_t>(first);
  const auto other = reinterpret_cast<std::uintptr_t>(second);
  return first_bytes != 0 && second_bytes != 0 &&
         (one < other ? other - one < first_bytes : one - other < second_bytes);
}

inline bool overlap(const Operand& first, const Operand& second) noexcept {
  return overlap(first.data, first.bytes, second.data, second.bytes);
}

/// Exact for tiles of one matrix, which may interleave; cautious for any others.
bool overlap(const Tile& first, const Tile& second) noexcept;

[[noreturn]] void reject_overlap(const char* first, const char* second, bool may_be_in_place);

inline void check_apart(const Operand& first, const char* first_name, const Operand& second,
                        const char* second_name) {
  if (overlap(first, second)) reject_overlap(first_name, second_name, false);
}

inline void check_same_or_apart(const Operand& first, const char* first_name, const Operand& second,
                                const char* second_name) {
  if (first.data == second.data && first.bytes == second.bytes) return;
  if (overlap(first, second)) reject_overlap(first_name, second_name, true);
}

inline void check_type(DataType type, DataType wanted, const char* name) {
  if (type == wanted) return;
  reject("the ", name, " is ", to_string(type), ", but must be ", to_string(wanted));
}

inline void check_count(std::size_t count, std::size_t wanted, const char* name) {
  if (count != wanted) reject("the ", name, " has ", count, " elements, but must have ", wanted);
}

inline void check_operator(ReduceOp op, DataType type) {
  if (!has_operator(type, op)) reject_operator(type, op);
}

inline void check_rank(int rank, std::size_t ranks, const char* name) {
  if (rank >= 0 && static_cast<std::size_t>(rank) < ranks) return;
  reject(name, ' ', rank, " is not in a group of ", ranks, "; use 0 to ", ranks - 1);
}

inline void check_axis(Axis axis) {
  if (axis != Axis::rows && axis != Axis::columns)
    reject(static_cast<int>(axis), " is not an Axis");
}

/// For two operands of one rank that are only moved. Release 0.1 moved all but its eight types as
/// bytes, so its programs may pair those with bytes; both then count as bytes.
void match_bytes(ConstArrayRef& input, ArrayRef& output) noexcept;

/// The bytes of an array that the library only copies. Throws if it cannot be one.
std::size_t bytes_to_copy(const ConstArrayRef& array, Device device, const char* name);

}  // namespace symmem::detail
