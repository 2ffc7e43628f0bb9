#pragma once

#include <cstdint>

#include <symmem/device/config.hpp>
#include <symmem/device/watch.hpp>
#include <symmem/types.hpp>

namespace symmem::detail {

using device::detail::Operation;
using device::detail::Signature;
using device::detail::Status;

/// Where an operand lies on its own rank: a slot of the group's table of segments, and an offset in
/// that rank's segment there. Slot 0 is not used.
using Location = std::uint64_t;
inline constexpr Location kOrdinaryMemory = 0;
inline constexpr int kSlotShift = 48;
inline constexpr std::size_t kSegmentSlots = std::size_t{1} << (64 - kSlotShift);

/// A Signature's exact values. They are packed, so that no mismatch can slip through and an
/// error can quote both sides.
struct SignatureFields {
  Operation operation = {};
  DataType type = {};
  ReduceOp op = {};
  /// Of the CommonPlan.
  Algorithm algorithm = {};
  int blocks = 1;
  int root = 0;
  /// Calls that this rank has rejected on the lane. Added by the running code, in stream order.
  std::uint32_t rejected = 0;
  std::uint64_t count = 0;
  /// A digest of what only some operations have: rows, strides, lists of tiles.
  std::uint64_t shape = 0;

  // The rest is each rank's own, and differences in it are no error. See Exchange.
  Algorithm own_algorithm = {};
  int own_blocks = 0;
  bool overwrites_input = false;
  Location input = kOrdinaryMemory;
  Location output = kOrdinaryMemory;
};

static_assert(kTypeCount <= 64, "a signature has six bits for the type");

inline constexpr int kRejectedShift = 38;
/// In word 1, the rank's own plan lies above the count.
inline constexpr int kOwnPlanShift = 50;

inline Signature pack(const SignatureFields& fields) noexcept {
  const auto at = [](auto value, int shift) { return static_cast<std::uint64_t>(value) << shift; };
  return {{at(fields.operation, 0) | at(fields.type, 6) | at(fields.op, 12) |
               at(fields.algorithm, 16) | at(fields.blocks, 20) | at(fields.root, 30) |
               at(fields.rejected, kRejectedShift),
           fields.count | at(fields.own_algorithm, kOwnPlanShift) | at(fields.own_blocks, 54) |
               at(fields.overwrites_input, 63),
           fields.input, fields.output, fields.shape}};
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
          .count = signature.words[1] % (std::uint64_t{1} << kOwnPlanShift),
          .shape = signature.words[4],
          .own_algorithm = static_cast<Algorithm>(signature.words[1] >> kOwnPlanShift & 0xF),
          .own_blocks = static_cast<int>(signature.words[1] >> 54 & 0x1FF),
          .overwrites_input = signature.words[1] >> 63 != 0,
          .input = signature.words[2],
          .output = signature.words[3]};
}

}  // namespace symmem::detail
