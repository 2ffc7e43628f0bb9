#include "group/hosts/lookout.hpp"

#include <atomic>

#include "group/failure/fault_text.hpp"
#include "group/group_state.hpp"

namespace symmem::detail {

void Lookout::spread(const Error& cause) const {
  if (hosts_.stream_engine != nullptr) hosts_.stream_engine->abort();
  if (!hosts_.bulletin) return;
  std::vector<int> readers;
  // What this host's first rank has announced, it has posted too.
  if (hosts_.group.rank == 0 || !hosts_.group.team->failure_of(0)) {
    for (const int rank : hosts_.leaders) readers.push_back(hosts_.global_ranks[rank]);
  }
  hosts_.bulletin->announce(cause, std::move(readers));
}

void Lookout::guard(int queue, const Wait& wait, Stream stream,
                    const std::function<void()>& enqueue) {
  std::unique_lock lock(mutex_);
  const auto [entry, is_new] = numbers_.try_emplace(wait, numbers_.size() + 1);
  if (is_new) waits_.push_back(&entry->first);
  lock.unlock();
  std::uint32_t* word = hosts_.stream_engine->word_of(queue);
  hosts_.group.runtime().write_value(word, entry->second, stream);
  try {
    enqueue();
  } catch (const Error& error) {
    throw hosts_.news_or(hosts_.loss_of(wait.ranks, error.what()));
  }
  hosts_.group.runtime().write_value(word, 0, stream);
}

/// The engine does not say which transfer is late, but a host whose letter has come is not.
std::vector<int> Lookout::suspects(int queue, const Wait& wait) const {
  const GroupState& group = hosts_.group;
  const auto number_of = [&](int rank) {
    std::uint64_t number = 0;
    group.runtime().copy_now(hosts_.area(0, queue / kQueuesPerLane, Area::letters, 0) +
                                 (group.topology.hosts()[rank] + 1) * hosts_.letter_bytes,
                             &number, sizeof(number));
    return number;
  };
  std::vector<int> late = wait.ranks;
  const std::uint64_t own = number_of(group.world_rank);
  if (scope_of(wait.operation) == Scope::collective) {
    std::erase_if(late, [&](int rank) { return number_of(rank) == own; });
  }
  return late.empty() ? wait.ranks : late;
}

void Lookout::tick() {
  const GroupState& group = hosts_.group;
  Supervisor& supervisor = *group.supervisor;
  if (const std::optional<Error> cause = supervisor.failure()) return spread(*cause);
  if (const Bulletin* bulletin = hosts_.bulletin.get()) {
    if (const std::optional<Error> cause = bulletin->news()) return supervisor.fail(*cause);
    int first = 0;
    while (first < group.rank && group.team->is_gone(first)) ++first;
    // A look at MPI's board also moves on what a message has left in its buffers.
    bulletin->listen(first == group.rank || !hosts_.board->outlives_ranks);
  }
  std::vector<int> far;
  for (int rank = 0; rank < group.world_size; ++rank) {
    if (group.topology.is_near(rank)) continue;
    far.push_back(rank);
    if (!hosts_.board || !hosts_.board->has_died(hosts_.global_ranks[rank])) continue;
    const std::string host = group.topology.describe(group.topology.hosts()[rank]);
    return supervisor.fail(
        {ErrorCode::peer_lost, concat("rank ", rank, " on ", host, " has died"), rank});
  }
  if (hosts_.stream_engine == nullptr) return;

  const std::string loss = hosts_.stream_engine->failure();
  for (int queue = 0; queue < group.options.lanes * kQueuesPerLane; ++queue) {
    // The stream's next write clears this bit, which tells one long wait from many short ones.
    constexpr std::uint32_t kSeen = 1U << 31;
    const std::atomic_ref word(*hosts_.stream_engine->word_of(queue));
    std::uint32_t number = word.load();
    if (number == 0) continue;
    std::unique_lock lock(mutex_);
    const Wait& wait = *waits_[number % kSeen - 1];
    lock.unlock();
    const std::string_view action = name_of(wait.operation);
    if (!loss.empty()) {
      return supervisor.fail(
          prefixed(action, hosts_.news_or(hosts_.loss_of(suspects(queue, wait), loss))));
    }
    if (number < kSeen) {
      word.compare_exchange_strong(number, number | kSeen);
      deadlines_.insert_or_assign(queue, Deadline(wait.timeout));
    } else if (deadlines_.at(queue).has_passed()) {
      return supervisor.fail(
          prefixed(action, hosts_.silence_of(suspects(queue, wait), wait.timeout)));
    }
  }
  if (!loss.empty()) supervisor.fail(hosts_.news_or(hosts_.loss_of(far, loss)));
}

}  // namespace symmem::detail
