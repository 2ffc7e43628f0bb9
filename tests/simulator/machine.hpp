#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "protocol/cache_line_mailbox.hpp"
#include "protocol/ll_mailbox.hpp"
#include "simulator/memory.hpp"

namespace symmem::sim {

/// Some of a block's threads, which copy and sum float32 together. Which takes what differs from
/// one range to the next, as it may on a GPU.
struct ThreadGroup {
  int member;
  int size;

  template <class Source, class Destination>
  void reduce(Source source, int sources, Destination destination, int destinations,
              std::size_t bytes, detail::Reuse) const {
    const std::byte* from[kMostRanks];
    std::byte* to[kMostRanks];
    for (int index = 0; index < sources; ++index) from[index] = source(index);
    for (int index = 0; index < destinations; ++index) to[index] = destination(index);
    sum(from, sources, Name::own, to, destinations, Name::own, bytes);
  }
  template <class... Arguments>
  void fan_out(const std::byte* from, Arguments... arguments) const {
    reduce([&](int) { return from; }, 1, arguments...);
  }
  void copy(const std::byte* from, std::byte* to, std::size_t bytes, detail::Reuse) const;
  void sum(const std::byte* const* from, int sources, Name from_name, std::byte* const* to,
           int destinations, Name to_name, std::size_t bytes) const;
};

/// Where a thread stands in its grid, and how its waits go.
struct Place {
  int thread;
  int threads;
  int workers;
  int block;
  int blocks;
  int world_size;
  /// A wait that has to sleep times out instead, one time in so many; never if 0.
  int timeout_odds;
  /// Whether sums travel as those of floats do, or as those of integers.
  bool marks_sums;
  bool has_native_atomics = true;
};

inline constexpr std::uint64_t kTimeoutNs = std::uint64_t{1} << 50;

/// Whether this schedule has given some call a reason to fail.
inline bool has_trouble = false;

/// One simulated thread, with all that a machine provides apart from its traits.
class ThreadMachine {
 public:
  struct Reducer {
    using Accumulator = std::array<float, 2>;
    [[nodiscard]] Accumulator start(std::uint64_t word) const;
    [[nodiscard]] Accumulator add(Accumulator total, std::uint64_t word) const;
    [[nodiscard]] std::uint64_t finish(Accumulator total) const;
  };

  explicit ThreadMachine(const Place& place) : place_(place) {}
  /// Forgets the barriers that the last schedule left half full.
  static void reset();

  [[nodiscard]] int thread() const { return place_.thread; }
  [[nodiscard]] int threads() const { return place_.threads; }
  [[nodiscard]] int workers() const { return place_.workers; }
  [[nodiscard]] int block() const { return place_.block; }
  [[nodiscard]] int blocks() const { return place_.blocks; }

  /// No process is ever stopped: a leap of the clock is a timeout.
  static constexpr std::uint64_t kLongestGapNs = 2 * kTimeoutNs;
  [[nodiscard]] std::uint64_t now_ns() const { return now_ns_; }
  void pause() const {}
  void rest(std::uint64_t waited_ns) const;

