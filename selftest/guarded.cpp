#include "selftest/guarded.hpp"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <ios>
#include <stdexcept>

#include "support/errors.hpp"

namespace symmem::selftest {
namespace {

/// Differs by rank, so that a copy which overruns into a peer's guard changes it.
std::byte guard_value(const RankContext& context) {
  return static_cast<std::byte>(0xA0 + context.group().rank());
}

std::uint64_t element_bits(std::span<const std::byte> array, std::size_t index, std::size_t size) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, &array[index * size], size);
  return bits;
}

}  // namespace

Verdict compare(std::span<const std::byte> actual, std::span<const std::byte> expected,
                std::size_t element_size) {
  if (actual.size() != expected.size()) {
    return detail::concat(actual.size(), " bytes, not ", expected.size());
  }
  if (actual.empty() || std::memcmp(actual.data(), expected.data(), actual.size()) == 0) return {};

  element_size = std::min(element_size, sizeof(std::uint64_t));
  const std::size_t count = actual.size() / element_size;
  std::size_t first = 0;
  std::size_t wrong = 0;
  for (std::size_t index = 0; index < count; ++index) {
    if (element_bits(actual, index, element_size) == element_bits(expected, index, element_size)) {
      continue;
    }
    if (wrong++ == 0) first = index;
  }
  return detail::concat(wrong, " of ", count, " elements differ; element ", first, " is 0x",
                        std::hex, element_bits(actual, first, element_size), ", not 0x",
                        element_bits(expected, first, element_size));
}

Guarded::Guarded(const RankContext& context, std::span<std::byte> region, std::size_t shift,
                 std::size_t bytes)
    : context_(&context) {
  const std::size_t extent = bytes + 2 * kGuardBytes;
  if (shift + extent > region.size()) throw std::length_error("an operand outgrows its region");
  extent_ = region.subspan(shift, extent);
}

std::vector<std::byte> Guarded::image(std::span<const std::byte> pattern) const {
  std::vector<std::byte> result(extent_.size(), guard_value(*context_));
  const std::size_t end = result.size() - kGuardBytes;
  for (std::size_t at = kGuardBytes; at < end; at += pattern.size()) {
    std::memcpy(&result[at], pattern.data(), std::min(pattern.size(), end - at));
  }
  return result;
}

void Guarded::write(std::span<const std::byte> pattern) const {
  context_->upload(extent_.data(), image(pattern));
}

Verdict Guarded::check(std::span<const std::byte> pattern, std::size_t element_size) const {
  const std::vector<std::byte> actual = context_->download(extent_.data(), extent_.size());
  const std::vector<std::byte> expected = image(pattern);
  const auto compare_part = [&](std::size_t offset, std::size_t bytes, std::size_t unit) {
    return compare(std::span(actual).subspan(offset, bytes),
                   std::span(expected).subspan(offset, bytes), unit);
  };
  if (!compare_part(0, kGuardBytes, 1).empty()) return "bytes before it were overwritten";
  if (!compare_part(actual.size() - kGuardBytes, kGuardBytes, 1).empty()) {
    return "bytes after it were overwritten";
  }
  return compare_part(kGuardBytes, actual.size() - 2 * kGuardBytes, element_size);
}

}  // namespace symmem::selftest
