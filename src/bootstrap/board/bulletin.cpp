#include "bootstrap/board/bulletin.hpp"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <utility>

#include "bootstrap/meeting.hpp"
#include "bootstrap/polling.hpp"
#include "support/text.hpp"
#include "support/wire.hpp"

namespace symmem::detail {

/// All that the thread touches: one that is stuck in a store outlives the group.
struct Bulletin::State {
  static constexpr std::chrono::milliseconds kInterval{200};

  template <class Test>
  bool rest_until(Test test) {
    const Duration outage =
        down_since ? std::chrono::steady_clock::now() - *down_since : Duration();
    std::unique_lock lock(mutex);
    return changed.wait_for(lock, std::max<Duration>(kInterval, retry_interval(outage)), test);
  }

  /// A store that throws may be back later.
  template <class Calls>
  void try_store(const Log& log, Calls calls) {
    try {
      calls();
      down_since.reset();
    } catch (const std::exception& error) {
      if (down_since) return;
      down_since = std::chrono::steady_clock::now();
      log.info("failures reach no other host while the store fails: ", error.what());
    }
  }

  void run(Board& board, Duration timeout, const Log& log) {
    const std::string key = job + "/failure";
    bool has_failed = false;
    while (!rest_until([&] { return (has_failed = failure.has_value()) || is_stopping; })) {
      std::optional<std::string> note;
      if (listens) try_store(log, [&] { note = board.read(key); });
      const std::scoped_lock lock(mutex);
      if (note) news = decode_error(*note);
    }
    if (!has_failed) return;
    bool has_told = readers.empty();
    const Deadline deadline(timeout);
    int pulse = 0;
    do {
      try_store(log, [&] {
        if (!has_told && !board.read(key)) board.post(key, encode_error(*failure), readers);
        has_told = true;
        if (!board.outlives_ranks || (deadline.has_passed() && open_round == 0)) return;
        board.post(concat(job, "/pulse/", rank), concat(++pulse), {});
      });
    } while (board.outlives_ranks && !rest_until([&] { return is_stopping; }));
  }

  std::optional<std::chrono::steady_clock::time_point> down_since;
  std::string job;
  int rank;
  std::atomic<bool> listens = false;
  std::atomic<int> open_round = 0;
  std::mutex mutex;
  std::condition_variable changed;
  std::optional<Error> news;
  /// These two are set once.
  std::optional<Error> failure;
  std::vector<int> readers;
  bool is_stopping = false;
};

Bulletin::Bulletin(std::shared_ptr<Board> board, std::string job, std::vector<int> global_ranks,
                   int rank, Duration timeout, const Log& log)
    : board_(std::move(board)),
      global_ranks_(std::move(global_ranks)),
      state_(std::make_shared<State>()),
      members_(numbers_below(static_cast<int>(global_ranks_.size()))) {
  state_->job = std::move(job);
  state_->rank = rank;
  if (!board_->is_thread_safe) return;
  thread_ = run_apart([state = state_, kept = board_, timeout, log]() mutable {
    state->run(*std::exchange(kept, nullptr), timeout, log);
  });
}

void Bulletin::listen(bool listens) const {
  state_->listens = listens;
}

std::optional<Error> Bulletin::news() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->news;
}

void Bulletin::announce(const Error& cause, std::vector<int> readers) const {
  const std::scoped_lock lock(state_->mutex);
  if (state_->failure) return;
  state_->failure = cause;
  state_->readers = std::move(readers);
  state_->changed.notify_all();
}

void Bulletin::stop() const noexcept {
  std::unique_lock lock(state_->mutex);
  if (std::exchange(state_->is_stopping, true)) return;
  lock.unlock();
  state_->changed.notify_all();
  if (thread_.valid()) board_->await([&] { thread_.wait_for(kFlushTime); });
}

int Bulletin::open_round() const noexcept {
  return state_->open_round;
}

bool Bulletin::is_dead(int rank) {
  constexpr std::chrono::seconds kLongestSilence{3};
  if (board_->has_died(global_ranks_[rank])) return true;
  if (open_round() == 0 || rank == state_->rank || !board_->outlives_ranks) return false;
  const auto now = std::chrono::steady_clock::now();
  Pulse& last = pulses_[rank];
  if (now - last.read > State::kInterval) {
    const auto note = board_->read(concat(state_->job, "/pulse/", rank));
    if (std::exchange(last.note, note) != note) last.changed = now;
    last.read = now;
  }
  return last.read - last.changed > kLongestSilence;
}

// A board has no compare-and-swap, so the lowest rank that is neither dead nor late decides.
Membership::Outcome Bulletin::agree_on_members(bool says_yes, Duration timeout) {
  const int own = state_->rank;
  const bool confirms = open_round() != 0;
  if (!confirms) pulses_.clear();
  Membership::Outcome outcome{};
  if (std::ranges::count(members_, own) != 0) {
    const std::string name = concat(state_->job, "/vote/", state_->open_round = ++round_);
    board_->post(concat(name, '/', own), says_yes ? "yes" : "no", global_ranks_);
    std::map<int, std::optional<std::string>> answers;
    std::optional<std::string> decision;
    for (const Deadline deadline(timeout); !(decision = board_->read(name));) {
      bool is_known = true;
      const bool is_late = deadline.has_passed();
      outcome = {{}, true};
      for (const int rank : members_) {
        const bool lives = !is_dead(rank);
        if (lives && !answers[rank]) answers[rank] = board_->read(concat(name, '/', rank));
        if (lives && answers[rank]) outcome.present.push_back(rank);
        is_known = is_known && (is_late || !lives || answers[rank]);
        outcome.is_unanimous = outcome.is_unanimous && lives && answers[rank] == "yes";
        if (!outcome.present.empty() && outcome.present.front() < own) break;
      }
      if (is_known && outcome.present.front() == own && !board_->read(name)) {
        board_->post(name, encode(outcome.present, outcome.is_unanimous), global_ranks_);
      }
      throw_if_interrupted();
      std::this_thread::sleep_for(kPollInterval);
    }
    decode(*decision, members_, outcome.is_unanimous);
  }
  const bool is_member = std::ranges::count(members_, own) != 0;
  if (!is_member || (confirms && outcome.is_unanimous)) state_->open_round = 0;
  if (is_member) return {members_, outcome.is_unanimous};
  fail(ErrorCode::timeout, format_ranks(members_), " went on without rank ", own,
       ", which came too late; give them more patience");
}

}  // namespace symmem::detail
