#pragma once

#include <array>
#include <cstring>
#include <vector>

#include "exec/cpu/cpu_machine.hpp"
#include "fakes/bookkeeping.hpp"
#include "protocol/ll_mailbox.hpp"
#include "support/arithmetic.hpp"

namespace symmem::fake {

/// Where a multicast address lands on each device that is bound to it.
std::vector<std::byte*> multicast_members(const void* at);

/// Where a block stands in its grid.
struct Position {
  int block;
  int blocks;
};

/// The protocols' machine on the fake GPU: the CPU's loops, with the GPU's mailbox, flags and grid,
/// and an emulated switch.
class Block : public detail::CpuMachine {
 public:
  /// Keeps every rank's word, and reduces them at the end.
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
      loops.reduce([&](int i) { return reinterpret_cast<const std::byte*>(&total.words[i]); },
                   total.count, [&](int) { return reinterpret_cast<std::byte*>(&result); }, 1,
                   sizeof(result), detail::Reuse::soon);
      return result;
    }

    CpuMachine loops;
  };

  using Mailbox = detail::LLMailbox;
  static constexpr bool kPushFlags = true;
  static constexpr bool kQueued = true;
  static constexpr bool kPrivateCaches = false;
  static constexpr bool kMulticast = true;
  static constexpr int kUnrolledRanks = 0;

  Block(Position position, const detail::Call& call)
      : CpuMachine(*detail::simd::supported_levels().front(), call, detail::simd::Stores::cached),
        reducer{*this},
        position_(position),
        sums_floats_(call.op == ReduceOp::sum && detail::is_model_float(call.type)) {}

  // NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): machines are not polymorphic.
  /// Nothing on the host interrupts a kernel.
  void rest(std::uint64_t waited_ns) const { device::ThisBlock::rest(waited_ns); }

  [[nodiscard]] int block() const { return position_.block; }
  [[nodiscard]] int blocks() const { return position_.blocks; }
  /// A kernel has none, and its packets would add their squares in another order.
  void row_loops() const = delete;
  // NOLINTEND(bugprone-derived-method-shadowing-base-method)

  template <class Join>
  [[nodiscard]] float across_row(float lower, float upper, Join join, int /*round*/,
                                 int /*parts*/) const {
    return join(lower, upper);
  }

  template <class T, int kCount>
  [[nodiscard]] T* shared() const {
    static thread_local std::array<T, kCount> values;
    return values.data();
  }

  template <class Work>
  bool with_form(Work work) const {
    return sums_floats_ ? work(detail::Marked{}) : work(detail::Flagged{});
  }

  detail::Packet load_packet_acquire(const detail::Packet* from) const { return load_packet(from); }

  void fence_alias() const { fence(); }

  void multicast_store_release(std::uint64_t* word, std::uint64_t value) const {
    for (std::byte* member : multicast_members(word)) {
      store_release(reinterpret_cast<std::uint64_t*>(member), value);
    }
  }

  void multicast_sum(DataType, const std::byte* from, std::byte* to, std::size_t bytes,
                     bool to_all) const {
    if (bytes == 0) return;
    const std::vector<std::byte*> sources = vectors_at(from, bytes);
    const std::vector<std::byte*> destinations = to_all ? vectors_at(to, bytes) : std::vector{to};
    reduce([&](int i) { return sources[i]; }, static_cast<int>(sources.size()),
           [&](int i) { return destinations[i]; }, static_cast<int>(destinations.size()), bytes,
           detail::Reuse::soon);
  }

  void multicast_copy(const std::byte* from, std::byte* to, std::size_t bytes) const {
    if (bytes == 0) return;
    for (std::byte* member : vectors_at(to, bytes)) std::memmove(member, from, bytes);
  }

  Reducer reducer;

 private:
  static std::vector<std::byte*> vectors_at(const std::byte* at, std::size_t bytes) {
    demand((reinterpret_cast<std::uintptr_t>(at) | bytes) % 16 == 0,
           "the switch takes whole, aligned vectors");
    return multicast_members(at);
  }

  Position position_;
  bool sums_floats_;
};

}  // namespace symmem::fake
