#include "operations/messages/messenger.hpp"

#include <algorithm>
#include <new>
#include <utility>

#include <symmem/device/wait.hpp>

#include "bootstrap/interruption.hpp"
#include "group/failure/diagnosis.hpp"
#include "group/failure/fault_text.hpp"
#include "group/group_state.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"

namespace symmem::detail {

class MessageRequest final : public RequestState {
 public:
  MessageRequest(Messenger& owner, Operation kind, std::optional<Duration> timeout, bool blocks)
      : operation(kind), is_blocking(blocks), messenger_(owner), timeout_(timeout) {}

  void poll() override { messenger_.poll(); }
  void block(std::optional<Duration> timeout) override;
  bool cancel() override;
  void watch(const Group&, std::function<void()> callback) override {
    messenger_.progress_.add_callback(*this, std::move(callback));
  }

  const Operation operation;
  const bool is_blocking;
  // With the messenger's lock.
  std::vector<PendingMessage> messages;
  std::size_t unfinished = 0;
  std::list<std::shared_ptr<MessageRequest>>::iterator place;
  /// Grows as its data moves, which starts its deadline anew. Relaxed: it orders nothing.
  std::atomic<std::uint64_t> steps = 0;

 private:
  [[nodiscard]] std::optional<Error> explain_silence(Duration waited) const;

  Messenger& messenger_;
  std::optional<Duration> timeout_;
};

namespace {

/// Rests only for as long as no message at all has moved.
struct MessageWaiter : device::ThisBlock {
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): machines are not polymorphic.
  void rest(std::uint64_t waited_ns) const {
    if (waited_ns > kLongWaitNs && is_interrupted()) progress.note_interruption();
    if (std::exchange(has_moved, false) || waited_ns < quiet_since_ns) quiet_since_ns = waited_ns;
    rest_or_yield(waited_ns - quiet_since_ns);
  }

  const Progress& progress;
  mutable bool has_moved = false;
  mutable std::uint64_t quiet_since_ns = 0;
};

}  // namespace

void MessageRequest::block(std::optional<Duration> timeout) {
  using device::detail::Status;
  const GroupState& group = messenger_.group_;
  device::Watch watch = group.watch({.timeout = timeout ? timeout : timeout_});
  watch.is_queued = false;
  // A GPU's flags are out of this thread's reach, and its failures reach the Health too.
  device::detail::FaultFlags no_faults{};
  watch.fault_flags = &no_faults;
  const MessageWaiter waiter{{}, messenger_.progress_};
  ++messenger_.waiters_;
  std::optional<Error> expiry;
  while (!is_done() && !expiry) {
    const std::uint64_t before = steps.load(std::memory_order_relaxed);
    const auto has_advanced = [&] {
      if (messenger_.poll()) waiter.has_moved = true;
      return is_done() || (!timeout && steps.load(std::memory_order_relaxed) != before);
    };
    // The matcher itself notices the ranks that have gone.
    const Status status =
        device::detail::wait_for(waiter, watch, group.rank, has_advanced, [](int) {
          return false;
        }).status;
    if (status != Status::timeout) continue;
    expiry = explain_silence(Duration(watch.timeout_ns));
    if (expiry && !timeout) messenger_.progress_.give_up(*std::exchange(expiry, std::nullopt));
  }
  --messenger_.waiters_;
  if (expiry) throw Error(*expiry);
}

/// Nothing if the request has just ended.
std::optional<Error> MessageRequest::explain_silence(Duration waited) const {
  const GroupState& group = messenger_.group_;
  const std::scoped_lock lock(messenger_.mutex_);
  if (is_done()) return std::nullopt;
  // Receives come last, and a missing one says more about who is late than a send that is held up.
  const PendingMessage& message =
      *std::find_if(messages.rbegin(), messages.rend(), [](const PendingMessage& candidate) {
        return candidate.stage != PendingMessage::Stage::ended;
      });
  const int peer = message.partner;
  const Topology& topology = group.topology;
  const std::string where = peer == kAnyPeer || topology.is_near(peer)
                                ? ""
                                : " on " + topology.describe(topology.hosts()[peer]);
  const int tag = message.envelope.tag;
  const Error silence(
      ErrorCode::timeout,
      concat(name_of(operation), ": ",
             peer == kAnyPeer
                 ? "no rank sent"
                 : concat("rank ", peer, where, " did not ", message.is_send ? "receive" : "send"),
             tag == 0 ? "" : concat(" with tag ", tag), " within ", format_duration(waited),
             "; check that it makes the matching call, or raise the timeout"),
      peer == kAnyPeer ? Error::kNoRank : peer);
  return group.hosts ? silence : with_last_calls(group, silence);
}

bool MessageRequest::cancel() {
  using Stage = PendingMessage::Stage;
  const int rank = messenger_.group_.world_rank;
  const std::scoped_lock lock(messenger_.mutex_);
  const auto has_begun = [](const PendingMessage& message) {
    return message.stage == Stage::moving || message.stage == Stage::ended;
  };
  if (is_done() || std::ranges::any_of(messages, has_begun)) return false;
  bool is_cancelled = false;
  messenger_.work([&] {
    for (PendingMessage& message : messages) messenger_.matcher_->withdraw(message);
    messenger_.finish(
        *this, Error(ErrorCode::aborted, concat("rank ", rank, " cancelled the request"), rank));
    is_cancelled = true;
  });
  return is_cancelled;
}

Messenger& Messenger::of(GroupState& group, int lane) {
  Activity*& messenger = group.lanes->for_messages(lane).messenger;
  if (messenger == nullptr) messenger = &group.progress->add<Messenger>(group, lane);
  return static_cast<Messenger&>(*messenger);
}

