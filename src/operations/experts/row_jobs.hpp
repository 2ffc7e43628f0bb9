#pragma once

#include <cstddef>
#include <cstdint>

#include "operations/experts/work.hpp"
#include "protocol/float_pack.hpp"

// How a block moves rows whose places only the device knows. A job is a row with its parts: the
// places that it goes to, or the rows that it is the sum of. First each thread looks one part up,
// and then all warps share the rows' bytes, with several loads in flight each.
//
// With few tokens the time is that of one warp's chain of instructions. So the rows go to the first
// warps, and all else to the last.
namespace symmem::detail::moe {

struct alignas(16) Part {
  /// Null if there is no such part.
  const std::byte* base;
  int row;
  float weight;
};

/// In the block's own memory.
struct JobTable {
  Part parts[kMostParts];
};

template <class M, class Visit>
SYMMEM_INLINE void for_each_from_last(const M& machine, int count, Visit visit) {
  SYMMEM_NO_UNROLL
  for (int index = machine.threads() - 1 - machine.thread(); index < count;
       index += machine.threads()) {
    visit(index);
  }
}

/// A job as `kLanes` threads see it, which make each call together.
template <class M, int kLanes>
struct Job {
  /// A bit for each of the parts from `first` on that exists.
  [[nodiscard]] SYMMEM_INLINE std::uint32_t find_parts(int first) const {
    if constexpr (kLanes == 1) {
      return parts[first].base != nullptr ? 1 : 0;
    } else {
      const int choice = first + machine.thread() % kLanes;
      return machine.vote(choice < width && parts[choice].base != nullptr);
    }
  }

  /// Takes the lowest bit away, and gives its part.
  [[nodiscard]] SYMMEM_INLINE Part take(int first, std::uint32_t& found) const {
    int lowest = 0;
    if constexpr (kLanes != 1) lowest = machine.lowest_bit(found);
    found &= found - 1;
    return parts[first + lowest];
  }

  [[nodiscard]] SYMMEM_INLINE bool is_empty() const {
    SYMMEM_NO_UNROLL
    for (int first = 0; first < width; first += kLanes) {
      if (find_parts(first) != 0) return false;
    }
    return true;
  }

  template <class Visit>
  SYMMEM_INLINE void for_each_part(Visit visit) const {
    SYMMEM_NO_UNROLL
    for (int first = 0; first < width; first += kLanes) {
      SYMMEM_NO_UNROLL
      for (std::uint32_t found = find_parts(first); found != 0;) visit(take(first, found));
    }
  }

  const M& machine;
  const Part* parts;
  int width;
  int number;
};

/// How many parts a sum usually has.
enum class Terms : bool { few, many };

/// Some jobs whose parts have been looked up.
template <class M>
struct JobBatch {
  static constexpr int kWarp = M::kWarp;

  const M& machine;
  const JobTable& table;
  int first;
  int count;
  int width;

  template <int kLanes = 1>
  [[nodiscard]] SYMMEM_INLINE Job<M, kLanes> job(int index) const {
    return {machine, table.parts + index * width, width, first + index};
  }

  /// `visit(job, copy_row)` calls `copy_row(from, targets)` for each row to copy, and
  /// `targets(write)` calls `write(to)` for each address that it goes to.
  template <class Visit>
  SYMMEM_INLINE void copy(const Slice& slice, Visit visit) const {
    if (machine.threads() == 1 || !slice.is_aligned) [[unlikely]] {
      const std::size_t bytes = slice.end - slice.begin;
      machine.share_out(bytes == 0 ? 0 : count, bytes, [&](const auto& group, std::size_t index) {
        visit(job(static_cast<int>(index)), [&](const std::byte* from, auto targets) {
          targets([&](std::byte* to) {
            group.copy(from + slice.begin, to + slice.begin, bytes, Reuse::soon);
          });
        });
      });
      return;
    }
    constexpr int kDepth = kWarp == 1 ? 2 : 8;
    constexpr int kStep = kWarp * kVector;
    for_each_chunk<kVector, kDepth>(slice, [&](const auto& own, std::uint32_t at, int left) {
      visit(own, [&](const std::byte* from, auto targets) {
        Words<2> vectors[kDepth] = {};
        SYMMEM_UNROLL
        for (int d = 0; d < kDepth; ++d) {
          if (d * kStep < left) vectors[d] = load_whole<2>(from + at + d * kStep);
        }
        targets([&](std::byte* to) {
          SYMMEM_UNROLL
          for (int d = 0; d < kDepth; ++d) {
            if (d * kStep >= left) continue;
            machine.template store<2, true>(to + at + d * kStep, vectors[d], kVector);
          }
        });
      });
    });
  }

