#pragma once

#include <cstddef>
#include <cstdint>

#include <symmem/device.hpp>

#include "exec/cuda/block_reduce.cuh"
#include "exec/cuda/reducers.cuh"
#include "protocol/packet_mailbox.hpp"

namespace symmem::detail {

/// The protocols' machine on a GPU: one thread block.
template <class AnyReducer>
struct CudaMachine : device::ThisBlock {
  using Reducer = AnyReducer;
  using Mailbox = PacketMailbox;
  static constexpr bool kPushFlags = true;
  static constexpr bool kQueued = true;

  __device__ explicit CudaMachine(const Call& call)
      : reducer(call.type, call.op, call.world_size) {}

  template <class Source, class Destination>
  __device__ __forceinline__ void reduce(Source source, int sources, Destination destination,
                                         int destinations, std::size_t bytes, Reuse) const {
    BlockReduce<kMaxRanks, Reducer, Source, Destination>{reducer, source, sources, destination,
                                                         destinations}
        .run(bytes);
  }

  __device__ __forceinline__ void copy(const std::byte* from, std::byte* to, std::size_t bytes,
                                       Reuse) const {
    const Passthrough unchanged{reducer.element_bytes()};
    const auto source = [&](int) { return from; };
    const auto destination = [&](int) { return to; };
    BlockReduce<1, Passthrough, decltype(source), decltype(destination)>{unchanged, source, 1,
                                                                         destination, 1}
        .run(bytes);
  }

  __device__ __forceinline__ void store_packet(Packet* to, Packet packet) const {
    asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(to), "l"(packet.low),
                 "l"(packet.high)
                 : "memory");
  }

  __device__ __forceinline__ Packet load_packet(const Packet* from) const {
    Packet packet;
    asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(packet.low), "=l"(packet.high)
                 : "l"(from)
                 : "memory");
    return packet;
  }

  __device__ __forceinline__ Packet load_packet_acquire(const Packet* from) const {
    Packet packet;
    asm volatile("ld.acquire.sys.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(packet.low), "=l"(packet.high)
                 : "l"(from)
                 : "memory");
    return packet;
  }

  /// Up to eight of the `left` bytes at `from`, which need only an element's alignment.
  __device__ __forceinline__ std::uint64_t load_bytes(const std::byte* from,
                                                      std::uint32_t left) const {
    if (is_whole_word(from, left)) return *reinterpret_cast<const std::uint64_t*>(from);
    const int size = reducer.element_bytes();
    std::uint64_t word = 0;
    for (std::uint32_t at = 0; at < sizeof(word); at += size) {
      if (at < left) word |= load_element(from + at, size) << (8 * at);
    }
    return word;
  }

  __device__ __forceinline__ void store_bytes(std::byte* to, std::uint64_t word,
                                              std::uint32_t left) const {
    if (is_whole_word(to, left)) {
      *reinterpret_cast<std::uint64_t*>(to) = word;
      return;
    }
    const int size = reducer.element_bytes();
    for (std::uint32_t at = 0; at < sizeof(word); at += size) {
      if (at < left) store_element(to + at, word >> (8 * at), size);
    }
  }

  Reducer reducer;

 private:
  __device__ static bool is_whole_word(const std::byte* at, std::uint32_t left) {
    return left >= sizeof(std::uint64_t) &&
           reinterpret_cast<std::uintptr_t>(at) % sizeof(std::uint64_t) == 0;
  }
};

}  // namespace symmem::detail
