// A Jacobi solver whose ranks each own a band of rows, and write their edge rows straight into
// their neighbours' halos. All steps run in one kernel. g++ builds it for the CPU, nvcc for GPUs.
//   symmem run -n 4 -- example_jacobi
//   symmem run -n 4 -- example_jacobi_cuda

#include <algorithm>
#include <cstddef>
#include <cstdio>
#include <exception>
#include <span>
#include <utility>
#include <vector>

#include "launch.hpp"

constexpr int kSteps = 20;
constexpr int kColumns = 64;
/// The cells that a rank owns. Its grid has a row of halo before them, and one after.
constexpr int kBand = 16 * kColumns;
constexpr int kGrid = kBand + 2 * kColumns;

/// A cell's next value. The first and the last column are fixed.
SYMMEM_INLINE float relax(const float* grid, int at) {
  if (at % kColumns == 0 || at % kColumns == kColumns - 1) return grid[at];
  return (grid[at - 1] + grid[at + 1] + grid[at - kColumns] + grid[at + kColumns]) / 4;
}

struct Solver {
  /// Two grids, which take turns at being read and written.
  symmem::device::WindowView<float> window;

  SYMMEM_INLINE void operator()(const symmem::device::ThisBlock& block) const {
    using symmem::device::signal;
    using symmem::device::wait;
    const int above = window.rank - 1;
    const int below = window.rank + 1;
    const bool has_above = above >= 0;
    const bool has_below = below < window.world_size;

    for (int step = 0; step < kSteps; ++step) {
      const int from = step % 2 * kGrid;
      const int to = kGrid - from;
      for (int at = kColumns + block.thread(); at < kColumns + kBand; at += block.threads()) {
        const float value = relax(window.local() + from, at);
        window.local()[to + at] = value;
        if (has_above && at < 2 * kColumns) window.peer(above)[to + at + kBand] = value;
        if (has_below && at >= kBand) window.peer(below)[to + at - kBand] = value;
      }
      block.sync();
      // One signal says both that the halo has arrived, and that the old grid may be overwritten.
      if (has_above && !signal(block, window, above)) return;
      if (has_below && !signal(block, window, below)) return;
      if (has_above && !wait(block, window, above)) return;
      if (has_below && !wait(block, window, below)) return;
    }
  }
};

std::vector<float> solve_serially(std::vector<float> grid) {
  std::vector<float> next = grid;
  for (int step = 0; step < kSteps; ++step) {
    for (int at = kColumns; at + kColumns < std::ssize(grid); ++at)
      next[at] = relax(grid.data(), at);
    std::swap(grid, next);
  }
  return grid;
}

int main() try {
  const auto group = symmem::Group::from_environment({.device = this_device()});
  std::vector<float> whole(group.size() * kBand + 2 * kColumns);
  for (std::size_t at = 0; at < whole.size(); ++at) whole[at] = static_cast<float>(at * at % 101);
  const auto own_part = [&](const std::vector<float>& cells) {
    return std::span(cells).subspan(static_cast<std::size_t>(group.rank()) * kBand, kGrid);
  };

  const auto grids = group.allocate<float>(std::size_t{2} * kGrid);
  const auto window = group.rendezvous(grids);
  symmem::copy(group, own_part(whole), grids.slice(0, kGrid));
  symmem::copy(group, own_part(whole), grids.slice(kGrid, kGrid));
  symmem::barrier(group);  // Or these copies could land on a neighbour's first halo.
  launch(1, Solver{window.view()});

  static_assert(kSteps % 2 == 0, "the last step writes the first grid");
  std::vector<float> result(kGrid);
  symmem::copy(group, grids.slice(0, kGrid), result);
  group.synchronize();

  const std::vector<float> serial = solve_serially(whole);
  const bool is_right = std::ranges::equal(result, own_part(serial));
  std::printf("rank %d: %s\n", group.rank(), is_right ? "right" : "wrong");
  return is_right ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
