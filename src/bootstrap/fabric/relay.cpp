#include "bootstrap/fabric/relay.hpp"

#include <algorithm>
#include <condition_variable>
#include <exception>
#include <limits>
#include <map>
#include <mutex>
#include <utility>

#include "bootstrap/fabric/entry.hpp"
#include "bootstrap/polling.hpp"
#include "bootstrap/shm/normal_exit.hpp"
#include "support/errors.hpp"

namespace symmem::detail {
namespace {

using RelayClock = std::chrono::steady_clock;

/// Between two looks at the board: at least, at most within a step, and at most otherwise.
constexpr Duration kShortestRest = std::chrono::milliseconds(1);
constexpr Duration kRestInAStep = std::chrono::milliseconds(20);
constexpr Duration kLongestRest = std::chrono::milliseconds(200);
/// How long a digest is held back for the rest of a round's frames.
constexpr Duration kLongestHold = std::chrono::milliseconds(100);
constexpr Duration kPulseInterval = std::chrono::seconds(1);
constexpr Duration kSilenceBeforeATrial = std::chrono::milliseconds(1500);
constexpr int kTrialsToBury = 2;
/// How long a step bears with a store that throws.
constexpr Duration kLongestOutage = std::chrono::seconds(2);

}  // namespace

/// What the rank's threads and the courier hand each other.
struct Relay::Desk {
  struct End {
    Entry::Fate fate;
    std::string failure;
  };

  void wake_courier() {
    has_work = true;
    work.notify_one();
  }

  std::mutex mutex;
  std::condition_variable work;
  std::condition_variable news;
  bool has_work = true;
  bool is_leaving = false;
  bool is_exiting = false;
  bool has_posted_exit = false;
  /// A step waits until about then.
  RelayClock::time_point awaited_until;
  std::vector<PostedFrame> outgoing;
  FramePosition sent;
  FramePosition posted;
  /// The collector's step must not end before its peers can end theirs: its program may then keep
  /// the store from this thread.
  bool owes_a_digest = false;
  std::vector<std::pair<int, Frame>> incoming;
  /// By peer.
  std::map<int, End> ends;
};

/// The thread. It owns all that it touches, since one that is stuck in a store outlives the team.
class Relay::Courier {
 public:
  Courier(std::shared_ptr<Desk> desk, Fabric fabric, std::string job, std::vector<int> global_ranks,
          int rank, ControlPage control)
      : desk_(std::move(desk)),
        fabric_(std::move(fabric)),
        job_(std::move(job)),
        global_ranks_(std::move(global_ranks)),
        rank_(rank),
        size_(control.size()),
        control_(std::move(control)),
        entries_(size_),
        texts_(size_) {}

  void run() {
    std::optional<RelayClock::time_point> outage;
    do {
      try {
        take_turn();
        outage.reset();
      } catch (const std::exception& error) {
        if (!outage) outage = RelayClock::now();
        // For good, since the peers may have ended the step.
        if (is_awaited_ && RelayClock::now() - *outage > kLongestOutage) {
          control_.mark_failed(
              rank_, {ErrorCode::system,
                      concat("the store through which the machines talk has failed (", error.what(),
                             "); it must outlive the group"),
                      rank_});
        }
      }
      if (!is_leaving_) rest(outage ? retry_interval(RelayClock::now() - *outage) : rest_time());
    } while (!is_leaving_);
  }

 private:
  /// Whatever the store throws, the next turn takes up what this one has left.
  void take_turn() {
    std::unique_lock lock(desk_->mutex);
    const bool has_work = std::exchange(desk_->has_work, false);
    is_leaving_ = desk_->is_leaving;
    const auto ends = desk_->ends;
    is_awaited_ = RelayClock::now() < desk_->awaited_until;
    Entry& own = entries_[rank_];
    std::ranges::move(std::exchange(desk_->outgoing, {}), std::back_inserter(own.frames));
    own.reached = desk_->sent;
    own.is_exiting = desk_->is_exiting;
    lock.unlock();

    if (has_work) last_news_ = RelayClock::now();
    const bool beats = fabric_.board->outlives_ranks && pulse_.is_due(kPulseInterval);
    must_post_ = must_post_ || has_work || beats;
    // A step that waits long looks at the peers' notes, to see whether they are in another call.
    must_ring_ = must_ring_ || has_work || (beats && is_awaited_);

    for (const auto& [peer, end] : ends) bury(peer, end);
    if (is_leaving_) {
      own.fate = Entry::Fate::left;
      if (const auto failure = control_.failure_of(rank_)) own.failure = encode_error(*failure);
    }
    if (must_post_) post_own();
    if (must_ring_) ring();
    if (is_leaving_) return;
    if (watch_.is_due(kLongestRest)) watch_predecessor();
    collects() ? collect() : read_digest();
    lock.lock();
    if (!held_ && std::exchange(desk_->owes_a_digest, false)) desk_->news.notify_all();
  }

