#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include <symmem/device.hpp>

#include "bootstrap/interruption.hpp"
#include "bootstrap/yielder.hpp"
#include "exec/cpu/simd/kernels.hpp"
#include "protocol/cache_line_mailbox.hpp"
#include "protocol/conversions.hpp"

namespace symmem::detail {

enum class Interruptible : bool { no, yes };

/// The calling thread, whose InterruptScope can end its waits.
class CpuWaiter : public device::ThisBlock {
 public:
  explicit CpuWaiter(const device::Watch& watch,
                     Interruptible interruptible = Interruptible::yes) noexcept
      : health_(*watch.health), interruptible_(interruptible) {}

  void rest(std::uint64_t waited_ns) const {
    if (waited_ns > kLongWaitNs && interruptible_ == Interruptible::yes && is_interrupted()) {
      store_relaxed(&health_.stopped, 1);  // Relaxed: it announces no data.
    }
    rest_or_yield(waited_ns);
  }

 private:
  device::detail::Health& health_;
  Interruptible interruptible_;
};

/// Which of a call's blocks a thread runs. See Grid.
struct BlockPlace {
  int block = 0;
  int blocks = 1;
  Interruptible interruptible = Interruptible::yes;
};

/// The protocols' machine on the host: a block of one thread. See CudaMachine for what each part
/// means where there are several.
class CpuMachine : public CpuWaiter {
 public:
  using Mailbox = CacheLineMailbox;
  static constexpr bool kPushFlags = false;
  static constexpr bool kQueued = false;
  static constexpr bool kSyncEndsLoads = false;
  static constexpr bool kPrivateCaches = true;
  static constexpr bool kSplitsRows = false;
  static constexpr bool kMulticast = false;
  static constexpr unsigned kWarp = 1;

  /// `cold_stores` are for data that is not read again soon.
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): a call fills the tables that it uses.
  CpuMachine(const simd::Kernels& kernels, const Call& call, simd::Stores cold_stores,
             BlockPlace place = {}) noexcept
      : CpuWaiter(call.watch, place.interruptible),
        kernels_(kernels),
        block_(place.block),
        blocks_(place.blocks),
        type_(call.type),
        op_(call.op),
        cold_stores_(cold_stores) {}

  [[nodiscard]] int block() const { return block_; }
  [[nodiscard]] int blocks() const { return blocks_; }
  [[nodiscard]] int workers() const { return 1; }
  [[nodiscard]] std::byte** peer_table(int which) const { return peer_tables_[which].data(); }
  void let_successor_start() const {}
  void note_fallback() const { has_fallen_back_ = true; }
  [[nodiscard]] bool has_fallen_back() const { return has_fallen_back_; }

  template <class Source, class Destination>
  void reduce(Source source, int sources, Destination destination, int destinations,
              std::size_t bytes, Reuse reuse) const {
    if (bytes == 0) return;
    std::array<const std::byte*, kMaxRanks> from;
    std::array<std::byte*, kMaxRanks> to;
    for (int index = 0; index < sources; ++index) from[index] = source(index);
    for (int index = 0; index < destinations; ++index) to[index] = destination(index);
    kernels_.reduce[static_cast<std::size_t>(type_)][static_cast<std::size_t>(op_)](
        {from.data(), static_cast<std::size_t>(sources)},
        {to.data(), static_cast<std::size_t>(destinations)}, bytes, stores(reuse));
  }

  template <class Source, class Destination>
  void sum_wide(Source source, int ranks, Destination destination, std::size_t count) const {
    std::array<const std::byte*, kMaxRanks> from;
    std::array<std::byte*, kMaxRanks> to;
    for (int rank = 0; rank < ranks; ++rank) {
      from[rank] = source(rank);
      to[rank] = destination(rank);
    }
    const auto size = static_cast<std::size_t>(ranks);
    row_loops().sum_wide({from.data(), size}, {to.data(), size}, count);
  }

  [[nodiscard]] const simd::RowLoops& row_loops() const {
    return kernels_.rows[static_cast<std::size_t>(type_)];
  }

  void copy(const std::byte* from, std::byte* to, std::size_t bytes, Reuse reuse) const {
    if (bytes != 0 && from != to) kernels_.copy(from, to, bytes, stores(reuse));
  }

  template <class Destination>
  void fan_out(const std::byte* from, Destination destination, int destinations, std::size_t bytes,
               Reuse reuse) const {
    for (int index = 0; index < destinations; ++index) copy(from, destination(index), bytes, reuse);
  }

  template <int kCount, bool kKnownWhole = false>
  Words<kCount> load(const std::byte* from, std::size_t left) const {
    Words<kCount> words{};
    copy_up_to<sizeof(words)>(from, &words, left);
    return words;
  }

  template <int kCount, bool kKnownWhole = false>
  void store(std::byte* to, const Words<kCount>& words, std::size_t left) const {
    copy_up_to<sizeof(words)>(&words, to, left);
  }

  template <class Word>
  Word load_nearby(const Word* word) const {
    return load_relaxed(word);
  }

  void count(std::uint64_t* counter, std::uint64_t amount) const { add_relaxed(counter, amount); }

  template <class T, class Work>
  auto with_shared(Work work) const {
    T own;  // NOLINT(cppcoreguidelines-pro-type-member-init)
    return work(own);
  }

  /// See RowLoops::sum_weighted.
  void sum_weighted(simd::SourceList rows, const float* weights, float start, std::byte* to,
                    std::size_t bytes) const {
    kernels_.rows[static_cast<std::size_t>(type_)].sum_weighted(rows, weights, start, to,
                                                                bytes / size_of(type_));
  }

  void count_shared(std::uint32_t* counter) const { ++*counter; }

  void prefetch(const std::byte* address) const { __builtin_prefetch(address); }

  void prefetch_for_writing(const void* address) const {
#ifdef __x86_64__
    // Without a flag the builtin would prefetch for reading. Older CPUs ignore the instruction.
    asm volatile("prefetchw (%0)" ::"r"(address));
#else
    __builtin_prefetch(address, 1);
#endif
  }

  template <class Work>
  void share_out(std::size_t items, std::size_t /*item_bytes*/, Work work) const {
    for (std::size_t item = 0; item < items; ++item) work(*this, item);
  }

  std::int64_t scan(std::int64_t value, std::int64_t& total) const {
    total = value;
    return 0;
  }

  template <class Read>
  auto read_once(Read read) const {
    return read();
  }

  template <class Work>
  auto with_float(Work work) const {
    if (type_ == DataType::float16) return work(Float16{});
    if (type_ == DataType::bfloat16) return work(BFloat16{});
    return work(float{});
  }

 private:
  /// The usual case has a size that the compiler knows.
  template <std::size_t kBytes>
  static void copy_up_to(const void* from, void* to, std::size_t left) {
    if (left >= kBytes) [[likely]] {
      std::memcpy(to, from, kBytes);
    } else {
      std::memcpy(to, from, left);
    }
  }

  [[nodiscard]] simd::Stores stores(Reuse reuse) const noexcept {
    return reuse == Reuse::soon ? simd::Stores::cached : cold_stores_;
  }

  const simd::Kernels& kernels_;
  int block_;
  int blocks_;
  DataType type_;
  ReduceOp op_;
  simd::Stores cold_stores_;
  mutable bool has_fallen_back_ = false;
  mutable std::array<std::array<std::byte*, kMaxRanks>, 2> peer_tables_;
};

}  // namespace symmem::detail
