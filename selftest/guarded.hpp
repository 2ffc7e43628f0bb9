#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "selftest/rank_context.hpp"

namespace symmem::selftest {

/// What was wrong with a case; empty if it was right.
using Verdict = std::string;

/// Names the first element that differs, with both values, and counts the others.
Verdict compare(std::span<const std::byte> actual, std::span<const std::byte> expected,
                std::size_t element_size);

/// An operand in the memory of a RankContext's device, between bytes that no call may change.
class Guarded {
 public:
  /// A multiple of every alignment that matters, so the operand is as aligned as its shift.
  static constexpr std::size_t kGuardBytes = 256;

  /// The operand starts kGuardBytes + `shift` bytes into `region`.
  Guarded(const RankContext& context, std::span<std::byte> region, std::size_t shift,
          std::size_t bytes);

  [[nodiscard]] std::byte* data() const noexcept { return extent_.data() + kGuardBytes; }

  /// Writes the guards, and `pattern` repeated over the operand.
  void write(std::span<const std::byte> pattern) const;
  /// Compares with what write() would leave.
  [[nodiscard]] Verdict check(std::span<const std::byte> pattern, std::size_t element_size) const;

 private:
  [[nodiscard]] std::vector<std::byte> image(std::span<const std::byte> pattern) const;

  const RankContext* context_;
  std::span<std::byte> extent_;
};

}  // namespace symmem::selftest
