#pragma once

#include <cstddef>
#include <cstdint>

#include "exec/cuda/reducers.cuh"
#include "protocol/call.hpp"

// The GPU's inner loops. Sources and destinations are functions from an index to a pointer.
namespace symmem::detail {

inline constexpr std::uint32_t kVectorBytes = sizeof(ulonglong2);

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

__device__ __forceinline__ std::uintptr_t number_of(const void* pointer) {
  return reinterpret_cast<std::uintptr_t>(pointer);
}

/// Some of a block's threads, which go through a range of bytes together and never synchronise.
template <class Reducer>
struct ThreadGroup {
  Reducer reducer;
  std::uint32_t member;
  std::uint32_t size;

  /// In rank order.
  template <class Source, class Destination>
  __device__ __forceinline__ void reduce(Source source, int sources, Destination destination,
                                         int destinations, std::size_t bytes, Reuse reuse) const {
    // Vectors wherever all pointers are aligned alike; single elements for the rest.
    const std::uintptr_t first = number_of(source(0));
    std::uintptr_t skew = 0;
#pragma unroll 1
    for (int i = 1; i < sources; ++i) skew |= first ^ number_of(source(i));
#pragma unroll 1
    for (int i = 0; i < destinations; ++i) skew |= first ^ number_of(destination(i));
    const std::size_t to_boundary = -first % kVectorBytes;
    const std::size_t head = skew % kVectorBytes != 0 || to_boundary > bytes ? bytes : to_boundary;
    const std::size_t body = (bytes - head) / kVectorBytes * kVectorBytes;

    // Each shape keeps eight loads in flight per thread.
    if constexpr (std::is_same_v<Reducer, Passthrough>) {
      // A copy's other side is the caller's memory, which would push the staging area out of the
      // cache.
      vectors<1, 8>(source, sources, destination, destinations, head, head + body,
                    reuse == Reuse::soon ? Streams::loads : Streams::stores);
    } else if constexpr (!Reducer::kUnrolled) {
      vectors<4, 1>(source, sources, destination, destinations, head, head + body);
    } else if (sources <= 2) {
      vectors<2, 4>(source, sources, destination, destinations, head, head + body);
    } else if (sources <= 4) {
      vectors<4, 2>(source, sources, destination, destinations, head, head + body);
    } else {
      vectors<8, 1>(source, sources, destination, destinations, head, head + body);
    }

    const int element = reducer.element_bytes();
#pragma unroll 1
    for (std::size_t index = member * element; index < bytes - body; index += size * element) {
      const std::size_t at = index < head ? index : index + body;
      Accumulator total{};
#pragma unroll 1
      for (int i = 0; i < sources; ++i) {
        total = accumulate(i, total, load_element(source(i) + at, element));
      }
      const std::uint64_t result = reducer.finish(total);
#pragma unroll 1
      for (int i = 0; i < destinations; ++i) store_element(destination(i) + at, result, element);
    }
  }

  __device__ __forceinline__ void copy(const std::byte* from, std::byte* to, std::size_t bytes,
                                       Reuse reuse) const {
    if (from != to && bytes != 0)
      fan_out(
          from, [&](int) { return to; }, 1, bytes, reuse);
  }

  /// A copy to several places, which reads once.
  template <class Destination>
  __device__ __forceinline__ void fan_out(const std::byte* from, Destination destination,
                                          int destinations, std::size_t bytes, Reuse reuse) const {
    std::uintptr_t bits = number_of(from) | bytes | sizeof(std::uint64_t);
#pragma unroll 1
    for (int i = 0; i < destinations; ++i) bits |= number_of(destination(i));
    ThreadGroup<Passthrough>{Passthrough(static_cast<int>(bits & -bits)), member, size}.reduce(
        [&](int) { return from; }, 1, destination, destinations, bytes, reuse);
  }

