#pragma once

#include "exec/cpu/simd/vector.hpp"

// Partial vectors without byte masks: one access for each bit set in the length. They are put
// together in registers, since a wide load from a patched buffer would stall on the narrow stores.
namespace symmem::detail::simd {
namespace {

static_assert(std::endian::native == std::endian::little);

using WordPair = Vector<std::uint64_t, 16>;

inline std::uint64_t load_under_8(const std::byte* from, std::size_t bytes) {
  std::uint64_t word = 0;
  if (bytes & 1) word = load<std::uint8_t>(from + (bytes & 6));
  if (bytes & 2) word = word << 16 | load<std::uint16_t>(from + (bytes & 4));
  if (bytes & 4) word = word << 32 | load<std::uint32_t>(from);
  return word;
}

inline void store_under_8(std::byte* to, std::uint64_t word, std::size_t bytes) {
  if (bytes & 4) {
    store(to, static_cast<std::uint32_t>(word));
    word >>= 32;
  }
  if (bytes & 2) {
    store(to + (bytes & 4), static_cast<std::uint16_t>(word));
    word >>= 16;
  }
  if (bytes & 1) store(to + (bytes & 6), static_cast<std::uint8_t>(word));
}

inline WordPair load_under_16(const std::byte* from, std::size_t bytes) {
  const std::uint64_t rest = load_under_8(from + (bytes & 8), bytes & 7);
  return bytes & 8 ? WordPair{load<std::uint64_t>(from), rest} : WordPair{rest, 0};
}

inline void store_under_16(std::byte* to, WordPair words, std::size_t bytes) {
  if (bytes & 8) store<std::uint64_t>(to, words[0]);
  store_under_8(to + (bytes & 8), bytes & 8 ? words[1] : words[0], bytes & 7);
}

}  // namespace
}  // namespace symmem::detail::simd
