#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "simulator/arena.hpp"
#include "simulator/scheduler.hpp"

namespace symmem::sim {

enum class Order : std::uint8_t { relaxed, acquire, release };

/// Which of a memory's two names an access uses.
enum class Name : std::uint8_t { own, multicast };

/// For each thread, the last of its generations that is ordered before now. A thread starts a new
/// generation whenever it publishes its accesses.
struct alignas(16) Clock {
  std::array<std::int16_t, kMostThreads> generations;

  void join(const Clock& other) {
    const Clock theirs = other;
    for (int i = 0; i < kMostThreads; ++i) {
      generations[i] = std::max(generations[i], theirs.generations[i]);
    }
  }
};

/// Whose writes are visible, and whose reads are over. Only on a GPU do the two differ.
struct View {
  Clock writes;
  Clock reads;

  void join(const View& other) {
    writes.join(other.writes);
    reads.join(other.reads);
  }
};

/// The memory model, for accesses to the arena by the scheduler's current thread.
///
/// An atomic word keeps all its stores, and a load returns any that ordering has not ruled out.
/// Plain memory keeps the generation of the last write and reads of every four bytes, and an access
/// that is not ordered after them fails the schedule, whether or not the values would show it.
class Memory {
 public:
  /// All memory is zero again. `stale_percent` is the chance that a load misses a store that it
  /// may.
  void reset(bool on_gpu, int stale_percent);

  /// These come before the access itself.
  void note_read(const void* at, std::size_t bytes, Name name = Name::own);
  void note_write(const void* at, std::size_t bytes, Name name = Name::own);
  /// For set-up and inspection, outside the model. The object lies within one line.
  template <class T>
  T& unchecked(T* object) {
    cell_at(position_of(object));
    return *object;
  }

  // On a word of 4 or 8 bytes.
  std::uint64_t load(const void* at, std::size_t bytes, Order order);
  void store(void* at, std::size_t bytes, std::uint64_t value, Order order);
  std::uint64_t add(void* at, std::size_t bytes, std::uint64_t value, Order order);
  bool replace(std::uint32_t* at, std::uint32_t from, std::uint32_t to, Order order);

  void fence();
  void fence_acquire();
  /// Later stores show that this thread's reads so far are over.
  void end_reads();
  void fence_alias();

  /// A barrier of a block, called by the last to arrive.
  void meet(Threads threads);
  /// The others start from this thread's state; later it takes over theirs.
  void fork(Threads others);
  void join(Threads others);
  /// Orders another thread's accesses so far before this one's, as a socket does.
  void hear_from(int thread);

  /// The rank's call has failed, so its caller may overwrite operands that peers still use. Such
  /// races are judged by the results alone.
  void abandon_operands(int rank);

 private:
  static constexpr std::size_t kCellBytes = 4;
  static constexpr std::size_t kLineBytes = 128;

  struct Stamp {
    std::int16_t generation;
    std::uint8_t thread;
    Name name;

    [[nodiscard]] bool is_before(const Clock& clock) const {
      return generation <= clock.generations[thread];
    }
  };
  struct Cell {
    Stamp write;
    /// The last by each rank.
    std::array<Stamp, kMostRanks> reads;
    /// If the cell starts an atomic word: its newest store, and who has loaded it since.
    std::uint32_t newest;
    Threads watchers;
  };
  using Line = std::array<Cell, kLineBytes / kCellBytes>;

  // These refer to each other by index, and 0 means none.
  struct Store {
    std::uint64_t value;
    std::uint32_t older;
    /// What a load that acquires it learns.
    std::uint32_t view;
    /// The threads that have made or seen it, and the list of when.
    Threads witnesses;
    std::uint32_t sightings;
    /// The thread whose release it is, or carries on.
    int releaser = -1;
  };
  struct Sighting {
    Stamp stamp;
    std::uint32_t next;
  };

  struct Thread {
    View view;
    /// What relaxed loads have seen, for the next fence to acquire.
    View pending;
    /// What relaxed stores release, and its copy in `views_`.
    View fenced;
    std::uint32_t fenced_copy;
    /// The writes that are visible under both names.
    Clock aliased;
    bool owes_alias_fence;
  };

  Thread& self() { return threads_[scheduler.current()]; }
  Stamp now(Name name = Name::own);
  void advance(int thread);
  [[noreturn]] void fail(const char* fault, std::size_t position, Stamp other);
  void require_alias_fence(const Thread& thread);

  Cell& cell_at(std::size_t position);
  template <class Visit>
  void for_each_cell(const void* at, std::size_t bytes, Visit visit);
  [[nodiscard]] bool is_abandoned(const void* at) const;

  Cell& word_at(const void* at, std::size_t bytes);
  bool has_seen(const Store& store);
  void witness(Store& store);
  void observe(Store& store, Order order);
  std::uint32_t keep(const View& view);
  std::uint32_t released_view(Order order);
  void append(Cell& word, void* at, std::size_t bytes, std::uint64_t value, std::uint32_t view);
  void modify(Cell& word, void* at, std::size_t bytes, std::uint64_t value, Order order);

  bool on_gpu_;
  int stale_percent_;
  std::array<Thread, kMostThreads> threads_;
  /// By rank: from when its caller's writes are races, and what a fence has put before them.
  std::array<Stamp, kMostRanks> abandoned_at_;
  std::array<View, kMostRanks> before_abandoning_;
  bool has_any_failed_;

  /// Lines get their cells when first touched, so that a schedule pays only for those.
  std::array<std::uint32_t, kMostRanks * kRankBytes / kLineBytes> line_numbers_;
  std::vector<std::uint32_t> touched_;
  std::vector<Line> lines_;
  std::vector<Store> stores_;
  std::vector<Sighting> sightings_;
  std::vector<View> views_;
};

inline Memory memory;

}  // namespace symmem::sim
