#pragma once

#include <cstddef>
#include <cstdint>

// One block's rank-order reduction of a range of bytes. Sources and destinations are functions
// from an index to a pointer.
namespace symmem::detail {

inline constexpr std::size_t kVectorBytes = sizeof(ulonglong2);

__device__ __forceinline__ std::uint64_t load_element(const std::byte* from, int bytes) {
  switch (bytes) {
    case 1: return *reinterpret_cast<const std::uint8_t*>(from);
    case 2: return *reinterpret_cast<const std::uint16_t*>(from);
    case 4: return *reinterpret_cast<const std::uint32_t*>(from);
    default: return *reinterpret_cast<const std::uint64_t*>(from);
  }
}

__device__ __forceinline__ void store_element(std::byte* to, std::uint64_t value, int bytes) {
  switch (bytes) {
    case 1: *reinterpret_cast<std::uint8_t*>(to) = static_cast<std::uint8_t>(value); break;
    case 2: *reinterpret_cast<std::uint16_t*>(to) = static_cast<std::uint16_t>(value); break;
    case 4: *reinterpret_cast<std::uint32_t*>(to) = static_cast<std::uint32_t>(value); break;
    default: *reinterpret_cast<std::uint64_t*>(to) = value;
  }
}

/// `kMostSources` bounds `sources`, so that a copy compiles to one loop.
template <int kMostSources, class Reducer, class Source, class Destination>
struct BlockReduce {
  const Reducer& reducer;
  Source source;
  int sources;
  Destination destination;
  int destinations;

  /// Vectors wherever all pointers are aligned alike; single elements for the rest.
  __device__ __forceinline__ void run(std::size_t bytes) const {
    const auto first = reinterpret_cast<std::uintptr_t>(source(0));
    std::uintptr_t skew = 0;
#pragma unroll 1
    for (int i = 1; i < sources; ++i) skew |= first ^ reinterpret_cast<std::uintptr_t>(source(i));
#pragma unroll 1
    for (int i = 0; i < destinations; ++i) {
      skew |= first ^ reinterpret_cast<std::uintptr_t>(destination(i));
    }
    const std::size_t to_boundary = -first % kVectorBytes;
    const std::size_t head = skew % kVectorBytes != 0 || to_boundary > bytes ? bytes : to_boundary;
    const std::size_t body = (bytes - head) / kVectorBytes * kVectorBytes;

    // Each shape keeps eight loads in flight per thread.
    if constexpr (kMostSources == 1) {
      vectors<1, 8>(head, head + body);
    } else if constexpr (!Reducer::kUnrolled) {
      vectors<2, 1>(head, head + body);
    } else if (sources <= 2) {
      vectors<2, 4>(head, head + body);
    } else if (sources <= 4) {
      vectors<4, 2>(head, head + body);
    } else {
      vectors<8, 1>(head, head + body);
    }
    elements(head, body, bytes - body);
  }

 private:
  using Accumulator = typename Reducer::Accumulator;

  /// Each thread loads `kDepth` vectors from `kBatch` sources before it uses any. With a depth
  /// above one, a single batch covers all sources.
  template <int kBatch, int kDepth>
  __device__ __forceinline__ void vectors(std::size_t begin, std::size_t end) const {
    const std::uint32_t stride = blockDim.x * kVectorBytes;
    for (std::size_t at = begin + threadIdx.x * kVectorBytes; at < end; at += kDepth * stride) {
      Accumulator low[kDepth] = {};
      Accumulator high[kDepth] = {};
#pragma unroll 1
      for (int first = 0; first < (kDepth > 1 ? 1 : sources); first += kBatch) {
        ulonglong2 loaded[kDepth][kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (first + i >= sources) break;
          const std::byte* from = source(first + i) + at;
#pragma unroll
          for (int d = 0; d < kDepth; ++d) {
            if (at + d * stride >= end) break;
            loaded[d][i] = __ldcg(reinterpret_cast<const ulonglong2*>(from + d * stride));
          }
        }
#pragma unroll
        for (int d = 0; d < kDepth; ++d) {
#pragma unroll
          for (int i = 0; i < kBatch; ++i) {
            if (first + i >= sources) break;
            low[d] = accumulate(first + i, low[d], loaded[d][i].x);
            high[d] = accumulate(first + i, high[d], loaded[d][i].y);
          }
        }
      }
      ulonglong2 results[kDepth];
#pragma unroll
      for (int d = 0; d < kDepth; ++d)
        results[d] = {reducer.finish(low[d]), reducer.finish(high[d])};
#pragma unroll 1
      for (int i = 0; i < destinations; ++i) {
        std::byte* to = destination(i) + at;
#pragma unroll
        for (int d = 0; d < kDepth; ++d) {
          if (at + d * stride >= end) break;
          __stcg(reinterpret_cast<ulonglong2*>(to + d * stride), results[d]);
        }
      }
    }
  }

  /// The `bytes` that lie before and after the `body` of vectors.
  __device__ __forceinline__ void elements(std::size_t head, std::size_t body,
                                           std::size_t bytes) const {
    const int size = reducer.element_bytes();
#pragma unroll 1
    for (std::size_t index = threadIdx.x * size; index < bytes; index += blockDim.x * size) {
      const std::size_t at = index < head ? index : index + body;
      Accumulator total{};
#pragma unroll 1
      for (int i = 0; i < sources; ++i) {
        total = accumulate(i, total, load_element(source(i) + at, size));
      }
      const std::uint64_t result = reducer.finish(total);
#pragma unroll 1
      for (int i = 0; i < destinations; ++i) store_element(destination(i) + at, result, size);
    }
  }

  __device__ __forceinline__ Accumulator accumulate(int index, Accumulator total,
                                                    std::uint64_t word) const {
    return index == 0 ? reducer.start(word) : reducer.add(total, word);
  }
};

}  // namespace symmem::detail
