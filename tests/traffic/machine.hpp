#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>
#include <vector>

#include "exec/cuda/kernel_abi.hpp"
#include "protocol/ll_mailbox.hpp"
#include "traffic/links.hpp"

namespace symmem::traffic {

/// A GPU's block as one thread, which tells `links` of every access. Its sums are of bfloat16. See
/// CudaMachine for what each part means.
class Machine {
 public:
  struct Reducer {
    using Accumulator = std::array<float, 4>;
    [[nodiscard]] Accumulator start(std::uint64_t word) const;
    [[nodiscard]] Accumulator add(Accumulator total, std::uint64_t word) const;
    [[nodiscard]] std::uint64_t finish(Accumulator total) const;
  };

  using Mailbox = detail::LLMailbox;
  static constexpr bool kPushFlags = true;
  static constexpr bool kQueued = true;
  static constexpr bool kSyncEndsLoads = true;
  static constexpr bool kPrivateCaches = false;
  static constexpr bool kMulticast = false;
  // The forms without loops need a thread for each packet, and send the same.
  static constexpr bool kSplitsRows = false;
  static constexpr int kUnrolledRanks = 0;
  static constexpr unsigned kWarp = 1;

  /// The grid shares `row_sums`, which has two empty lists for each block.
  Machine(int block, int blocks, std::span<std::vector<float>> row_sums)
      : block_(block), blocks_(blocks), row_sums_(row_sums) {}

  [[nodiscard]] int thread() const { return 0; }
  [[nodiscard]] int threads() const { return 1; }
  [[nodiscard]] int workers() const { return 1; }
  [[nodiscard]] int block() const { return block_; }
  [[nodiscard]] int blocks() const { return blocks_; }
  void sync() const { links.await_answers(); }
  bool sync_all(bool vote) const { return sync(), vote; }

  /// No wait times out.
  static constexpr std::uint64_t kLongestGapNs = 1;
  [[nodiscard]] std::uint64_t now_ns() const { return 1; }
  void pause() const {}
  void rest(std::uint64_t waited_ns) const;

  template <class Word>
  Word load_relaxed(const Word* word) const {
    Word value;
    links.load(word, &value, sizeof(value));
    return value;
  }
  template <class Word>
  Word load_acquire(const Word* word) const {
    return load_relaxed(word);
  }
  template <class Word>
  Word load_nearby(const Word* word) const {
    return load_relaxed(word);
  }
  detail::Packet load_packet(const detail::Packet* from) const { return load_relaxed(from); }
  detail::Packet load_packet_acquire(const detail::Packet* from) const { return load_packet(from); }

  template <class Word>
  void store_relaxed(Word* word, std::type_identity_t<Word> value) const {
    links.store(&value, word, sizeof(value));
  }
  template <class Word>
  void store_release(Word* word, std::type_identity_t<Word> value) const {
    store_relaxed(word, value);
  }
  void store_packet(detail::Packet* to, detail::Packet packet) const { store_relaxed(to, packet); }

  std::uint32_t add_relaxed(std::uint32_t* word, std::uint32_t value) const;
  std::uint64_t add_relaxed(std::uint64_t* word, std::uint64_t value) const;
  void count(std::uint64_t* counter, std::uint64_t amount) const { add_relaxed(counter, amount); }
  bool replace_acquire(std::uint32_t* word, std::uint32_t from, std::uint32_t to) const;
  bool replace_release(std::uint32_t* word, std::uint32_t from, std::uint32_t to) const {
    return replace_acquire(word, from, to);
  }
  void fence() const {}
  void order_loads_before_release() const {}