  /// Unless `to(job)` is null it gets `start(job)` plus each part's row times its weight, in that
  /// order and in float32.
  template <Terms kTerms = Terms::many, class Start, class To>
  SYMMEM_INLINE void sum(const Slice& slice, Start start, To to) const {
    if constexpr (requires { &M::sum_weighted; }) {
      sum_whole_rows(slice, start, to);
    } else {
      machine.with_float([&]<class T>(T) {
        // Eight loads in flight, either way.
        constexpr int kBatch = kWarp == 1 ? 1 : kTerms == Terms::many ? 4 : 2;
        constexpr int kDepth = (kWarp == 1 || kTerms == Terms::many ? 4 : 8) / sizeof(T);
        if (slice.is_aligned && slice.end % sizeof(Words<sizeof(T)>) == 0) [[likely]] {
          sum_packs<T, true, kBatch, kDepth>(slice, start, to);
        } else {
          sum_packs<T, false, 1, 1>(slice, start, to);
        }
      });
    }
  }

 private:
  /// With the CPU's SIMD loops.
  template <class Start, class To>
  void sum_whole_rows(const Slice& slice, Start start, To to) const {
    for (int index = 0; index < count; ++index) {
      std::byte* result = to(job(index));
      if (result == nullptr) continue;
      const std::byte* rows[kMostParts];
      float weights[kMostParts];
      std::size_t terms = 0;
      job(index).for_each_part([&](const Part& part) {
        rows[terms] = part.base + slice.begin;
        weights[terms++] = part.weight;
      });
      machine.sum_weighted({rows, terms}, weights, start(job(index)), result + slice.begin,
                           slice.end - slice.begin);
    }
  }

  /// No row is read again, so it should make way in a GPU's cache for those that are written.
  template <int kCount>
  [[nodiscard]] SYMMEM_INLINE Words<kCount> load_whole(const std::byte* from) const {
    if constexpr (kWarp == 1) {
      return machine.template load<kCount, true>(from, sizeof(Words<kCount>));
    } else {
      return machine.template load_streaming<kCount>(from);
    }
  }

  /// Deals the rows out to the warps, in chunks of `kDepth` units for each of their threads, and
  /// calls `work(job, this thread's first byte, the bytes from there to the end)`.
  template <std::uint32_t kUnit, int kDepth, class Work>
  SYMMEM_INLINE void for_each_chunk(const Slice& slice, Work work) const {
    constexpr std::uint32_t kChunk = kWarp * kUnit * kDepth;
    const std::uint32_t chunks = (slice.end - slice.begin + kChunk - 1) / kChunk;
    const auto thread = static_cast<std::uint32_t>(machine.thread());
    int index = chunks == 0 ? count : 0;
    SYMMEM_NO_UNROLL
    for (std::uint32_t chunk = thread / kWarp;; chunk += machine.threads() / kWarp) {
      SYMMEM_NO_UNROLL
      for (; chunk >= chunks && index < count; chunk -= chunks) ++index;
      if (index == count) return;
      const std::uint32_t at = slice.begin + chunk * kChunk + thread % kWarp * kUnit;
      work(job<kWarp>(index), at, static_cast<int>(slice.end - at));
    }
  }

