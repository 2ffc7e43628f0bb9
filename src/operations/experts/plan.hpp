#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "operations/experts/protocol.hpp"
#include "support/rounding.hpp"

namespace symmem::detail::moe {

/// A workspace's two areas. Whatever their shapes, a dispatch writes only the first and a combine
/// only the second.
struct AreaSizes {
  std::size_t dispatch = 0;
  std::size_t combine = 0;
};

/// Where the calls of one shape put their arrays in a workspace.
struct WorkspaceLayout {
  WorkspaceLayout() = default;

  /// For a workspace whose first area has at least `dispatch_bytes`.
  WorkspaceLayout(const ExpertOptions& shape, std::size_t ranks, int most_blocks,
                  std::size_t dispatch_bytes) {
    // What a GEMM may ask of a view.
    constexpr std::size_t kAlignment = 256;
    std::size_t end = 0;
    const auto append = [&](std::size_t bytes) {
      return std::exchange(end, round_up(end + bytes, kAlignment));
    };
    append(notes_at(most_blocks) + kTopics * ranks * most_blocks * sizeof(Note));
    control_bytes = end;

    const std::size_t slots = ranks * shape.max_tokens;
    const auto blocks = static_cast<std::size_t>(most_blocks);
    // Each of a team's blocks has its own routing.
    const std::size_t entries = ranks * std::max(shape.max_tokens, blocks) * shape.top_k;
    const std::size_t row_bytes = shape.hidden * size_of(shape.type);
    routes = append(entries * sizeof(std::int32_t));
    weights = append(entries * sizeof(float));
    places = append(entries * sizeof(std::uint32_t));
    counts = append(ranks * blocks * shape.experts * sizeof(std::uint32_t));
    for (std::size_t index = 0; index < kMostPayloads; ++index) {
      payloads[index] = append(slots * (index == 0 ? row_bytes : shape.side_bytes[index - 1]));
    }
    needs.dispatch = end - control_bytes;

    end = std::max(end, control_bytes + dispatch_bytes);
    requests = append(entries * sizeof(std::int64_t));
    totals = append(ranks * blocks * ranks * sizeof(std::int64_t));
    results = append(std::max(slots, shape.max_tokens * shape.top_k) * row_bytes);
    needs.combine = end - requests;
  }

  void place_dispatch(ExpertWork& work, bool has_weights) const {
    work.routes_at = routes;
    work.weights_at = has_weights ? weights : 0;
    work.places_at = places;
    work.counts_at = counts;
    for (std::size_t index = 0; index < kMostPayloads; ++index)
      work.cargo[index].at = payloads[index];
  }

  void place_combine(ExpertWork& work) const {
    work.routes_at = requests;
    work.counts_at = totals;
    work.cargo[0].at = results;
  }

  /// These come first, and start as zeros.
  std::size_t control_bytes = 0;
  AreaSizes needs;

  std::size_t routes = 0;
  std::size_t weights = 0;
  std::size_t places = 0;
  std::size_t counts = 0;
  std::array<std::size_t, kMostPayloads> payloads = {};

  /// A packed combine's positions; otherwise how many experts each token has on the sender.
  std::size_t requests = 0;
  std::size_t totals = 0;
  std::size_t results = 0;
};

inline const Protocol* dispatch_protocol(Order order) {
  return order == Order::by_rank ? &protocols::dispatch_by_rank : &protocols::dispatch_sorted;
}

inline const Protocol* combine_protocol(Order order) {
  return order == Order::packed ? &protocols::combine_packed : &protocols::combine_ranks;
}

/// Shares the cargo out among at most that many blocks, and says how many it takes. A block stores
/// only some tens of bytes a cycle, so with few tokens rows are sliced, down to `least_slice`
/// bytes.
inline int share_among(ExpertWork& work, int most_blocks, std::size_t least_slice) {
  constexpr int kMostSliceBits = 3;
  const int teams = std::min(work.capacity, most_blocks);
  work.teams = Divisor::of(teams);
  work.slice_bits = 0;
  while (work.slice_bits < kMostSliceBits && 2 * teams << work.slice_bits <= most_blocks &&
         work.cargo[0].row_bytes / 2 >> work.slice_bits >= least_slice) {
    ++work.slice_bits;
  }
  for (int index = 0; index < work.cargo_count; ++index) {
    Cargo& cargo = work.cargo[index];
    const std::uintptr_t bits = reinterpret_cast<std::uintptr_t>(cargo.input) |
                                reinterpret_cast<std::uintptr_t>(cargo.output) | cargo.row_bytes;
    cargo.is_aligned = bits % kVector == 0;
  }
  return teams << work.slice_bits;
}

}  // namespace symmem::detail::moe
