#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>

#include "peers.hpp"

// The peers' own launchers size a grid for a whole GPU, which hangs ranks that share one. These
// launch the same kernels on grids that fit.
namespace peers {

/// The kernels move 16 bytes at a time.
inline constexpr int kRowVectors = kHidden / 8;
inline constexpr std::size_t kRowBytes = kHidden * 2;

inline void check(cudaError_t result) {
  if (result != cudaSuccess) throw std::runtime_error(cudaGetErrorString(result));
}

inline int blocks_for(int items, int threads) {
  return (items + threads - 1) / threads;
}

inline int multiprocessors() {
  int device = 0;
  int count = 0;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device));
  return count;
}

/// The initial contents of a buffer.
template <class T>
std::vector<std::byte> bytes_of(const std::vector<T>& values) {
  std::vector<std::byte> bytes(values.size() * sizeof(T));
  std::memcpy(bytes.data(), values.data(), bytes.size());
  return bytes;
}

template <class Make>
Variants with_rank_count(const Rank& rank, const Make& make) {
  if (rank.ranks == 2) return make.template operator()<2>();
  if (rank.ranks == 4) return make.template operator()<4>();
  if (rank.ranks == 8) return make.template operator()<8>();
  throw std::invalid_argument("the peers are compiled for 2, 4 and 8 ranks; use one of those");
}

struct Shape {
  dim3 grid;
  int threads = 0;
  dim3 cluster = {};
  /// Programmatic dependent launch, for kernels that wait for the one before them themselves.
  bool overlaps = true;
  /// Whether the next launch may start before the peers' blocks have, as it does if each block has
  /// a warp with no work. A rank then holds the room of two grids.
  bool lets_next_in_early = false;

  [[nodiscard]] int blocks() const { return grid.x * grid.y; }
  [[nodiscard]] int cluster_blocks() const { return cluster.x * cluster.y; }
};

class LaunchConfig : public cudaLaunchConfig_t {
 public:
  LaunchConfig(const Shape& shape, cudaStream_t on)
      : cudaLaunchConfig_t{shape.grid, dim3(shape.threads), 0, on, attributes_, 0} {
    if (shape.cluster_blocks() > 1) {
      attributes_[numAttrs++] = {cudaLaunchAttributeClusterDimension,
                                 {},
                                 {.clusterDim = {shape.cluster.x, shape.cluster.y, 1}}};
    }
    if (shape.overlaps) {
      attributes_[numAttrs++] = {cudaLaunchAttributeProgrammaticStreamSerialization,
                                 {},
                                 {.programmaticStreamSerializationAllowed = 1}};
    }
  }
  LaunchConfig(const LaunchConfig&) = delete;

 private:
  cudaLaunchAttribute attributes_[2];
};

/// How many blocks of that shape each rank can have resident. Asking also loads the kernel, which
/// must not happen while another waits.
template <class... Parameters>
int most_blocks(const Rank& rank, void (*kernel)(Parameters...), Shape shape) {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel));
  if (shape.threads > attributes.maxThreadsPerBlock) return 0;
  const bool holds_two = shape.overlaps && shape.lets_next_in_early && rank.sharers > 1;
  const int grids = rank.sharers * (holds_two ? 2 : 1);
  int count = 0;
  if (shape.cluster_blocks() == 1) {
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&count, kernel, shape.threads, 0));
    return count * multiprocessors() / grids;
  }
  shape.grid = shape.cluster;
  shape.overlaps = false;
  const LaunchConfig config(shape, rank.stream);
  check(cudaOccupancyMaxActiveClusters(&count, kernel, &config));
  return count / grids * shape.cluster_blocks();
}

/// Adds the kernel on that shape, unless it does not fit or is there already. Returns whether it
/// did.
template <class... Parameters, class... Arguments>
bool offer(Variants& variants, const Rank& rank, const std::string& name,
           void (*kernel)(Parameters...), Shape shape, const Arguments&... arguments) {
  if (shape.lets_next_in_early && shape.blocks() > most_blocks(rank, kernel, shape))
    shape.overlaps = false;
  const std::string setting =
      name + " on " + std::to_string(shape.blocks()) + " x " + std::to_string(shape.threads);
  const bool is_new = std::ranges::count(variants, setting, &Variant::setting) == 0;
  if (!is_new || shape.blocks() == 0 || shape.blocks() > most_blocks(rank, kernel, shape)) {
    return false;
  }
  variants.push_back({setting, [=, stream = rank.stream] {
                        const LaunchConfig config(shape, stream);
                        check(cudaLaunchKernelEx(&config, kernel, arguments...));
                      }});
  return true;
}

}  // namespace peers
