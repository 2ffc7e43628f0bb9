#pragma once

// A one-shot all-reduce of bfloat16 for decode sizes, written with the device header alone.

#include <cstddef>
#include <cstdint>
#include <cstring>

#include <symmem/device.hpp>

/// Every rank pushes its input to every other, and adds what arrives in rank order. kBatch is how
/// many ranks' packets a thread has in flight, best the number of ranks.
template <int kBatch>
struct PacketAllReduce {
  using Packet = symmem::device::Packet;
  using Data = symmem::device::Marked::Data;

  /// Zeros at first: two sets, which calls use in turn, of `count` slots for each rank.
  symmem::device::WindowView<Packet> slots;
  /// Zeros at first: one for each block. Every launch has the same number of blocks.
  std::uint64_t* epochs;
  const Packet* input;
  Packet* output;
  /// Of packets, which hold eight elements.
  std::uint32_t count;

  SYMMEM_INLINE void operator()(const symmem::device::ThisBlock& block) const {
    const symmem::device::Marked form;
    std::uint32_t at = block.block() * block.threads() + block.thread();
    // The input is on its way while the epoch is.
    Packet next = at < count ? input[at] : Packet{};
    const auto epoch = static_cast<std::uint32_t>(symmem::device::next_epoch(block, epochs));
    const std::uint32_t set = epoch % 2 * slots.world_size * count;

    while (at < count) {
      const Data own{next.low, next.high};
      for (int first = 0; first < slots.world_size; first += kBatch) {
        for (int peer = first; peer < first + kBatch; ++peer) {
          if (peer >= slots.world_size || peer == slots.rank) continue;
          block.store_packet(slots.peer(peer) + (set + slots.rank * count + at), form.pack(own));
        }
      }
      float sums[8] = {};
      const auto add = [&](int rank, const Data& data) {
        if (rank == (slots.world_size - 1) / kBatch * kBatch) let_next_kernel_start();
        for (int i = 0; i < 8; ++i) sums[i] += widen(data.values[i / 4] >> (i % 4 * 16));
      };
      // A wait that gives up has told the host why, so the kernel only has to leave.
      if (!symmem::device::receive<kBatch>(block, slots, form, slots.local() + (set + at), count,
                                           own, add)) {
        return;
      }
      output[at] = {narrow(sums), narrow(sums + 4)};
      at += block.blocks() * block.threads();
      if (at < count) next = input[at];
    }
  }

  /// Not before the last batch has come: that kernel could take the SM of a peer's block.
  static SYMMEM_INLINE void let_next_kernel_start() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    cudaTriggerProgrammaticLaunchCompletion();
#endif
  }

  static SYMMEM_INLINE float widen(std::uint64_t word) {
    const auto bits = static_cast<std::uint32_t>(word) << 16;
    float value = 0;
    memcpy(&value, &bits, sizeof(value));
    return value;
  }

  /// Four floats, rounded to nearest even.
  static SYMMEM_INLINE std::uint64_t narrow(const float* values) {
    std::uint64_t word = 0;
    for (int i = 0; i < 4; ++i) {
      std::uint32_t bits = 0;
      memcpy(&bits, values + i, sizeof(bits));
      const bool is_nan = (bits & 0x7FFFFFFF) > 0x7F800000;
      word |= std::uint64_t{is_nan ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16} << (16 * i);
    }
    return word;
  }
};
