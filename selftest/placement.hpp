#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace symmem::selftest {

enum class Memory : std::uint8_t { symmetric, ordinary };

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
  switch (placement) {
    case Placement::symmetric: return "symmetric to symmetric";
    case Placement::symmetric_in_place: return "symmetric in place";
    case Placement::symmetric_to_ordinary: return "symmetric to ordinary";
    case Placement::ordinary_to_symmetric: return "ordinary to symmetric";
    case Placement::ordinary: return "ordinary to ordinary";
    case Placement::ordinary_in_place: return "ordinary in place";
  }
  return "unknown";
}

}  // namespace symmem::selftest