  template <class Word>
  Word load_relaxed(const Word* word) const {
    return memory.load(word, sizeof(Word), Order::relaxed);
  }
  template <class Word>
  Word load_nearby(const Word* word) const {
    return load_relaxed(word);
  }
  template <class Word>
  Word load_acquire(const Word* word) const {
    return memory.load(word, sizeof(Word), Order::acquire);
  }
  template <class Word>
  void store_relaxed(Word* word, std::type_identity_t<Word> value) const {
    memory.store(word, sizeof(Word), value, Order::relaxed);
  }
  template <class Word>
  void store_release(Word* word, std::type_identity_t<Word> value) const {
    memory.store(word, sizeof(Word), value, Order::release);
  }
  template <class Word>
  Word add_relaxed(Word* word, std::type_identity_t<Word> value) const {
    return memory.add(for_atomic(word), sizeof(Word), value, Order::relaxed);
  }
  template <class Word>
  void add_release(Word* word, std::type_identity_t<Word> value) const {
    memory.add(for_atomic(word), sizeof(Word), value, Order::release);
  }
  bool replace_relaxed(std::uint32_t* word, std::uint32_t from, std::uint32_t to) const {
    return memory.replace(for_atomic(word), from, to, Order::relaxed);
  }
  bool replace_acquire(std::uint32_t* word, std::uint32_t from, std::uint32_t to) const {
    return memory.replace(for_atomic(word), from, to, Order::acquire);
  }
  bool replace_release(std::uint32_t* word, std::uint32_t from, std::uint32_t to) const {
    return memory.replace(for_atomic(word), from, to, Order::release);
  }
  [[nodiscard]] bool has_native_atomics() const { return place_.has_native_atomics; }
  template <class Word>
  Word* for_atomic(Word* word) const {
    if (!has_native_atomics() && owner_of(word) != scheduler.rank_of(scheduler.current())) {
      scheduler.fail("an atomic operation crosses a link that has none");
    }
    return word;
  }
  void count(std::uint64_t* counter, std::uint64_t amount) const { add_relaxed(counter, amount); }
  void fence() const { memory.fence(); }

  // A packet's two words arrive apart.
  void store_packet(detail::Packet* to, detail::Packet packet) const;
  detail::Packet load_packet(const detail::Packet* from, Order order = Order::relaxed) const;
  detail::Packet load_packet_acquire(const detail::Packet* from) const {
    return load_packet(from, Order::acquire);
  }

  // A multicast store reaches the ranks one at a time.
  void fence_alias() const { memory.fence_alias(); }
  void multicast_store_relaxed(std::uint64_t* word, std::uint64_t value) const;
  void multicast_store_release(std::uint64_t* word, std::uint64_t value) const;
  void multicast_sum(DataType, const std::byte* from, std::byte* to, std::size_t bytes,
                     bool to_all) const;
  void multicast_copy(const std::byte* from, std::byte* to, std::size_t bytes) const;

  template <int kCount, bool kKnownWhole = false>
  detail::Words<kCount> load(const std::byte* from, std::size_t left) const {
    detail::Words<kCount> words{};
    read(from, &words, kKnownWhole ? sizeof(words) : std::min(left, sizeof(words)));
    return words;
  }
  template <int kCount>
  detail::Words<kCount> load_if(bool is_wanted, const std::byte* base, std::size_t at) const {
    return is_wanted ? load<kCount, true>(base + at, 0) : detail::Words<kCount>{};
  }
  template <int kCount, bool kKnownWhole = false>
  void store(std::byte* to, const detail::Words<kCount>& words, std::size_t left) const {
    write(&words, to, kKnownWhole ? sizeof(words) : std::min(left, sizeof(words)));
  }
  void prefetch(const std::byte*) const {}
  void prefetch_to_l2(const std::byte*) const {}
  void prefetch_for_writing(const void*) const {}

  template <class... Arguments>
  void reduce(Arguments... arguments) const {
    whole_block().reduce(arguments...);
  }
  void copy(const std::byte* from, std::byte* to, std::size_t bytes, detail::Reuse reuse) const {
    whole_block().copy(from, to, bytes, reuse);
  }
  template <class... Arguments>
  void fan_out(Arguments... arguments) const {
    whole_block().fan_out(arguments...);
  }
  template <class Work>
  void share_out(std::size_t items, std::size_t item_bytes, Work work) const {
    const bool side_by_side = (items + item_bytes / sizeof(float)) % 2 == 0;
    const ThreadGroup group = side_by_side ? ThreadGroup{0, 1} : whole_block();
    const int groups = threads() / group.size;
    for (std::size_t item = thread() / group.size; item < items; item += groups) work(group, item);
  }
  template <class Source, class Destination>
  void sum_wide(Source source, int ranks, Destination destination, std::size_t count) const {
    reduce(source, ranks, destination, ranks, count * sizeof(float), detail::Reuse::soon);
  }
  template <class Work>
  bool with_form(Work work) const {
    return place_.marks_sums ? work(detail::Marked{}) : work(detail::Flagged{});
  }
  template <class Work>
  auto with_float(Work work) const {
    return work(float{});
  }