Messenger::Messenger(GroupState& group, int lane)
    : group_(group), progress_(*group.progress), lane_(lane) {
  const auto connect = [this](int peer) {
    if (group_.topology.is_near(peer)) return make_ring_link(group_, lane_, peer);
    if (!far_links_) far_links_.emplace(group_, lane_);
    return far_links_->connect(peer);
  };
  matcher_.emplace(
      group.runtime(), group.world_rank, group.world_size,
      Matcher::Hooks{
          connect, [this](PendingMessage& message) { note_progress(message); },
          [this](PendingMessage& message, const Link& link) { note_loss(message, link); }});
}

void Messenger::stamp(std::span<Posting> postings) const {
  if (postings.empty()) return;  // On a GPU the header is out of reach.
  // Relaxed: a rejection on another thread has no order with this call.
  const std::uint32_t rejected =
      group_.hosts
          ? group_.hosts->lanes[lane_].messages_rejected.load(std::memory_order_relaxed)
          : device::detail::load_relaxed(&(*group_.lanes)[lane_].header()->messages_rejected);
  for (Posting& posting : postings)
    posting.envelope.rejected = static_cast<std::uint16_t>(rejected);
}

std::span<Posting> Messenger::try_at_once(std::span<Posting> postings) {
  if (group_.hosts) return postings;
  stamp(postings);
  for (std::uint32_t spins = group_.executor->spins(); !postings.empty();) {
    std::unique_lock lock(mutex_);
    if (ending_ || !requests_.empty()) break;
    const Matcher::Attempt attempt = matcher_->try_at_once(postings.front());
    lock.unlock();
    if (attempt == Matcher::Attempt::passed) {
      postings.back().is_in_place = false;
      postings = postings.subspan(1);
    } else if (attempt == Matcher::Attempt::must_post || spins-- == 0) {
      break;
    } else {
      device::ThisBlock{}.pause();
    }
  }
  return postings;
}

std::shared_ptr<RequestState> Messenger::post(Operation operation, std::span<Posting> postings,
                                              const Options& options, bool is_blocking) {
  stamp(postings);
  const auto request =
      std::make_shared<MessageRequest>(*this, operation, options.timeout, is_blocking);
  request->messages.reserve(postings.size());
  for (const Posting& posting : postings) request->messages.push_back({posting, request.get()});
  const auto receive = std::ranges::find(postings, false, &Posting::is_send);
  if (receive != postings.end() && receive->peer != kAnyPeer) request->source = receive->peer;
  request->unfinished = postings.size();
  {
    const std::scoped_lock lock(mutex_);
    request->place = requests_.insert(requests_.end(), request);
    work([&] {
      for (PendingMessage& message : request->messages) matcher_->post(message);
      if (postings.empty()) finish(*request, std::nullopt);
    });
  }
  if (!is_blocking && !request->is_done()) progress_.expect_work();
  return request;
}

template <class Action>
bool Messenger::work(Action action) {
  if (!ending_) ending_ = progress_.ending();
  if (ending_) {
    end_all(*ending_);
    return false;
  }
  try {
    action();
    const bool has_moved = matcher_->advance();
    return (far_links_ && far_links_->advance()) || has_moved;
  } catch (const Error& error) {
    ending_ = error;
  } catch (const std::bad_alloc&) {
    ending_ = Error(ErrorCode::out_of_memory,
                    concat("rank ", group_.world_rank, " has no memory left for its messages"),
                    group_.world_rank);
  }
  progress_.give_up(*ending_);
  ending_ = progress_.ending().value_or(*ending_);
  end_all(*ending_);
  return true;
}

bool Messenger::poll() {
  const std::scoped_lock lock(mutex_);
  return work([] {});
}

Pace Messenger::advance() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return Pace::attended;
  if (requests_.empty() && !(matcher_ && matcher_->has_answers())) return Pace::idle;
  if (waiters_ != 0) return Pace::attended;
  return work([] {}) ? Pace::moving : Pace::stalled;
}

bool Messenger::is_busy() {
  const std::scoped_lock lock(mutex_);
  if (requests_.empty() && !(matcher_ && matcher_->has_answers())) return false;
  work([] {});  // The progress thread may not have been told of an answer.
  return true;
}

void Messenger::stop(const Error& cause) {
  const std::scoped_lock lock(mutex_);
  if (!ending_) ending_ = cause;
  end_all(*ending_);
}

void Messenger::note_progress(PendingMessage& message) {
  MessageRequest& request = *message.request;
  request.steps.store(request.steps.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  if (message.stage != PendingMessage::Stage::ended || --request.unfinished != 0) return;
  const auto receive = std::ranges::find(request.messages, false, &PendingMessage::is_send);
  if (receive != request.messages.end() && !request.source) request.source = receive->partner;
  finish(request, std::nullopt);
}

/// A rank that has left in good order fails no more than it must. But a blocking call's caller may
/// not go on, and the peers of a batch's other messages must not pair them with later ones.
void Messenger::note_loss(PendingMessage& message, const Link& link) {
  group_.supervisor->check("");
  MessageRequest& request = *message.request;
  const Error cause = prefixed(name_of(request.operation), link.why_lost());
  if (request.is_blocking || request.unfinished > 1) throw Error(cause);
  finish(request, cause);
}

void Messenger::finish(MessageRequest& request, const std::optional<Error>& error) {
  progress_.finish(
      request,
      error ? std::make_exception_ptr(prefixed(name_of(request.operation), *error)) : nullptr);
  requests_.erase(request.place);
}

void Messenger::end_all(const Error& cause) {
  matcher_.reset();
  far_links_.reset();
  while (!requests_.empty()) finish(*requests_.front(), cause);
}

}  // namespace symmem::detail
