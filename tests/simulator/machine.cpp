#include "simulator/machine.hpp"

#include <bit>

#include "exec/cpu/cpu_machine.hpp"
#include "simulator/plain_accesses.hpp"

namespace symmem::sim {

using detail::CpuMachine;
using detail::Packet;

static_assert(std::is_same_v<Machine<false>::Mailbox, CpuMachine::Mailbox> &&
                  !(CpuMachine::kPushFlags || CpuMachine::kQueued || CpuMachine::kSyncEndsLoads ||
                    CpuMachine::kSplitsRows || CpuMachine::kMulticast),
              "Machine<false> must have the traits of CpuMachine");

void note_plain_read(const void* at, std::size_t bytes) {
  if (position_of(at) < sizeof(arena)) memory.note_read(at, bytes);
}

void note_plain_write(const void* at, std::size_t bytes) {
  if (position_of(at) < sizeof(arena)) memory.note_write(at, bytes);
}

void ThreadGroup::copy(const std::byte* from, std::byte* to, std::size_t bytes,
                       detail::Reuse) const {
  if (from != to) sum(&from, 1, Name::own, &to, 1, Name::own, bytes);
}

void ThreadGroup::sum(const std::byte* const* from, int sources, Name from_name,
                      std::byte* const* to, int destinations, Name to_name,
                      std::size_t bytes) const {
  constexpr std::size_t kBatch = 64;
  const std::size_t count = bytes / sizeof(float);
  const std::size_t share = (member + Random(position_of(to[0])).below(size)) % size;
  const std::size_t end = count * (share + 1) / size;
  for (std::size_t first = count * share / size; first < end; first += kBatch) {
    const std::size_t length = std::min(kBatch, end - first);
    std::array<float, kBatch> total;
    for (int source = 0; source < sources; ++source) {
      const float* values = reinterpret_cast<const float*>(from[source]) + first;
      scheduler.step();
      memory.note_read(values, length * sizeof(float), from_name);
      for (std::size_t i = 0; i < length; ++i) {
        total[i] = source == 0 ? values[i] : total[i] + values[i];
      }
    }
    for (int destination = 0; destination < destinations; ++destination) {
      float* values = reinterpret_cast<float*>(to[destination]) + first;
      scheduler.step();
      memory.note_write(values, length * sizeof(float), to_name);
      std::copy_n(total.begin(), length, values);
    }
  }
}

ThreadMachine::Reducer::Accumulator ThreadMachine::Reducer::start(std::uint64_t word) const {
  return std::bit_cast<Accumulator>(word);
}

ThreadMachine::Reducer::Accumulator ThreadMachine::Reducer::add(Accumulator total,
                                                                std::uint64_t word) const {
  return {total[0] + start(word)[0], total[1] + start(word)[1]};
}

std::uint64_t ThreadMachine::Reducer::finish(Accumulator total) const {
  return std::bit_cast<std::uint64_t>(total);
}

void ThreadMachine::read(const std::byte* from, void* to, std::size_t bytes) {
  scheduler.step();
  memory.note_read(from, bytes);
  std::memcpy(to, from, bytes);
}

void ThreadMachine::write(const void* from, std::byte* to, std::size_t bytes) {
  scheduler.step();
  memory.note_write(to, bytes);
  std::memcpy(to, from, bytes);
}

/// Sleeps until a word that the wait has polled changes. Time passes only as far as the wait's next
/// look at the group's health, so a wait that nothing ends is a deadlock and not a timeout.
void ThreadMachine::rest(std::uint64_t waited_ns) const {
  constexpr std::uint64_t kUntilNextLookNs = 1'000'000;
  now_ns_ += kUntilNextLookNs;
  if (waited_ns == 0) {
    scheduler.step();  // It has yet to poll the health.
  } else if (place_.timeout_odds != 0 && scheduler.random.one_in(place_.timeout_odds)) {
    has_trouble = true;
    now_ns_ += kTimeoutNs;
    scheduler.yield();
  } else {
    scheduler.sleep();
  }
}

/// Additions do not race with each other, so one that misses a sync shows by its result.
void ThreadMachine::count_shared(std::uint32_t* counter) const {
  scheduler.step();
  memory.note_read(counter, sizeof(*counter));
  ++memory.unchecked(counter);
}

void ThreadMachine::store_packet(Packet* to, Packet packet) const {
  memory.end_reads();  // Its data comes from them.
  store_relaxed(&to->low, packet.low);
  store_relaxed(&to->high, packet.high);
}

Packet ThreadMachine::load_packet(const Packet* from, Order order) const {
  return {memory.load(&from->low, sizeof(from->low), order),
          memory.load(&from->high, sizeof(from->high), order)};
}

void ThreadMachine::multicast_store_relaxed(std::uint64_t* word, std::uint64_t value) const {
  for (int rank = 0; rank < place_.world_size; ++rank) store_relaxed(on_rank(rank, word), value);
}

void ThreadMachine::multicast_store_release(std::uint64_t* word, std::uint64_t value) const {
  for (int rank = 0; rank < place_.world_size; ++rank) store_release(on_rank(rank, word), value);
}

std::array<std::byte*, kMostRanks> ThreadMachine::members(const std::byte* multicast) const {
  if (owner_of(multicast) != kMulticastRank) scheduler.fail("not a multicast address");
  std::array<std::byte*, kMostRanks> all{};
  for (int rank = 0; rank < place_.world_size; ++rank) {
    all[rank] = on_rank(rank, const_cast<std::byte*>(multicast));
  }
  return all;
}

void ThreadMachine::multicast_sum(DataType, const std::byte* from, std::byte* to, std::size_t bytes,
                                  bool to_all) const {
  const int ranks = place_.world_size;
  const auto destinations = to_all ? members(to) : std::array<std::byte*, kMostRanks>{to};
  whole_block().sum(members(from).data(), ranks, Name::multicast, destinations.data(),
                    to_all ? ranks : 1, to_all ? Name::multicast : Name::own, bytes);
}

void ThreadMachine::multicast_copy(const std::byte* from, std::byte* to, std::size_t bytes) const {
  whole_block().sum(&from, 1, Name::own, members(to).data(), place_.world_size, Name::multicast,
                    bytes);
}

struct ThreadMachine::Meeting {
  int arrived;
  int round;
  /// Rounds alternate, so that the quick can give again while the slow still take.
  std::array<std::array<Gift, kMostThreads>, 2> gifts;
};

ThreadMachine::Meeting& ThreadMachine::meeting(int first_thread, Party party) {
  static Meeting meetings[kMostThreads][3];
  return meetings[first_thread][static_cast<int>(party)];
}

void ThreadMachine::reset() {
  for (int thread = 0; thread < kMostThreads; ++thread) {
    for (const Party party : {Party::block, Party::workers, Party::cluster}) {
      meeting(thread, party).arrived = 0;
    }
  }
}

const ThreadMachine::Gift* ThreadMachine::exchange(Gift gift, int parts, bool orders_memory) const {
  const int index = block() % parts * threads() + thread();
  const int first = scheduler.current() - index;
  Meeting& place = meeting(first, parts > 1              ? Party::cluster
                                  : have_listeners_left_ ? Party::workers
                                                         : Party::block);
  const int round = place.round;
  place.gifts[round][index] = gift;
  if (++place.arrived == parts * present()) {
    Threads all = 0;
    for (int part = 0; part < parts; ++part)
      all |= threads_from(first + part * threads(), present());
    if (orders_memory) memory.meet(all);
    scheduler.wake(all & ~threads_from(scheduler.current()));
    place.arrived = 0;
    place.round = 1 - round;
    scheduler.step();
  }
  while (place.round == round) scheduler.sleep();
  return place.gifts[round].data();
}

std::byte** ThreadMachine::peer_table(int which) const {
  static_assert(kHealthAt + sizeof(device::detail::Health) <= kPeerTablesAt);
  return address<std::byte*>(own_rank(), kPeerTablesAt) + (2 * block() + which) * kMostRanks;
}

bool ThreadMachine::sync_all(bool vote) const {
  const Gift* votes = exchange({vote ? 1 : 0}, 1, true);
  const Gift* end = votes + present();
  have_listeners_left_ = do_listeners_leave_;
  return std::all_of(votes, end, [](const Gift& given) { return given[0] != 0; });
}

std::int64_t ThreadMachine::scan(std::int64_t value, std::int64_t& total) const {
  const Gift* values = exchange({value}, 1, false);
  std::int64_t earlier = 0;
  total = 0;
  for (int index = 0; index < threads(); ++index) {
    if (index == thread()) earlier = total;
    total += values[index][0];
  }
  return earlier;
}

}  // namespace symmem::sim