  /// A thread takes four elements, so that a warp's stores are whole lines.
  template <class Source, class Destination>
  __device__ __forceinline__ void sum_wide(Source source, int ranks, Destination destination,
                                           std::size_t count) const {
    using T = typename Reducer::Element;
    if constexpr (std::is_same_v<T, float>) {
      reduce(source, ranks, destination, ranks, count * sizeof(T), Reuse::soon);
    } else {
      std::uintptr_t bits = 0;
#pragma unroll 1
      for (int i = 0; i < ranks; ++i) bits |= number_of(source(i));
      const auto body =
          static_cast<std::uint32_t>(bits % sizeof(std::uint64_t) == 0 ? count / 4 * 4 : 0);
      if (ranks <= 4) {
        wide_words<4, 4>(source, ranks, destination, body);
      } else {
        wide_words<8, 2>(source, ranks, destination, body);
      }
#pragma unroll 1
      for (std::uint32_t index = body + member; index < count; index += size) {
        Accumulator total{};
#pragma unroll 1
        for (int i = 0; i < ranks; ++i) {
          total = accumulate(i, total, load_element(source(i) + index * sizeof(T), sizeof(T)));
        }
#pragma unroll 1
        for (int i = 0; i < ranks; ++i) {
          reinterpret_cast<float*>(destination(i))[index] = total.values[0];
        }
      }
    }
  }

 private:
  using Accumulator = typename Reducer::Accumulator;

  /// Which accesses are the first to leave the cache.
  enum class Streams : std::uint8_t { none, loads, stores };

  /// Each thread loads `kDepth` vectors from `kBatch` sources before it uses any. With a depth
  /// above one, a single batch covers all sources.
  template <int kBatch, int kDepth, class Source, class Destination>
  __device__ __forceinline__ void vectors(Source source, int sources, Destination destination,
                                          int destinations, std::size_t begin, std::size_t end,
                                          Streams streams = Streams::none) const {
    const std::uint32_t stride = size * kVectorBytes;
#pragma unroll 1
    for (std::size_t at = begin + member * kVectorBytes; at < end; at += kDepth * stride) {
      const auto left = static_cast<std::uint32_t>(min(end - at, std::size_t{kDepth * stride}));
      Accumulator low[kDepth] = {};
      Accumulator high[kDepth] = {};
#pragma unroll 1
      for (int first = 0; first < (kDepth > 1 ? 1 : sources); first += kBatch) {
        ulonglong2 loaded[kDepth][kBatch] = {};
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (first + i >= sources) break;
          const std::byte* from = source(first + i) + at;
#pragma unroll
          for (int d = 0; d < kDepth; ++d) {
            if (d * stride >= left) break;
            const auto* vector = reinterpret_cast<const ulonglong2*>(from + d * stride);
            loaded[d][i] = streams == Streams::loads ? __ldcs(vector) : __ldcg(vector);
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
      for (int d = 0; d < kDepth; ++d) {
        results[d] = {reducer.finish(low[d]), reducer.finish(high[d])};
      }
#pragma unroll 1
      for (int i = 0; i < destinations; ++i) {
        std::byte* to = destination(i) + at;
#pragma unroll
        for (int d = 0; d < kDepth; ++d) {
          if (d * stride >= left) break;
          auto* vector = reinterpret_cast<ulonglong2*>(to + d * stride);
          streams == Streams::stores ? __stcs(vector, results[d]) : __stcg(vector, results[d]);
        }
      }
    }
  }

  /// As vectors() does, for words of four narrow floats.
  template <int kBatch, int kDepth, class Source, class Destination>
  __device__ __forceinline__ void wide_words(Source source, int ranks, Destination destination,
                                             std::uint32_t count) const {
    const std::uint32_t words = count / 4;
#pragma unroll 1
    for (std::uint32_t at = member; at < words; at += kDepth * size) {
      Accumulator totals[kDepth] = {};
#pragma unroll 1
      for (int first = 0; first < (kBatch == 4 ? 1 : ranks); first += kBatch) {
        unsigned long long loaded[kBatch][kDepth] = {};
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (first + i >= ranks) break;
          const auto* from = reinterpret_cast<const unsigned long long*>(source(first + i)) + at;
#pragma unroll
          for (int d = 0; d < kDepth; ++d) {
            if (at + d * size < words) loaded[i][d] = __ldcs(from + d * size);
          }
        }
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (first + i >= ranks) break;
#pragma unroll
          for (int d = 0; d < kDepth; ++d)
            totals[d] = accumulate(first + i, totals[d], loaded[i][d]);
        }
      }
#pragma unroll 1
      for (int i = 0; i < ranks; ++i) {
        float4* to = reinterpret_cast<float4*>(destination(i)) + at;
#pragma unroll
        for (int d = 0; d < kDepth; ++d) {
          if (at + d * size < words) __stcg(to + d * size, bits_as<float4>(totals[d]));
        }
      }
    }
  }

  __device__ __forceinline__ Accumulator accumulate(int index, Accumulator total,
                                                    std::uint64_t word) const {
    return index == 0 ? reducer.start(word) : reducer.add(total, word);
  }
};

}  // namespace symmem::detail
