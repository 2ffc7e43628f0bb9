#pragma once

#include <cstdint>

#include <symmem/device/config.hpp>

namespace symmem::device {

/// Two words that travel in one instruction. Each arrives whole, but they may arrive apart.
struct alignas(16) Packet {
  std::uint64_t low;
  std::uint64_t high;
};

}  // namespace symmem::device

// Every ordered access that symmem makes, on 32- and 64-bit words. On a GPU all have system scope,
// since the other side may be another device or the host.
namespace symmem::device::detail {

#ifdef __CUDA_ARCH__

#define SYMMEM_DEFINE_ACCESSES(Word, type, operand)                                          \
  __device__ __forceinline__ Word load_relaxed(const Word* word) {                           \
    Word value;                                                                              \
    asm volatile("ld.relaxed.sys.global." type " %0, [%1];"                                  \
                 : "=" operand(value)                                                        \
                 : "l"(word)                                                                 \
                 : "memory");                                                                \
    return value;                                                                            \
  }                                                                                          \
  __device__ __forceinline__ Word load_acquire(const Word* word) {                           \
    Word value;                                                                              \
    asm volatile("ld.acquire.sys.global." type " %0, [%1];"                                  \
                 : "=" operand(value)                                                        \
                 : "l"(word)                                                                 \
                 : "memory");                                                                \
    return value;                                                                            \
  }                                                                                          \
  __device__ __forceinline__ void store_relaxed(Word* word, Word value) {                    \
    asm volatile("st.relaxed.sys.global." type " [%0], %1;" ::"l"(word), operand(value)      \
                 : "memory");                                                                \
  }                                                                                          \
  __device__ __forceinline__ void store_release(Word* word, Word value) {                    \
    asm volatile("st.release.sys.global." type " [%0], %1;" ::"l"(word), operand(value)      \
                 : "memory");                                                                \
  }                                                                                          \
  __device__ __forceinline__ Word add_relaxed(Word* word, Word value) {                      \
    Word before;                                                                             \
    asm volatile("atom.relaxed.sys.global.add." type " %0, [%1], %2;"                        \
                 : "=" operand(before)                                                       \
                 : "l"(word), operand(value)                                                 \
                 : "memory");                                                                \
    return before;                                                                           \
  }                                                                                          \
  __device__ __forceinline__ void add_release(Word* word, Word value) {                      \
    asm volatile("red.release.sys.global.add." type " [%0], %1;" ::"l"(word), operand(value) \
                 : "memory");                                                                \
  }
SYMMEM_DEFINE_ACCESSES(std::uint32_t, "u32", "r")
SYMMEM_DEFINE_ACCESSES(std::uint64_t, "u64", "l")
#undef SYMMEM_DEFINE_ACCESSES

__device__ __forceinline__ bool replace_release(std::uint32_t* word, std::uint32_t from,
                                                std::uint32_t to) {
  std::uint32_t before;
  asm volatile("atom.release.sys.global.cas.b32 %0, [%1], %2, %3;"
               : "=r"(before)
               : "l"(word), "r"(from), "r"(to)
               : "memory");
  return before == from;
}

__device__ __forceinline__ bool replace_acquire(std::uint32_t* word, std::uint32_t from,
                                                std::uint32_t to) {
  std::uint32_t before;
  asm volatile("atom.acquire.sys.global.cas.b32 %0, [%1], %2, %3;"
               : "=r"(before)
               : "l"(word), "r"(from), "r"(to)
               : "memory");
  return before == from;
}

__device__ __forceinline__ void store_packet(Packet* to, Packet packet) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(to), "l"(packet.low),
               "l"(packet.high)
               : "memory");
}

__device__ __forceinline__ Packet load_packet(const Packet* from) {
  Packet packet;
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(packet.low), "=l"(packet.high)
               : "l"(from)
               : "memory");
  return packet;
}

__device__ __forceinline__ void fence() {
  asm volatile("fence.sc.sys;" ::: "memory");
}

/// A GPU's release store is already a fence over the loads before it.
__device__ __forceinline__ void order_loads_before_release() {}

#else

template <class Word>
Word load_relaxed(const Word* word) {
  return __atomic_load_n(word, __ATOMIC_RELAXED);
}
template <class Word>
Word load_acquire(const Word* word) {
  return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}
template <class Word>
void store_relaxed(Word* word, Word value) {
  __atomic_store_n(word, value, __ATOMIC_RELAXED);
}
template <class Word>
void store_release(Word* word, Word value) {
  __atomic_store_n(word, value, __ATOMIC_RELEASE);
}
template <class Word>
Word add_relaxed(Word* word, Word value) {
  return __atomic_fetch_add(word, value, __ATOMIC_RELAXED);
}
template <class Word>
void add_release(Word* word, Word value) {
  __atomic_fetch_add(word, value, __ATOMIC_RELEASE);
}
template <class Word>
bool replace_release(Word* word, Word from, Word to) {
  return __atomic_compare_exchange_n(word, &from, to, false, __ATOMIC_RELEASE, __ATOMIC_RELAXED);
}
template <class Word>
bool replace_acquire(Word* word, Word from, Word to) {
  return __atomic_compare_exchange_n(word, &from, to, false, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED);
}
// Release and acquire: they order one call's use of a slot before a later call's, as the ends of
// kernels do on a GPU.
inline void store_packet(Packet* to, Packet packet) {
  store_release(&to->low, packet.low);
  store_release(&to->high, packet.high);
}
inline Packet load_packet(const Packet* from) {
  return {load_acquire(&from->low), load_acquire(&from->high)};
}
inline void fence() {
  __atomic_thread_fence(__ATOMIC_SEQ_CST);
}
inline void order_loads_before_release() {
  __atomic_thread_fence(__ATOMIC_ACQUIRE);
}

#endif

}  // namespace symmem::device::detail
