#pragma once

#include <array>
#include <span>

#include "exec/cpu/simd/isa.hpp"
#include "exec/cpu/simd/kernels.hpp"

// Walks the buffers for a Fold, which turns the sources' vectors into one: start(first), then
// add(total, next) in order, then finish(total, count). Head, body and tail all use that one Fold,
// so an element's bits cannot depend on where it lies.
namespace symmem::detail::simd {
namespace {

/// Shorter runs go vector by vector: aligning the stores would cost more than it saves.
constexpr std::size_t kLongRunBytes = 256;

/// Folds Count vectors at `offset`, each read with `read`. All loads precede the caller's stores,
/// which keeps many misses in flight and lets a destination be a source.
template <class Fold, std::size_t Count, class Sources, class Read>
[[gnu::always_inline]] inline void fold_vectors(const Sources& sources, std::size_t offset,
                                                Read read, Raw* results) {
  typename Fold::Total totals[Count];
#pragma GCC unroll 4
  for (std::size_t i = 0; i < Count; ++i) {
    totals[i] = Fold::start(read(sources[0] + offset + i * kVectorBytes));
  }
  for (std::size_t source = 1; source < sources.size(); ++source) {
#pragma GCC unroll 4
    for (std::size_t i = 0; i < Count; ++i) {
      totals[i] = Fold::add(totals[i], read(sources[source] + offset + i * kVectorBytes));
    }
  }
#pragma GCC unroll 4
  for (std::size_t i = 0; i < Count; ++i) results[i] = Fold::finish(totals[i], sources.size());
}

struct ReadWhole {
  Raw operator()(const std::byte* from) const { return load<Raw>(from); }
};

struct ReadPartial {
  std::size_t bytes;
  Raw operator()(const std::byte* from) const { return load_partial(from, bytes); }
};

template <class Fold, class Sources, class Destinations>
[[gnu::noinline]] void run_short(Sources sources, Destinations destinations, std::size_t offset,
                                 std::size_t end) {
  Raw result;
  for (; end - offset >= kVectorBytes; offset += kVectorBytes) {
    fold_vectors<Fold, 1>(sources, offset, ReadWhole{}, &result);
    for (std::byte* destination : destinations) store(destination + offset, result);
  }
  if (offset == end) return;
  fold_vectors<Fold, 1>(sources, offset, ReadPartial{end - offset}, &result);
  for (std::byte* destination : destinations)
    store_partial(destination + offset, result, end - offset);
}

inline std::size_t bytes_to_next_line(const std::byte* address) {
  return -reinterpret_cast<std::uintptr_t>(address) % kLineBytes;
}

/// Only aligned lines can stream, so a destination out of step with the first goes through the
/// cache.
template <std::size_t Count>
[[gnu::always_inline]] inline void write_lines(std::byte* to, const Raw* vectors, Stores stores) {
  if (stores == Stores::streaming && bytes_to_next_line(to) == 0) {
#pragma GCC unroll 4
    for (std::size_t i = 0; i < Count; i += kVectorsPerLine)
      stream_line(to + i * kVectorBytes, vectors + i);
  } else {
#pragma GCC unroll 4
    for (std::size_t i = 0; i < Count; ++i) store(to + i * kVectorBytes, vectors[i]);
  }
}

/// Widening and rounding fill the CPU's window, which then holds few loads of other cores' lines.
/// Prefetching this far ahead keeps as many on their way as a plain sum does.
constexpr std::size_t kPrefetchBytes = 1024;

/// A copy often overwrites lines that other cores have read, which its stores would take from them
/// one at a time. A sum mostly writes what it has just read.
template <class Fold, class Sources, class Destinations>
[[gnu::always_inline]] inline void prefetch(const Sources& sources,
                                            const Destinations& destinations, std::size_t offset,
                                            std::size_t bytes, Stores stores) {
  if constexpr (std::is_same_v<Sources, std::array<const std::byte*, 1>>) {
    for (std::size_t at = offset; at < offset + bytes; at += kLineBytes) {
      __builtin_prefetch(sources[0] + at);
      if (stores == Stores::cached) prefetch_for_writing(destinations[0] + at);
    }
  } else if constexpr (sizeof(typename Fold::Total) > kVectorBytes) {
    for (const std::byte* source : sources) {
      for (std::size_t at = 0; at < bytes; at += kLineBytes)
        __builtin_prefetch(source + offset + at);
    }
  }
}

/// Steps of Count vectors from `offset` to `end`. Given arrays instead of spans, the pointers stay
/// in registers and the loops over them vanish.
template <class Fold, std::size_t Count, class Sources, class Destinations>
[[gnu::always_inline]] inline void run_steps(Sources sources, Destinations destinations,
                                             std::size_t offset, std::size_t end, Stores stores) {
  static_assert(Count % kVectorsPerLine == 0);
  prefetch<Fold>(sources, destinations, offset,
                 end - offset < kPrefetchBytes ? end - offset : kPrefetchBytes, stores);
  for (; offset < end; offset += Count * kVectorBytes) {
    if (offset + kPrefetchBytes < end) {
      prefetch<Fold>(sources, destinations, offset + kPrefetchBytes, Count * kVectorBytes, stores);
    }
    Raw results[Count];
    fold_vectors<Fold, Count>(sources, offset, ReadWhole{}, results);
#pragma GCC unroll 2
    for (std::byte* destination : destinations)
      write_lines<Count>(destination + offset, results, stores);
  }
}

/// A head up to the first destination's next cache line, whole steps, and a tail.
template <class Fold, class Sources, class Destinations>
[[gnu::noinline]] void run_long(Sources sources, Destinations destinations, std::size_t bytes,
                                Stores stores) {
  constexpr std::size_t kCount = Fold::kIsHot ? 4 : kVectorsPerLine;
  const std::size_t head = bytes_to_next_line(destinations[0]);
  const std::size_t tail = bytes - (bytes - head) % (kCount * kVectorBytes);
  if (head != 0) run_short<Fold>(sources, destinations, 0, head);

  if constexpr (Fold::kIsHot && std::is_same_v<Sources, std::span<const std::byte* const>>) {
    if (sources.size() == 2 && destinations.size() == 1) {
      run_steps<Fold, kCount>(std::array{sources[0], sources[1]}, std::array{destinations[0]}, head,
                              tail, stores);
    } else if (sources.size() == 2 && destinations.size() == 2) {
      run_steps<Fold, kCount>(std::array{sources[0], sources[1]},
                              std::array{destinations[0], destinations[1]}, head, tail, stores);
    } else {
      run_steps<Fold, kCount>(sources, destinations, head, tail, stores);
    }
  } else {
    run_steps<Fold, kCount>(sources, destinations, head, tail, stores);
  }

  if (tail != bytes) run_short<Fold>(sources, destinations, tail, bytes);
  if (stores == Stores::streaming) fence_streams();
}

template <class Fold, class Sources, class Destinations>
[[gnu::always_inline]] inline void run(Sources sources, Destinations destinations,
                                       std::size_t bytes, Stores stores) {
  if (bytes < kLongRunBytes) return run_short<Fold>(sources, destinations, 0, bytes);
  run_long<Fold>(sources, destinations, bytes, stores);
}

}  // namespace
}  // namespace symmem::detail::simd
