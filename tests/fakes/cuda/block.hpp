#pragma once

#include <algorithm>
#include <array>
#include <cstring>

#include <symmem/device.hpp>

#include "exec/cpu/simd/kernels.hpp"
#include "fakes/bookkeeping.hpp"
#include "protocol/packet_mailbox.hpp"

namespace symmem::fake {

/// Where a block stands in its grid.
struct Position {
  int block;
  int blocks;
};

/// The protocols' machine on the fake GPU: what CudaMachine is, with one thread to a block.
class Block : public device::ThisBlock {
 public:
  /// Keeps every rank's word, and reduces them at the end with the CPU's loops.
  struct Reducer {
    struct Accumulator {
      std::array<std::uint64_t, kMaxRanks> words;
      int count;
    };

    [[nodiscard]] Accumulator start(std::uint64_t word) const { return {{word}, 1}; }
    [[nodiscard]] Accumulator add(Accumulator total, std::uint64_t word) const {
      total.words.at(total.count++) = word;
      return total;
    }
    [[nodiscard]] std::uint64_t finish(const Accumulator& total) const {
      std::uint64_t result = 0;
      run([&](int i) { return reinterpret_cast<const std::byte*>(&total.words[i]); }, total.count,
          [&](int) { return reinterpret_cast<std::byte*>(&result); }, 1, sizeof(result));
      return result;
    }

    template <class Source, class Destination>
    void run(Source source, int sources, Destination destination, int destinations,
             std::size_t bytes) const {
      if (bytes == 0) return;
      std::array<const std::byte*, kMaxRanks> from;
      std::array<std::byte*, kMaxRanks> to;
      for (int i = 0; i < sources; ++i) from.at(i) = source(i);
      for (int i = 0; i < destinations; ++i) to.at(i) = destination(i);
      static const detail::simd::Kernels& loops = *detail::simd::supported_levels().front();
      loops.reduce[static_cast<int>(type)][static_cast<int>(op)](
          std::span(from).first(sources), std::span(to).first(destinations), bytes,
          detail::simd::Stores::cached);
    }

    DataType type;
    ReduceOp op;
  };

  using Mailbox = detail::PacketMailbox;
  static constexpr bool kPushFlags = true;
  static constexpr bool kQueued = true;

  Block(Position position, const detail::Call& call)
      : reducer{call.type, call.op}, position_(position) {}

  [[nodiscard]] int block() const { return position_.block; }
  [[nodiscard]] int blocks() const { return position_.blocks; }

  template <class Source, class Destination>
  void reduce(Source source, int sources, Destination destination, int destinations,
              std::size_t bytes, detail::Reuse) const {
    reducer.run(source, sources, destination, destinations, bytes);
  }
  void copy(const std::byte* from, std::byte* to, std::size_t bytes, detail::Reuse) const {
    if (bytes != 0) std::memmove(to, from, bytes);
  }

  // Release and acquire throughout: they stand in for the ordering that kernel boundaries give.
  void store_packet(detail::Packet* to, detail::Packet packet) const {
    demand(reinterpret_cast<std::uintptr_t>(to) % sizeof(packet) == 0, "packets are aligned");
    store_release(&to->low, packet.low);
    store_release(&to->high, packet.high);
  }
  detail::Packet load_packet(const detail::Packet* from) const {
    return {load_acquire(&from->low), load_acquire(&from->high)};
  }
  detail::Packet load_packet_acquire(const detail::Packet* from) const { return load_packet(from); }

  std::uint64_t load_bytes(const std::byte* from, std::uint32_t left) const {
    std::uint64_t word = 0;
    std::memcpy(&word, from, std::min<std::size_t>(left, sizeof(word)));
    return word;
  }
  void store_bytes(std::byte* to, std::uint64_t word, std::uint32_t left) const {
    std::memcpy(to, &word, std::min<std::size_t>(left, sizeof(word)));
  }

  Reducer reducer;

 private:
  Position position_;
};

}  // namespace symmem::fake