  template <int kCount, bool kKnownWhole = false>
  detail::Words<kCount> load(const std::byte* from, std::size_t left) const {
    detail::Words<kCount> words{};
    copy(from, reinterpret_cast<std::byte*>(&words),
         kKnownWhole ? sizeof(words) : std::min(left, sizeof(words)), detail::Reuse::soon);
    return words;
  }
  template <int kCount, bool kKnownWhole = false>
  void store(std::byte* to, const detail::Words<kCount>& words, std::size_t left) const {
    copy(reinterpret_cast<const std::byte*>(&words), to,
         kKnownWhole ? sizeof(words) : std::min(left, sizeof(words)), detail::Reuse::soon);
  }
  void copy(const std::byte* from, std::byte* to, std::size_t bytes, detail::Reuse) const;
  template <class Destination>
  void fan_out(const std::byte* from, Destination destination, int destinations, std::size_t bytes,
               detail::Reuse) const {
    copy_to_all(from, list<std::byte>(destination, destinations), bytes);
  }
  void prefetch(const std::byte*) const {}
  void prefetch_to_l2(const std::byte*) const {}

  template <class Source, class Destination>
  void reduce(Source source, int sources, Destination destination, int destinations,
              std::size_t bytes, detail::Reuse) const {
    sum(list<const std::byte>(source, sources), list<std::byte>(destination, destinations), bytes);
  }
  template <class Source, class Destination>
  void sum_wide(Source source, int ranks, Destination destination, std::size_t count) const {
    widen_sum(list<const std::byte>(source, ranks), list<std::byte>(destination, ranks), count);
  }
  void sum_weighted(std::span<const std::byte* const> rows, const float* weights, float start,
                    std::byte* to, std::size_t bytes) const;

  template <class Join>
  [[nodiscard]] float across_row(float lower, float upper, Join join, int round, int parts) const {
    if (parts == 1) return sync(), join(lower, upper);
    float total = 0;
    for (const float value : trade(join(lower, upper), round, parts)) total = join(total, value);
    return total;
  }
  template <class Work>
  void share_out(std::size_t items, std::size_t /*item_bytes*/, Work work) const {
    for (std::size_t item = 0; item < items; ++item) work(*this, item);
  }
  std::int64_t scan(std::int64_t value, std::int64_t& total) const { return total = value, 0; }
  template <class Read>
  auto read_once(Read read) const {
    return read();
  }
  template <class Work>
  auto with_float(Work work) const {
    return work(BFloat16{});
  }
  template <class Work>
  bool with_form(Work work) const {
    return work(detail::Marked{});
  }

  [[nodiscard]] std::byte** peer_table(int which) const { return peer_tables_[which].data(); }
  template <class T, int kCount>
  [[nodiscard]] T* shared() const {
    static_assert(sizeof(T) * kCount <= sizeof(shared_));
    return reinterpret_cast<T*>(shared_.data());
  }
  template <class T, class Work>
  auto with_shared(Work work) const {
    T own;  // NOLINT(cppcoreguidelines-pro-type-member-init)
    return work(own);
  }
  void count_shared(std::uint32_t* counter) const { ++*counter; }
  void let_successor_start() const {}
  void note_fallback() const {}

  Reducer reducer;

 private:
  template <class Byte>
  struct List {
    Byte* addresses[kMaxRanks];
    std::size_t size;

    [[nodiscard]] std::span<Byte* const> all() const { return {addresses, size}; }
  };

  template <class Byte, class Address>
  static List<Byte> list(Address address, int count) {
    List<Byte> made{{}, static_cast<std::size_t>(count)};
    for (int index = 0; index < count; ++index) made.addresses[index] = address(index);
    return made;
  }

  static void copy_to_all(const std::byte* from, const List<std::byte>& to, std::size_t bytes);
  static void sum(const List<const std::byte>& from, const List<std::byte>& to, std::size_t bytes);
  static void widen_sum(const List<const std::byte>& from, const List<std::byte>& to,
                        std::size_t count);
  /// Waits for the values of all blocks that share a row.
  [[nodiscard]] std::span<const float> trade(float value, int round, int parts) const;

  int block_;
  int blocks_;
  std::span<std::vector<float>> row_sums_;
  mutable std::array<std::array<std::byte*, kMaxRanks>, 2> peer_tables_ = {};
  alignas(16) mutable std::array<std::byte, 1024> shared_ = {};
};

/// Runs one block of the protocol that has that place in SYMMEM_PROTOCOLS.
void run_protocol(std::size_t protocol, const Machine& machine,
                  const detail::KernelArguments& arguments);

}  // namespace symmem::traffic
