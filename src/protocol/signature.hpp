#pragma once

#include <cstdint>

#include <symmem/device/config.hpp>
#include <symmem/device/watch.hpp>
#include <symmem/types.hpp>

namespace symmem::detail {

using device::detail::Operation;
using device::detail::Signature;
using device::detail::Status;

/// Where an operand lies in the group's symmetric address space: the same number on every rank for
/// the same element of the same buffer, and never reused for another.
using Location = std::uint64_t;
inline constexpr Location kOrdinaryMemory = 0;

/// A Signature's exact values. They are packed, so that no mismatch can slip through and an
/// error can quote both sides.
struct SignatureFields {
  Operation operation = {};
  DataType type = {};
  ReduceOp op = {};
  Algorithm algorithm = {};
  int blocks = 1;
  int root = 0;
  /// Calls that this rank has rejected on the lane. Added by the running code, in stream order.
  std::uint32_t rejected = 0;
  std::uint64_t count = 0;
  Location input = kOrdinaryMemory;
  Location output = kOrdinaryMemory;
  /// A digest of what only some operations have: rows, strides, lists of tiles.
  std::uint64_t shape = 0;
};

static_assert(kTypeCount <= 64, "a signature has six bits for the type");

inline constexpr int kRejectedShift = 38;

inline Signature pack(const SignatureFields& fields) noexcept {
  const auto at = [](auto value, int shift) { return static_cast<std::uint64_t>(value) << shift; };
  return {{at(fields.operation, 0) | at(fields.type, 6) | at(fields.op, 12) |
               at(fields.algorithm, 16) | at(fields.blocks, 20) | at(fields.root, 30) |
               at(fields.rejected, kRejectedShift),
           fields.count, fields.input, fields.output, fields.shape}};
}

inline SignatureFields unpack(const Signature& signature) noexcept {
  const auto bits = [&](int from, int to) {
    return signature.words[0] >> from & ((std::uint64_t{1} << (to - from)) - 1);
  };
  return {.operation = static_cast<Operation>(bits(0, 6)),
          .type = static_cast<DataType>(bits(6, 12)),
          .op = static_cast<ReduceOp>(bits(12, 16)),
          .algorithm = static_cast<Algorithm>(bits(16, 20)),
          .blocks = static_cast<int>(bits(20, 30)),
          .root = static_cast<int>(bits(30, kRejectedShift)),
          .rejected = static_cast<std::uint32_t>(bits(kRejectedShift, 64)),
          .count = signature.words[1],
          .input = signature.words[2],
          .output = signature.words[3],
          .shape = signature.words[4]};
}

}  // namespace symmem::detail
