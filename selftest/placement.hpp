#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace symmem::selftest {

enum class Memory : std::uint8_t { symmetric, ordinary };

/// How the ranks' symmetric operands lie, compared with each other.
enum class Arrangement : std::uint8_t {
  alike,
  /// In different buffers, at different offsets.
  shifted,
  /// The same, and the last rank's are ordinary.
  mixed,
};

/// What the root does that the other ranks do not.
enum class Root : std::uint8_t { none, sends, receives };

/// The kinds of memory that a call's input and output are in.
enum class Placement : std::uint8_t {
  symmetric,
  symmetric_in_place,
  symmetric_to_ordinary,
  ordinary_to_symmetric,
  ordinary,
  ordinary_in_place,
};

inline constexpr std::array kPlacements = {
    Placement::symmetric, Placement::symmetric_in_place,    Placement::symmetric_to_ordinary,
    Placement::ordinary,  Placement::ordinary_to_symmetric, Placement::ordinary_in_place};

constexpr bool has_symmetric_input(Placement placement) noexcept {
  return placement == Placement::symmetric || placement == Placement::symmetric_in_place ||
         placement == Placement::symmetric_to_ordinary;
}

constexpr bool has_symmetric_output(Placement placement) noexcept {
  return placement == Placement::symmetric || placement == Placement::symmetric_in_place ||
         placement == Placement::ordinary_to_symmetric;
}

constexpr bool is_in_place(Placement placement) noexcept {
  return placement == Placement::symmetric_in_place || placement == Placement::ordinary_in_place;
}

constexpr Memory input_memory(Placement placement) noexcept {
  return has_symmetric_input(placement) ? Memory::symmetric : Memory::ordinary;
}

constexpr Memory output_memory(Placement placement) noexcept {
  return has_symmetric_output(placement) ? Memory::symmetric : Memory::ordinary;
}

constexpr std::string_view name_of(Placement placement) noexcept {
  constexpr std::array kNames = {"symmetric to symmetric", "symmetric in place",
                                 "symmetric to ordinary",  "ordinary to symmetric",
                                 "ordinary to ordinary",   "ordinary in place"};
  return kNames[static_cast<std::size_t>(placement)];
}

}  // namespace symmem::selftest
