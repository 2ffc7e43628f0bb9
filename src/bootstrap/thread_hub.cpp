#include "bootstrap/thread_hub.hpp"

#include <chrono>
#include <cstddef>
#include <optional>
#include <utility>
#include <vector>

#include "bootstrap/deadline.hpp"
#include "bootstrap/interruption.hpp"

namespace symmem::detail {
namespace {

struct Mailbox {
  std::mutex mutex;
  std::condition_variable filled;
  /// Each with its sender.
  std::vector<std::pair<int, Frame>> frames;
  bool is_open = true;
};

using Mailboxes = std::vector<Mailbox>;

class ThreadTransport final : public Transport {
 public:
  ThreadTransport(std::shared_ptr<Mailboxes> mailboxes, int rank)
      : Transport(static_cast<int>(mailboxes->size())),
        mailboxes_(std::move(mailboxes)),
        rank_(rank) {}

  /// Unread frames would keep their objects alive for as long as any rank stays.
  ~ThreadTransport() override {
    Mailbox& own = (*mailboxes_)[rank_];
    std::vector<std::pair<int, Frame>> unread;  // Destroyed outside the lock.
    const std::scoped_lock lock(own.mutex);
    own.is_open = false;
    unread.swap(own.frames);
  }

  void send(int peer, const Frame& frame) override {
    Mailbox& mailbox = (*mailboxes_)[peer];
    {
      const std::scoped_lock lock(mailbox.mutex);
      if (mailbox.is_open) mailbox.frames.emplace_back(rank_, frame);
    }
    mailbox.filled.notify_one();
  }

  void progress(std::chrono::milliseconds patience) override {
    Mailbox& own = (*mailboxes_)[rank_];
    std::unique_lock lock(own.mutex);
    if (own.frames.empty() && patience.count() > 0) own.filled.wait_for(lock, patience);
    for (auto& [sender, frame] : own.frames) inbox(sender).push_back(std::move(frame));
    own.frames.clear();
  }

  [[nodiscard]] bool is_flushed(int /*peer*/) const override { return true; }
  [[nodiscard]] int hangup_descriptor(int /*peer*/) const override { return -1; }
  [[nodiscard]] bool has_hung_up(int /*peer*/) const override { return false; }

 private:
  std::shared_ptr<Mailboxes> mailboxes_;
  int rank_;
};

}  // namespace

struct ThreadHub::Room {
  explicit Room(const Meeting& first)
      : host(first.rank),
        terms(first.terms),
        is_present(static_cast<std::size_t>(first.size)),
        mailboxes(std::make_shared<Mailboxes>(first.size)) {}

  [[nodiscard]] bool is_full() const { return arrivals >= is_present.size(); }

  [[nodiscard]] std::vector<int> absent() const {
    return ranks_where(std::ssize(is_present), [&](int rank) { return !is_present[rank]; });
  }

  /// The first rank to arrive, and its terms.
  int host;
  std::string terms;
  std::vector<bool> is_present;
  std::size_t arrivals = 0;
  std::shared_ptr<Mailboxes> mailboxes;
  std::optional<Error> error;
  /// After a conflict the room stays until then, so that ranks still on their way raise too.
  std::chrono::steady_clock::time_point farewell;
};

std::unique_ptr<Transport> ThreadHub::meet(const Meeting& meeting) {
  const Deadline deadline(meeting.timeout);
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Room> room = enter(meeting);
  try {
    while (!room->error && !room->is_full()) {
      if (deadline.has_passed()) throw absence_error(room->absent(), meeting.timeout);
      if (meeting.while_waiting) meeting.while_waiting();
      changed_.wait_for(lock, kPollInterval);
      // The check may wait for a lock whose holder waits for this one.
      lock.unlock();
      const bool should_stop = is_interrupted();
      lock.lock();
      if (should_stop && !room->error && !room->is_full()) throw_if_interrupted();
    }
  } catch (const Error& error) {
    room->error = error;
    close(meeting.key, *room);
  }
  // With its own text: copies of an exception share theirs in a way that TSan cannot follow.
  if (room->error) throw Cancellation::of(*room->error).error();
  return std::make_unique<ThreadTransport>(room->mailboxes, meeting.rank);
}

std::shared_ptr<ThreadHub::Room> ThreadHub::enter(const Meeting& meeting) {
  const auto now = std::chrono::steady_clock::now();
  std::shared_ptr<Room>& current = rooms_[meeting.key];
  const bool is_next_attempt =
      current && current->error && (current->is_present[meeting.rank] || now >= current->farewell);
  if (!current || is_next_attempt) current = std::make_shared<Room>(meeting);
  std::shared_ptr<Room> room = current;

  if (!room->error) {
    if (meeting.terms != room->terms) {
      room->error = disagreement_error(room->host, room->terms, meeting.rank, meeting.terms);
    } else if (room->is_present[meeting.rank]) {
      room->error = duplicate_error(meeting.rank);
    }
    room->farewell = now + kFlushTime;
  }
  room->is_present[meeting.rank] = true;
  ++room->arrivals;
  if (room->is_full()) close(meeting.key, *room);
  return room;
}

void ThreadHub::close(const std::string& key, const Room& room) {
  const auto found = rooms_.find(key);
  if (found != rooms_.end() && found->second.get() == &room) rooms_.erase(found);
  changed_.notify_all();
}

}  // namespace symmem::detail
