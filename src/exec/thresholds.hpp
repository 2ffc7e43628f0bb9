#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include <symmem/device/config.hpp>

#include "support/rounding.hpp"

// Which algorithm runs when the caller leaves it open. Sizes are the bytes that one rank gives
// another. A tuning table can replace a row; see tuning_table.hpp.
namespace symmem::detail {

/// Where a group's ranks run. If any two share a GPU, it is `shared_gpu`; else if PCIe joins any
/// two, it is `pcie`.
enum class Site : std::uint8_t { host, shared_gpu, separate_gpus, pcie };

/// The largest sizes at which an algorithm is chosen. Above them, symmetric operands take two_shot
/// where the operation has it and else one_shot, and ordinary ones take staged.
struct Thresholds {
  std::size_t packet_if_symmetric;
  std::size_t packet_otherwise;
  /// For an all-reduce whose input is symmetric, by whether its output is too.
  std::size_t one_shot_if_symmetric;
  std::size_t one_shot_otherwise;
  /// For a symmetric input; an ordinary one goes by packet_otherwise.
  std::size_t norm_packet;
  std::size_t norm_one_shot;

  bool operator==(const Thresholds&) const = default;
};

using Threshold = std::size_t Thresholds::*;

struct BuiltInRow {
  template <class... Sizes>
  constexpr BuiltInRow(int ranks, Sizes... sizes)
      : up_to_ranks(ranks), thresholds{static_cast<std::size_t>(sizes)...} {}

  int up_to_ranks;
  Thresholds thresholds;
};

inline constexpr std::size_t kAlways = ~std::size_t{0};

// clang-format off
inline constexpr std::array<BuiltInRow, 4> kOnHost{{
  //          packet                    one_shot                  norm
  // ranks    symmetric    otherwise    symmetric    otherwise    packet       one_shot
  {2,         2 * kKiB,    16 * kKiB,   0,           8 * kKiB,    256,         kAlways},
  {4,         1 * kKiB,    8 * kKiB,    0,           16 * kKiB,   8 * kKiB,    16 * kKiB},
  {8,         512,         4 * kKiB,    0,           8 * kKiB,    4 * kKiB,    8 * kKiB},
  {kMaxRanks, 256,         1 * kKiB,    0,           2 * kKiB,    1 * kKiB,    2 * kKiB},
}};

inline constexpr std::array<BuiltInRow, 4> kOnSharedGpu{{
  {2,         1 * kMiB,    2 * kMiB,    2 * kMiB,    kAlways,     1 * kMiB,    kAlways},
  {4,         1 * kMiB,    2 * kMiB,    1 * kMiB,    kAlways,     512 * kKiB,  kAlways},
  {8,         512 * kKiB,  1 * kMiB,    256 * kKiB,  512 * kKiB,  256 * kKiB,  kAlways},
  {kMaxRanks, 8 * kKiB,    16 * kKiB,   16 * kKiB,   32 * kKiB,   16 * kKiB,   32 * kKiB},
}};

// Not measured, but after the crossovers that others publish for NVLink:
// - one_shot: vLLM's custom all-reduce leaves it at 512 KiB on 4 ranks and 256 KiB on 8, and
//   PyTorch's IntraNodeComm at 256 KiB. On 2 ranks it moves no more bytes than two_shot. The figure
//   is doubled where the alternative costs more: staged copies, and the norm trades float32 sums.
// - packet: MSCCL++ sends packets in two shots up to 1 MiB; half of that where a direct form exists.
inline constexpr std::array<BuiltInRow, 4> kOnSeparateGpus{{
  {2,         512 * kKiB,  1 * kMiB,    2 * kMiB,    kAlways,     512 * kKiB,  kAlways},
  {4,         512 * kKiB,  1 * kMiB,    512 * kKiB,  1 * kMiB,    512 * kKiB,  1 * kMiB},
  {8,         512 * kKiB,  1 * kMiB,    256 * kKiB,  512 * kKiB,  256 * kKiB,  512 * kKiB},
  {kMaxRanks, 8 * kKiB,    16 * kKiB,   16 * kKiB,   32 * kKiB,   16 * kKiB,   32 * kKiB},
}};

// Not measured either. PCIe carries a tenth of NVLink's bytes in the time of a crossing, and a read
// is far slower than a write. So packets, which only write, go as far as they fit, and one_shot,
// which reads everything from everyone, is left to two ranks, where it moves no more.
inline constexpr std::array<BuiltInRow, 4> kOnPcie{{
  {2,         1 * kMiB,    1 * kMiB,    0,           kAlways,     1 * kMiB,    kAlways},
  {4,         1 * kMiB,    1 * kMiB,    0,           0,           1 * kMiB,    0},
  {8,         1 * kMiB,    1 * kMiB,    0,           0,           512 * kKiB,  0},
  {kMaxRanks, 16 * kKiB,   16 * kKiB,   0,           0,           16 * kKiB,   0},
}};
// clang-format on

constexpr const Thresholds& built_in_thresholds(Site site, int ranks) {
  const BuiltInRow* row = site == Site::host         ? kOnHost.data()
                          : site == Site::shared_gpu ? kOnSharedGpu.data()
                          : site == Site::pcie       ? kOnPcie.data()
                                                     : kOnSeparateGpus.data();
  while (row->up_to_ranks < ranks) ++row;
  return row->thresholds;
}

/// What a link carries in the time of one crossing.
constexpr std::size_t crossing_bytes_at(Site site) {
  return (site == Site::pcie ? 48 : site == Site::shared_gpu ? 256 : 384) * kKiB;
}

/// Where ranks take turns on the cores, each barrier costs a round of the scheduler. That outweighs
/// the packets' extra copies for much longer.
constexpr Thresholds on_too_few_cores(int ranks) {
  Thresholds sizes = built_in_thresholds(Site::host, ranks);
  sizes.packet_if_symmetric = 128 * kKiB / std::max(ranks, 8);
  sizes.packet_otherwise = std::max(sizes.packet_otherwise, sizes.packet_if_symmetric);
  return sizes;
}

}  // namespace symmem::detail
