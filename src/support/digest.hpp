#pragma once

#include <cstdint>

namespace symmem::detail {

/// Folds values into a digest. Each step is a bijection of both its arguments, so a single
/// differing value always changes the result.
template <class... Values>
constexpr std::uint64_t digest_of(std::uint64_t digest, Values... values) noexcept {
  const auto fold = [&](std::uint64_t value) {
    digest = (digest ^ value) * 0x9E3779B97F4A7C15 + 1;
    digest ^= digest >> 32;
  };
  (fold(static_cast<std::uint64_t>(values)), ...);
  return digest;
}

}  // namespace symmem::detail
