#include "group/hosts/lookout.hpp"

#include <atomic>
#include <condition_variable>
#include <thread>

#include "group/failure/fault_text.hpp"
#include "group/group_state.hpp"
#include "protocol/letters.hpp"
#include "support/signals_blocked.hpp"

namespace symmem::detail {

/// All that the thread touches: one that is stuck in a store outlives the group.
struct Lookout::Mail {
  void run(Board& board, const std::string& job, int rank, std::span<const int> leaders,
           Duration timeout) {
    const std::string key = job + "/failure";
    std::optional<Deadline> pulsing;
    std::unique_lock lock(mutex);
    for (int pulse = 0; !is_stopping || (failure && !pulsing);) {
      changed.wait_for(lock, kInterval, [&] { return is_stopping || (failure && !pulsing); });
      const std::optional<Error> cause = failure;
      const bool is_open = !is_stopping;
      std::optional<std::string> note;
      lock.unlock();
      if (cause && !pulsing) {
        pulsing.emplace(timeout);
        if (is_first_to_know && !board.read(key)) board.post(key, encode_error(*cause), leaders);
      }
      if (is_open && pulsing && board.outlives_ranks && !pulsing->has_passed()) {
        board.post(pulse_key(job, rank), concat(++pulse), {});
      }
      if (is_open && !cause && listens) note = board.read(key);
      lock.lock();
      if (note) news = decode_error(*note);
    }
  }

  /// One rank of a host listens, and its team hears from that one.
  std::atomic<bool> listens = false;
  std::atomic<bool> is_first_to_know = true;
  std::mutex mutex;
  std::condition_variable changed;
  std::optional<Error> failure;
  std::optional<Error> news;
  bool is_stopping = false;
  bool is_running = false;
};

std::string Lookout::pulse_key(const std::string& job, int rank) {
  return concat(job, "/pulse/", rank);
}

Lookout::Lookout(Hosts& hosts) : hosts_(hosts), mail_(std::make_shared<Mail>()) {
  if (!hosts.board || !hosts.board->is_thread_safe) return;
  const GroupState& group = hosts.group;
  std::vector<int> leaders(group.topology.host_count());
  for (int host = 0; int& leader : leaders) {
    leader = hosts.global_ranks[group.topology.ranks_of(host++).front()];
  }
  mail_->is_running = true;
  const SignalsBlocked blocked;
  std::thread([mail = mail_, board = hosts.board, job = hosts.job, rank = group.world_rank, leaders,
               timeout = *group.options.timeout, log = group.log]() mutable {
    try {
      mail->run(*board, job, rank, leaders, timeout);
    } catch (const std::exception&) {
      log.info("the store is gone, so failures no longer reach other hosts through it");
    }
    board.reset();
    const std::scoped_lock lock(mail->mutex);
    mail->is_running = false;
    mail->changed.notify_all();
  }).detach();
}

void Lookout::spread(const Error& cause) const {
  if (hosts_.stream_engine != nullptr) hosts_.stream_engine->abort();
  const std::scoped_lock lock(mail_->mutex);
  if (mail_->failure) return;
  mail_->is_first_to_know = hosts_.group.rank == 0 || !hosts_.group.team->failure_of(0);
  mail_->failure = cause;
  mail_->changed.notify_all();
}

std::optional<Error> Lookout::news() const {
  const std::scoped_lock lock(mail_->mutex);
  return mail_->news;
}

void Lookout::stop() const noexcept {
  std::unique_lock lock(mail_->mutex);
  if (std::exchange(mail_->is_stopping, true)) return;
  mail_->changed.notify_all();
  mail_->changed.wait_for(lock, kFlushTime, [&] { return !mail_->is_running; });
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
  if (const std::optional<Error> cause = news()) return supervisor.fail(*cause);
  int first = 0;
  while (first < group.rank && group.team->is_gone(first)) ++first;
  mail_->listens = first == group.rank;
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