  [[nodiscard]] bool collects() const {
    return std::ranges::none_of(std::span(entries_).first(rank_), is_present);
  }

  [[nodiscard]] Duration rest_time() const {
    return std::clamp<Duration>((RelayClock::now() - last_news_) / 4, kShortestRest,
                                is_awaited_ ? kRestInAStep : kLongestRest);
  }

  void rest(Duration time) {
    std::unique_lock lock(desk_->mutex);
    desk_->work.wait_for(lock, time, [&] { return desk_->has_work; });
  }

  void post_own() {
    Entry& own = entries_[rank_];
    // A peer that has sent a later frame has no more use for a frame.
    std::erase_if(own.frames, [&](const PostedFrame& frame) {
      return std::ranges::all_of(entries_, [&](const Entry& entry) {
        return !is_present(entry) || entry.reached > frame.position;
      });
    });
    own.read_notes(control_.notes(rank_));
    ++own.version;
    post(concat(rank_), texts_[rank_] = own.text());
    must_post_ = false;
    const std::scoped_lock lock(desk_->mutex);
    desk_->posted = own.reached;
    desk_->owes_a_digest = collects();
    desk_->has_posted_exit = own.is_exiting;
    desk_->news.notify_all();
  }

  /// No value comes twice, so whichever of two writers is the later, the listener sees a change.
  void ring() {
    post("bell", concat(rank_, '/', ++posts_));
    must_ring_ = false;
  }

  /// Its last frames stay in the entry.
  void bury(int peer, const Desk::End& end) {
    if (!is_present(entries_[peer])) return;
    Entry last = Entry::in(read(concat(peer)));
    if (is_present(last)) {
      last.version = std::numeric_limits<std::uint64_t>::max();
      last.fate = end.fate;
      last.failure = end.failure;
      must_ring_ = true;
      post(concat(peer), last.text());
      ring();
    }
    take(peer, last.text());
  }

  /// This is how the next rank takes over from a collector that has gone, and how anyone learns of
  /// the end of a machine's last rank. Silence alone proves nothing: Python's stores need the GIL,
  /// which a correct program may hold for long. But a process that has ended takes its handles with
  /// it.
  void watch_predecessor() {
    for (int back = 1; back < size_; ++back) {
      const int peer = (rank_ + size_ - back) % size_;
      if (!is_present(entries_[peer])) continue;
      const std::string text = read(concat(peer));
      // A live rank's frames come only with the digest, and so after all that rank 0 has seen.
      const Entry entry = Entry::in(text);
      if (!is_present(entry)) {
        take(peer, text);
        continue;
      }
      const std::pair heard(peer, entry.version);
      if (std::exchange(last_heard_, heard) != heard) {
        silence_ = {};
        failed_trials_ = 0;
      }
      if (fabric_.board->outlives_ranks && silence_.is_due(kSilenceBeforeATrial)) {
        failed_trials_ = fabric_.is_gone(global_ranks_[peer]) ? failed_trials_ + 1 : 0;
      }
      if (failed_trials_ >= kTrialsToBury) {
        bury(peer, {entry.is_exiting ? Entry::Fate::left : Entry::Fate::died, {}});
      }
      return;
    }
  }

  void collect() {
    if (std::string bell = read("bell"); bell != bell_) {
      for (int peer = 0; peer < size_; ++peer) {
        if (peer != rank_ && is_present(entries_[peer])) take(peer, read(concat(peer)));
      }
      if (!held_) held_ = Timer{};
      bell_ = std::move(bell);
    }
    const bool is_round_complete = std::ranges::all_of(entries_, [&](const Entry& entry) {
      return !is_present(entry) || entry.reached == entries_[rank_].reached;
    });
    if (!held_ || !(is_round_complete || held_->is_due(kLongestHold))) return;
    post("digest", encode(texts_));
    post("edition", concat(rank_, '/', ++posts_));
    held_.reset();
  }

  void read_digest() {
    std::string edition = read("edition");
    if (edition == edition_) return;
    std::vector<std::string> texts;
    decode(read("digest"), texts);
    edition_ = std::move(edition);
    // From the back, so that rank 0's frames come last.
    for (int peer = size_; peer-- > 0;) {
      if (peer != rank_) take(peer, texts.at(peer));
    }
  }

  /// The notes, then the frames, then the end: each is seen only after what came before it.
  void take(int peer, const std::string& text) {
    if (Entry::version_in(text) <= entries_[peer].version) return;
    const Entry before = std::exchange(entries_[peer], Entry::in(texts_[peer] = text));
    const Entry& entry = entries_[peer];
    entry.write_notes(control_.notes(peer), before);
    if (entry.reached > before.reached) last_news_ = RelayClock::now();

    const std::scoped_lock lock(desk_->mutex);
    desk_->owes_a_digest = collects();
    for (const PostedFrame& frame : entry.frames) {
      if (frame.position <= before.reached) continue;
      desk_->incoming.emplace_back(peer, Frame{frame.kind, frame.position.step, {frame.bytes}});
    }
    desk_->news.notify_all();
    if (!entry.failure.empty()) control_.mark_failed(peer, decode_error(entry.failure));
    if (entry.fate == Entry::Fate::left) control_.mark_left(peer);
    if (entry.fate == Entry::Fate::died) control_.mark_ended(peer, -1);
  }

