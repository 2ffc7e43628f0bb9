#pragma once

#include <cstddef>
#include <cstdint>

#include <symmem/device.hpp>

#include "exec/cuda/thread_group.cuh"
#include "protocol/call.hpp"

namespace symmem::detail {

/// What one GPU thread loads and stores for the protocols.
struct ThreadAccesses : device::ThisBlock {
  __device__ __forceinline__ Packet load_packet_acquire(const Packet* from) const {
    Packet packet;
    asm volatile("ld.acquire.sys.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(packet.low), "=l"(packet.high)
                 : "l"(from)
                 : "memory");
    return packet;
  }

  /// At any alignment, unless known to be whole and aligned. Only the first `left` bytes are
  /// touched; the rest read as zero.
  template <int kCount, bool kKnownWhole = false>
  __device__ __forceinline__ Words<kCount> load(const std::byte* from, std::size_t left) const {
    // An address from a table in shared memory would otherwise take the slower, generic load.
    __builtin_assume(__isGlobal(from));
    Words<kCount> words{};
    if (__builtin_expect(is_whole<kCount, kKnownWhole>(from, left), true)) {
      if constexpr (kCount == 1) words.values[0] = *reinterpret_cast<const std::uint64_t*>(from);
#pragma unroll
      for (int i = 0; i + 1 < kCount; i += 2) {
        const ulonglong2 pair = reinterpret_cast<const ulonglong2*>(from)[i / 2];
        words.values[i] = pair.x;
        words.values[i + 1] = pair.y;
      }
      return words;
    }
    return load_bytes<kCount>(from, left);
  }

  /// Whole, aligned vectors, or anything at all unless `is_wanted`. There is no branch, and no
  /// value to merge with, so nothing waits for the load before its first use.
  template <int kCount>
  __device__ __forceinline__ Words<kCount> load_if(bool is_wanted, const std::byte* base,
                                                   std::uint32_t at) const {
    Words<kCount> words;
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      asm volatile(
          "{ .reg .pred wanted; setp.ne.u32 wanted, %3, 0;\n"
          "@wanted ld.global.v2.u64 {%0, %1}, [%2]; }"
          : "=l"(words.values[i]), "=l"(words.values[i + 1])
          : "l"(base + at + i * sizeof(std::uint64_t)), "r"(static_cast<unsigned>(is_wanted))
          : "memory");
    }
    return words;
  }

  /// Whole and aligned, and the first to leave the caches.
  template <int kCount>
  __device__ __forceinline__ Words<kCount> load_streaming(const std::byte* from) const {
    Words<kCount> words;
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const ulonglong2 pair = __ldcs(reinterpret_cast<const ulonglong2*>(from) + i / 2);
      words.values[i] = pair.x;
      words.values[i + 1] = pair.y;
    }
    return words;
  }

  template <int kCount, bool kKnownWhole = false>
  __device__ __forceinline__ void store(std::byte* to, const Words<kCount>& words,
                                        std::size_t left) const {
    if (__builtin_expect(is_whole<kCount, kKnownWhole>(to, left), true)) {
      if constexpr (kCount == 1) *reinterpret_cast<std::uint64_t*>(to) = words.values[0];
#pragma unroll
      for (int i = 0; i + 1 < kCount; i += 2) {
        reinterpret_cast<ulonglong2*>(to)[i / 2] = {words.values[i], words.values[i + 1]};
      }
      return;
    }
    store_bytes(to, words, left);
  }

  /// The SM's cache serves it. Every warp of a grid would queue for microseconds at the GPU's.
  __device__ __forceinline__ std::uint32_t load_nearby(const std::uint32_t* word) const {
    std::uint32_t value;
    asm volatile("ld.relaxed.cta.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
    return value;
  }
  __device__ __forceinline__ std::uint64_t load_nearby(const std::uint64_t* word) const {
    std::uint64_t value;
    asm volatile("ld.relaxed.cta.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
  }

  using ThisBlock::add_relaxed;
  __device__ __forceinline__ std::uint64_t add_relaxed(std::uint64_t* counter,
                                                       std::uint64_t amount) const {
    return ThisBlock::add_relaxed(unpooled(counter), amount);
  }

  /// add_relaxed() without the wait for an answer.
  __device__ __forceinline__ void count(std::uint64_t* counter, std::uint64_t amount) const {
    asm volatile("red.relaxed.sys.global.add.u64 [%0], %1;" ::"l"(unpooled(counter)), "l"(amount)
                 : "memory");
  }

  __device__ __forceinline__ void prefetch(const std::byte* address) const {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
  }
  __device__ __forceinline__ void prefetch_to_l2(const std::byte* address) const {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
  }

 private:
  // Out of line, since a kernel has dozens of loads and stores.
  template <int kCount>
  __device__ __noinline__ static Words<kCount> load_bytes(const std::byte* from, std::size_t left) {
    Words<kCount> words{};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
#pragma unroll 1
      for (std::uint32_t at = 8 * i; at < 8 * i + 8 && at < left; ++at) {
        words.values[i] |= load_element(from + at, 1) << (at % 8 * 8);
      }
    }
    return words;
  }

  template <int kCount>
  __device__ __noinline__ static void store_bytes(std::byte* to, const Words<kCount> words,
                                                  std::size_t left) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
#pragma unroll 1
      for (std::uint32_t at = 8 * i; at < 8 * i + 8 && at < left; ++at) {
        store_element(to + at, words.values[i] >> (at % 8 * 8), 1);
      }
    }
  }

  /// The same address. One thread adds to a counter, but the assembler would pool its warp's
  /// additions, and wait for the answer at once, if it knew that they share the address.
  __device__ static std::uint64_t* unpooled(std::uint64_t* counter) {
    return counter + threadIdx.y;
  }

  template <int kCount, bool kKnownWhole>
  __device__ static bool is_whole(const std::byte* at, std::size_t left) {
    return kKnownWhole ||
           (left >= sizeof(Words<kCount>) && number_of(at) % (kCount == 1 ? 8 : kVectorBytes) == 0);
  }
};

}  // namespace symmem::detail