  template <class T, bool kIsWhole, int kBatch, int kDepth, class Start, class To>
  SYMMEM_INLINE void sum_packs(const Slice& slice, Start start, To to) const {
    using Pack = Words<sizeof(T)>;
    constexpr int kStep = kWarp * sizeof(Pack);
    for_each_chunk<sizeof(Pack), kDepth>(slice, [&](const auto& own, std::uint32_t at, int left) {
      std::byte* result = to(own);
      if (result == nullptr) return;
      // Past the end a thread loads the slice's first pack, which costs less than a branch.
      const auto load = [&](const std::byte* row, int d) {
        const std::uint32_t from = d * kStep < left ? at + d * kStep : slice.begin;
        return kIsWhole ? load_whole<sizeof(T)>(row + from)
                        : machine.template load<sizeof(T)>(row + from, slice.end - from);
      };
      const float first_value = start(own);
      FloatPack totals[kDepth];
      SYMMEM_UNROLL
      for (FloatPack& total : totals) total = FloatPack::of([&](int) { return first_value; });
      SYMMEM_NO_UNROLL
      for (int from = 0; from < width; from += kWarp) {
        SYMMEM_NO_UNROLL
        for (std::uint32_t found = own.find_parts(from); found != 0;) {
          add_parts<T, kBatch>(own, from, found, load, totals);
        }
      }
      SYMMEM_UNROLL
      for (int d = 0; d < kDepth; ++d) {
        if (d * kStep >= left) continue;
        machine.template store<sizeof(T), kIsWhole>(result + at + d * kStep,
                                                    totals[d].template to<T>(), left - d * kStep);
      }
    });
  }

  /// Takes up to `kBatch` of the parts that were found, and loads all before it adds any.
  template <class T, int kBatch, int kDepth, class Load>
  SYMMEM_INLINE static void add_parts(const Job<M, kWarp>& own, int from, std::uint32_t& found,
                                      Load load, FloatPack (&totals)[kDepth]) {
    std::uint32_t loaded = found;
    Words<sizeof(T)> packs[kBatch][kDepth];
    float weights[kBatch];
    SYMMEM_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (i != 0 && found == 0) break;
      const Part part = own.take(from, found);
      weights[i] = part.weight;
      SYMMEM_UNROLL
      for (int d = 0; d < kDepth; ++d) packs[i][d] = load(part.base, d);
    }
    SYMMEM_UNROLL
    for (int i = 0; i < kBatch; ++i, loaded &= loaded - 1) {
      if (i != 0 && loaded == 0) break;
      SYMMEM_UNROLL
      for (int d = 0; d < kDepth; ++d) {
        totals[d] = totals[d] + FloatPack::from<T>(packs[i][d]) * weights[i];
      }
    }
  }
};

/// All of a block's threads make it, once they are done with the table. `look_up(job, choice)`
/// gives a Part, in one thread, for each of a job's `width` choices. The first are looked up at
/// once, which may overlap with a wait.
template <class M, class LookUp>
class Jobs {
 public:
  SYMMEM_INLINE Jobs(const M& machine, JobTable& table, int count, const Divisor& width,
                     LookUp look_up)
      : machine_(machine), table_(table), count_(count), width_(width), look_up_(look_up) {
    fill(0);
  }

  /// Calls `work(batch)` in all threads.
  template <class Work>
  SYMMEM_INLINE void run(Work work) const {
    const M& machine = machine_;
    SYMMEM_NO_UNROLL
    for (int first = 0; first < count_; first += batch_size()) {
      if (first != 0) [[unlikely]] {
        machine.sync();
        fill(first);
      }
      machine.sync();
      work(JobBatch<M>{machine, table_, first, size_from(first), width_.value});
    }
  }

 private:
  [[nodiscard]] SYMMEM_INLINE int batch_size() const {
    return machine_.threads() < width_.value ? 1 : width_.divide(machine_.threads());
  }
  [[nodiscard]] SYMMEM_INLINE int size_from(int first) const {
    return count_ - first < batch_size() ? count_ - first : batch_size();
  }

  SYMMEM_INLINE void fill(int first) const {
    for_each_from_last(machine_, size_from(first) * width_.value, [&](int at) {
      table_.parts[at] = look_up_(first + width_.divide(at), width_.remainder(at));
    });
  }

  const M& machine_;
  JobTable& table_;
  int count_;
  const Divisor& width_;
  LookUp look_up_;
};

}  // namespace symmem::detail::moe
