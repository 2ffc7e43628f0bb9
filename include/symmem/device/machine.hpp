#pragma once

#include <sched.h>

#include <concepts>
#include <cstdint>
#include <ctime>
#include <type_traits>

#include <symmem/device/atomics.hpp>
#include <symmem/device/config.hpp>

namespace symmem::device {

/// What communication code needs from the hardware: a block of threads that can synchronise,
/// ordered accesses, and a clock. Code written against it runs on the CPU, the GPU and test models.
/// A later release may ask more of it, so pass ThisBlock or a class derived from that.
template <class M>
concept Machine = requires(const M machine, std::uint32_t* word, std::uint32_t value) {
  { machine.thread() } -> std::same_as<int>;
  { machine.threads() } -> std::same_as<int>;
  { machine.block() } -> std::same_as<int>;
  { machine.blocks() } -> std::same_as<int>;
  machine.sync();
  { machine.sync_all(true) } -> std::same_as<bool>;
  machine.load_relaxed(word);
  machine.load_acquire(word);
  machine.store_relaxed(word, value);
  machine.store_release(word, value);
  machine.replace_acquire(word, value, value);
  machine.replace_release(word, value, value);
  machine.now_ns();
  machine.pause();
  machine.rest(std::uint64_t{});
};

/// The calling code's own hardware: in a kernel its one-dimensional thread block, and on the host
/// the calling thread, as the only thread of the only block.
struct ThisBlock {
  /// Internal: how much of a time in which its process did not run a wait counts.
  static constexpr std::uint64_t kLongestGapNs = 50'000'000;

#ifdef __CUDA_ARCH__
  SYMMEM_INLINE int thread() const {
    return static_cast<int>(threadIdx.x);
  }
  SYMMEM_INLINE int threads() const {
    return static_cast<int>(blockDim.x);
  }
  SYMMEM_INLINE int block() const {
    return static_cast<int>(blockIdx.x);
  }
  SYMMEM_INLINE int blocks() const {
    return static_cast<int>(gridDim.x);
  }
  SYMMEM_INLINE void sync() const {
    __syncthreads();
  }
  SYMMEM_INLINE bool sync_all(bool vote) const {
    return __syncthreads_and(vote) != 0;
  }

  SYMMEM_INLINE std::uint64_t now_ns() const {
    std::uint64_t time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
  }
  /// Internal.
  SYMMEM_INLINE void pause() const {}
  /// Internal.
  SYMMEM_INLINE void rest(std::uint64_t waited_ns) const {
    if (waited_ns > 100'000) __nanosleep(500);
  }
#else
  SYMMEM_INLINE int thread() const {
    return 0;
  }
  SYMMEM_INLINE int threads() const {
    return 1;
  }
  SYMMEM_INLINE int block() const {
    return 0;
  }
  SYMMEM_INLINE int blocks() const {
    return 1;
  }
  SYMMEM_INLINE void sync() const {}
  /// sync(), and whether every thread voted true.
  SYMMEM_INLINE bool sync_all(bool vote) const {
    return vote;
  }

  SYMMEM_INLINE std::uint64_t now_ns() const {
    timespec time{};
    clock_gettime(CLOCK_MONOTONIC, &time);
    return static_cast<std::uint64_t>(time.tv_sec) * 1'000'000'000 +
           static_cast<std::uint64_t>(time.tv_nsec);
  }

  /// Internal: between two polls of a short wait.
  SYMMEM_INLINE void pause() const {
#if defined(__x86_64__)
    asm volatile("pause");
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  /// Internal: between two polls of a long wait. A nap is a small part of the time already waited,
  /// so it adds little latency, and senders need no wake-up call.
  SYMMEM_INLINE void rest(std::uint64_t waited_ns) const {
    constexpr std::uint64_t kYieldUntilNs = 2'000'000;
    constexpr std::uint64_t kLongestNapNs = 1'000'000;
    if (waited_ns < kYieldUntilNs) {
      sched_yield();
      return;
    }
    const std::uint64_t nap_ns = waited_ns / 64;
    const timespec nap{0, static_cast<long>(nap_ns < kLongestNapNs ? nap_ns : kLongestNapNs)};
    nanosleep(&nap, nullptr);
  }
#endif

  // A Word is std::uint32_t or std::uint64_t, in memory that any rank may own.
  template <class Word>
  SYMMEM_INLINE Word load_relaxed(const Word* word) const {
    return detail::load_relaxed(word);
  }
  template <class Word>
  SYMMEM_INLINE Word load_acquire(const Word* word) const {
    return detail::load_acquire(word);
  }
  template <class Word>
  SYMMEM_INLINE void store_relaxed(Word* word, std::type_identity_t<Word> value) const {
    detail::store_relaxed(word, value);
  }
  template <class Word>
  SYMMEM_INLINE void store_release(Word* word, std::type_identity_t<Word> value) const {
    detail::store_release(word, value);
  }
  // Adding and swapping are atomic only on a rank for which has_native_atomics() holds.
  /// Returns the value from before.
  template <class Word>
  SYMMEM_INLINE Word add_relaxed(Word* word, std::type_identity_t<Word> value) const {
    return detail::add_relaxed(word, value);
  }
  template <class Word>
  SYMMEM_INLINE void add_release(Word* word, std::type_identity_t<Word> value) const {
    detail::add_release(word, value);
  }
  /// Compare and swap; true if the word held `from`.
  SYMMEM_INLINE bool replace_acquire(std::uint32_t* word, std::uint32_t from,
                                     std::uint32_t to) const {
    return detail::replace_acquire(word, from, to);
  }
  SYMMEM_INLINE bool replace_release(std::uint32_t* word, std::uint32_t from,
                                     std::uint32_t to) const {
    return detail::replace_release(word, from, to);
  }
  /// These order no other access. See packets.hpp.
  SYMMEM_INLINE void store_packet(Packet* to, Packet packet) const {
    detail::store_packet(to, packet);
  }
  SYMMEM_INLINE Packet load_packet(const Packet* from) const {
    return detail::load_packet(from);
  }
  /// Orders all of this thread's earlier accesses before all later ones.
  SYMMEM_INLINE void fence() const {
    detail::fence();
  }
  /// Internal: makes the next release store also order earlier loads before later loads.
  SYMMEM_INLINE void order_loads_before_release() const {
    detail::order_loads_before_release();
  }
};

}  // namespace symmem::device