  static bool is_present(const Entry& entry) { return entry.fate == Entry::Fate::present; }

  void post(const std::string& key, const std::string& note) const {
    fabric_.board->post(concat(job_, '/', key), note, global_ranks_);
  }
  [[nodiscard]] std::string read(const std::string& key) const {
    return fabric_.board->read(concat(job_, '/', key)).value_or("");
  }

  struct Timer {
    /// If so, it starts again.
    bool is_due(Duration interval) {
      const RelayClock::time_point now = RelayClock::now();
      if (now - start < interval) return false;
      start = now;
      return true;
    }

    RelayClock::time_point start = RelayClock::now();
  };

  std::shared_ptr<Desk> desk_;
  Fabric fabric_;
  std::string job_;
  std::vector<int> global_ranks_;
  int rank_;
  int size_;
  ControlPage control_;
  /// The latest of each rank, and the same as it was posted.
  std::vector<Entry> entries_;
  std::vector<std::string> texts_;
  std::uint64_t posts_ = 0;
  std::string bell_;
  std::string edition_;
  bool is_awaited_ = false;
  RelayClock::time_point last_news_;
  /// The predecessor, and its version.
  std::pair<int, std::uint64_t> last_heard_;
  int failed_trials_ = 0;
  /// Each stays set until the store has taken it.
  bool must_post_ = false;
  bool must_ring_ = false;
  bool is_leaving_ = false;
  Timer pulse_;
  Timer watch_;
  Timer silence_;
  /// Set while the collector knows more than its digest says.
  std::optional<Timer> held_;
};

Relay::Relay(Fabric fabric, std::string job, std::vector<int> global_ranks, int rank,
             ControlPage control)
    : Transport(control.size()),
      first_peer_(rank == 0 ? 1 : 0),
      board_(fabric.board),
      desk_(std::make_shared<Desk>()) {
  exit_hook_ = at_exit([board = board_, desk = desk_](bool) {
    board->await([&] {
      std::unique_lock lock(desk->mutex);
      if (!board->outlives_ranks || desk->is_leaving || std::exchange(desk->is_exiting, true))
        return;
      desk->wake_courier();
      desk->news.wait_for(lock, kFlushTime, [&] { return desk->has_posted_exit; });
    });
  });
  auto courier = std::make_unique<Courier>(desk_, std::move(fabric), std::move(job),
                                           std::move(global_ranks), rank, std::move(control));
  thread_ = run_apart([own = std::move(courier)]() mutable { std::exchange(own, nullptr)->run(); });
}

void Relay::send(int peer, const Frame& frame) {
  if (frame.message.descriptor) {
    fail(ErrorCode::unavailable, "a descriptor cannot reach another machine; use the cuda backend");
  }
  if (peer != first_peer_) return;
  const std::scoped_lock lock(desk_->mutex);
  FramePosition& sent = desk_->sent;
  sent = {frame.step, frame.step == sent.step ? sent.round + 1 : 1};
  desk_->outgoing.push_back({sent, frame.kind, frame.message.bytes});
  desk_->awaited_until = RelayClock::now() + kLongestRest;
  desk_->wake_courier();
}

void Relay::progress(std::chrono::milliseconds patience) {
  std::unique_lock lock(desk_->mutex);
  if (patience.count() > 0 && desk_->incoming.empty()) {
    desk_->awaited_until = RelayClock::now() + kLongestRest;
    desk_->news.wait_for(lock, std::max<Duration>(patience, kRestInAStep));
  }
  for (auto& [peer, frame] : std::exchange(desk_->incoming, {})) {
    inbox(peer).push_back(std::move(frame));
  }
}

bool Relay::is_flushed(int /*peer*/) const {
  const std::scoped_lock lock(desk_->mutex);
  return desk_->posted == desk_->sent && !desk_->owes_a_digest;
}

void Relay::publish_notes() const {
  const std::scoped_lock lock(desk_->mutex);
  desk_->wake_courier();
}

void Relay::report_end(int peer, bool has_died, const std::optional<Error>& failure) const {
  const Desk::End end{has_died ? Entry::Fate::died : Entry::Fate::left,
                      failure ? encode_error(*failure) : ""};
  const std::scoped_lock lock(desk_->mutex);
  if (desk_->ends.try_emplace(peer, end).second) desk_->wake_courier();
}

void Relay::leave() const noexcept {
  std::unique_lock lock(desk_->mutex);
  if (std::exchange(desk_->is_leaving, true)) return;
  desk_->wake_courier();
  lock.unlock();
  board_->await([&] { thread_.wait_for(kFlushTime); });
}

}  // namespace symmem::detail