  // Of what threads do together, only these two order memory.
  void sync() const { sync_all(true); }
  bool sync_all(bool vote) const;

  std::int64_t scan(std::int64_t value, std::int64_t& total) const;
  void start_cluster() const {}
  template <class Join>
  [[nodiscard]] float across_row(float lower, float upper, Join join, int /*round*/,
                                 int parts) const {
    const Gift* values = exchange({std::bit_cast<std::int32_t>(join(lower, upper))}, parts, false);
    float total = 0;
    for (int index = 0; index < parts * threads(); ++index) {
      if (index % threads() >= present()) continue;
      total = join(total, std::bit_cast<float>(static_cast<std::int32_t>(values[index][0])));
    }
    return total;
  }
  [[nodiscard]] std::byte** peer_table(int which) const;
  template <class T, int kCount>
  [[nodiscard]] T* shared() const {
    static_assert(sizeof(T) * kCount <= detail::kLinePair);
    return address<T>(scheduler.rank_of(scheduler.current()),
                      kSharedAt + block() * detail::kLinePair);
  }
  template <class T, class Work>
  auto with_shared(Work work) const {
    static_assert(sizeof(T) <= kBlockTableBytes);
    return work(*address<T>(scheduler.rank_of(scheduler.current()),
                            kBlockTablesAt + block() * kBlockTableBytes));
  }
  void count_shared(std::uint32_t* counter) const;
  void note_fallback() const {}
  /// Only run_unrolled() calls it, whose listeners leave after the block's first barrier.
  void await_predecessor() const { do_listeners_leave_ = true; }
  void let_successor_start() const {}

  template <class Read>
  auto read_once(Read read_value) const {
    decltype(read_value()) value{};
    static_assert(sizeof(value) <= sizeof(Gift));
    if (thread() == 0) value = read_value();
    Gift gift{};
    std::memcpy(&gift, &value, sizeof(value));
    std::memcpy(&value, exchange(gift, 1, false), sizeof(value));
    return value;
  }

  Reducer reducer;

 private:
  using Gift = std::array<std::int64_t, 2>;
  struct Meeting;
  enum class Party : std::uint8_t { block, workers, cluster };

  static void read(const std::byte* from, void* to, std::size_t bytes);
  static void write(const void* from, std::byte* to, std::size_t bytes);
  static Meeting& meeting(int first_thread, Party party);
  [[nodiscard]] ThreadGroup whole_block() const { return {thread(), threads()}; }
  [[nodiscard]] std::array<std::byte*, kMostRanks> members(const std::byte* multicast) const;
  /// How many of a block's first threads take part in what it does together.
  [[nodiscard]] int present() const { return have_listeners_left_ ? workers() : threads(); }
  /// Waits for all threads of a cluster of `parts` blocks, and returns what each gave.
  const Gift* exchange(Gift gift, int parts, bool orders_memory) const;

  Place place_;
  mutable std::uint64_t now_ns_ = 1;
  mutable bool do_listeners_leave_ = false;
  mutable bool have_listeners_left_ = false;
};

/// With the traits of CpuMachine or of CudaMachine.
template <bool kOnGpu>
struct Machine : ThreadMachine {
  using ThreadMachine::ThreadMachine;

  using Mailbox = std::conditional_t<kOnGpu, detail::LLMailbox, detail::CacheLineMailbox>;
  static constexpr bool kPushFlags = kOnGpu;
  static constexpr bool kQueued = kOnGpu;
  static constexpr bool kSyncEndsLoads = kOnGpu;
  static constexpr bool kPrivateCaches = !kOnGpu;
  static constexpr bool kSplitsRows = kOnGpu;
  static constexpr bool kMulticast = kOnGpu;
  static constexpr int kUnrolledRanks = 2;
  static constexpr unsigned kWarp = 1;

  void order_loads_before_release() const {
    if (!kOnGpu) memory.fence_acquire();
  }
};

}  // namespace symmem::sim
