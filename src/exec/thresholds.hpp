#pragma once

#include <array>
#include <cstddef>

#include <symmem/device/config.hpp>

#include "support/rounding.hpp"

// Which algorithm runs when the caller leaves it open. Sizes are the bytes that one rank gives
// another.
namespace symmem::detail {

/// The largest sizes at which an algorithm is chosen. Above them, symmetric operands take two_shot
/// where the operation has it and else one_shot, and ordinary ones take staged.
struct Thresholds {
  int up_to_ranks;
  std::size_t packet_if_symmetric;
  std::size_t packet_otherwise;
  /// For an all-reduce whose input is symmetric, by whether its output is too.
  std::size_t one_shot_if_symmetric;
  std::size_t one_shot_otherwise;
  /// For a symmetric input; an ordinary one goes by packet_otherwise.
  std::size_t norm_packet;
  std::size_t norm_one_shot;
};

inline constexpr std::size_t kAlways = ~std::size_t{0};

// clang-format off
inline constexpr std::array<Thresholds, 4> kOnHost{{
  //          packet                    one_shot                  norm
  // ranks    symmetric    otherwise    symmetric    otherwise    packet       one_shot
  {2,         2 * kKiB,    32 * kKiB,   0,           kAlways,     2 * kKiB,    kAlways},
  {4,         1 * kKiB,    8 * kKiB,    0,           16 * kKiB,   8 * kKiB,    16 * kKiB},
  {8,         512,         4 * kKiB,    0,           8 * kKiB,    4 * kKiB,    8 * kKiB},
  {kMaxRanks, 256,         1 * kKiB,    0,           2 * kKiB,    1 * kKiB,    2 * kKiB},
}};

inline constexpr std::array<Thresholds, 4> kOnGpu{{
  {2,         256 * kKiB,  1 * kMiB,    2 * kMiB,    kAlways,     512 * kKiB,  kAlways},
  {4,         128 * kKiB,  256 * kKiB,  512 * kKiB,  1 * kMiB,    128 * kKiB,  1 * kMiB},
  {8,         64 * kKiB,   128 * kKiB,  256 * kKiB,  512 * kKiB,  32 * kKiB,   1 * kMiB},
  {kMaxRanks, 8 * kKiB,    16 * kKiB,   16 * kKiB,   32 * kKiB,   16 * kKiB,   32 * kKiB},
}};
// clang-format on

constexpr const Thresholds& thresholds_for(bool on_gpu, int ranks) {
  const Thresholds* row = (on_gpu ? kOnGpu : kOnHost).data();
  while (row->up_to_ranks < ranks) ++row;
  return *row;
}

}  // namespace symmem::detail
