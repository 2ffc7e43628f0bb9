#include "bootstrap/step_protocol.hpp"

#include <algorithm>
#include <cstddef>
#include <deque>
#include <exception>
#include <new>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <symmem/device/machine.hpp>

#include "bootstrap/deadline.hpp"
#include "bootstrap/interruption.hpp"
#include "bootstrap/meeting.hpp"
#include "support/digest.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"

namespace symmem::detail {
namespace {

/// Each ends the name in an opening.
constexpr char kNoData = '\0';
constexpr char kDataFollows = '\1';
/// With a name, it fits a frame in shared memory.
constexpr std::size_t kMostOpeningBytes = 96;

class RunningStep final : public Step {
 public:
  RunningStep(StepContext& context, std::string_view name, const StepOptions& options)
      : transport_(*context.transport),
        control_(context.control),
        rank_(context.rank),
        number_(context.step),
        name_(name),
        options_(options),
        peers_(ranks_where(control_.size(), [&](int rank) { return rank != rank_; })) {}

  void run(const std::function<void(Step&)>& body) {
    guarded([&] {
      if (control_.is_gone(rank_)) raise_loss({rank_});
      body(*this);
    });
    guarded([&] { exchange(FrameKind::closing, {}); });
    ++number_;
  }

  std::vector<Message> gather(const Message& message) override {
    std::vector<Message> messages;
    guarded([&] {
      if (message.bytes.size() > kMaxMessageBytes) {
        reject("a set-up message of ", format_size(message.bytes.size()), " exceeds the limit of ",
               format_size(kMaxMessageBytes));
      }
      messages = exchange(FrameKind::data, message);
    });
    return messages;
  }

 private:
  /// Cancels the step if `action` throws. The failure sticks, in case the body catches it.
  template <class Action>
  void guarded(const Action& action) {
    if (failure_) std::rethrow_exception(failure_);
    try {
      action();
    } catch (const Error& error) {
      // A body's Error does not say which call it belongs to.
      const Error named(error.code(), concat(name_, ": ", error.what()), error.rank());
      give_up(error, verdict_ ? std::current_exception() : std::make_exception_ptr(named));
    } catch (const std::bad_alloc&) {
      give_up({ErrorCode::out_of_memory, "out of memory"}, std::current_exception());
    } catch (const std::exception& error) {
      give_up({ErrorCode::system, error.what()}, std::current_exception());
    } catch (...) {
      give_up({ErrorCode::system, "an exception of unknown type"}, std::current_exception());
    }
  }

  /// The peers hear of `cause`, and this rank throws `failure`, unless it has failed already.
  [[noreturn]] void give_up(const Error& cause, std::exception_ptr failure) {
    if (!failure_) {
      failure_ = std::move(failure);
      cancel(verdict_ ? *verdict_ : blame_this_rank(cause));
    }
    std::rethrow_exception(failure_);
  }

  std::vector<Message> exchange(FrameKind kind, const Message& message) {
    if (!is_open_) {
      const bool is_short = kind == FrameKind::data && message.bytes.size() <= kMostOpeningBytes &&
                            !message.descriptor && !message.object;
      if (auto messages = open(is_short ? &message : nullptr)) return std::move(*messages);
    }
    return std::move(*run_round(kind, message));
  }

  /// Returns the ranks' first messages if all came with the opening.
  std::optional<std::vector<Message>> open(const Message* first) {
    Message own;
    own.bytes.reserve(name_.size() + 1 + kMostOpeningBytes);
    own.bytes.append(name_).push_back(first != nullptr ? kDataFollows : kNoData);
    if (first != nullptr) own.bytes += first->bytes;
    std::optional<std::vector<Message>> messages;
    // Steps that this rank skipped come before its own.
    while (!(messages = run_round(FrameKind::opening, own))) ++number_;
    is_open_ = true;
    bool has_data = true;
    for (int rank = 0; rank < control_.size(); ++rank) {
      std::string& bytes = (*messages)[rank].bytes;
      const auto end =
          std::ranges::find_if(bytes, [](char c) { return c == kNoData || c == kDataFollows; });
      if (const std::string_view name(bytes.begin(), end); name != name_) {
        raise(ErrorCode::mismatch, rank, "rank ", rank_, " is in ", name_, ", but rank ", rank,
              " is in ", name, "; all ranks must make the same calls in one order");
      }
      has_data = has_data && end != bytes.end() && *end == kDataFollows;
      bytes.erase(0, name_.size() + 1);
    }
    return has_data ? std::move(messages) : std::nullopt;
  }

  /// Every rank's message, or nothing if the step turns out to be one that this rank skipped.
  std::optional<std::vector<Message>> run_round(FrameKind kind, const Message& message) {
    const Frame frame{kind, number_, message};
    for (const int peer : peers_) transport_.send(peer, frame);
    // Most rounds end here, with no look at the clock and no system call.
    for (std::uint32_t spins = options_.spins; spins > 0; --spins) {
      if (transport_.has_news()) receive();
      if (std::ranges::all_of(peers_, [&](int peer) { return has_answered(peer); })) {
        if (find_cancellation()) break;
        return take_messages(kind, message);
      }
      device::ThisBlock{}.pause();
    }
    const Deadline deadline(options_.timeout);
    while (true) {
      // In this order, all that a rank sent before it went, or before the deadline, is seen.
      const bool is_late = deadline.has_passed();
      std::vector<int> gone = gone_ranks();
      receive();
      const std::vector<int> awaited = ranks_where(
          control_.size(), [&](int rank) { return rank != rank_ && !has_answered(rank); });

      // A complete gather is delivered anyhow, so that each body reaches its own diagnosis.
      if (awaited.empty() && kind == FrameKind::data) return take_messages(kind, message);
      if (std::optional<Cancellation> cancellation = find_cancellation()) {
        if (!is_open_ && was_skipped(*cancellation)) return std::nullopt;
        raise(std::move(*cancellation));
      }
      if (awaited.empty()) return take_messages(kind, message);

      if (kind == FrameKind::closing) {
        // A peer that has closed the step is free to go.
        std::erase_if(gone, [&](int rank) { return rank != rank_ && has_frame_from(rank); });
      }
      if (!gone.empty()) raise_loss(gone);
      if (is_late) raise_timeout(awaited);
      if (is_interrupted()) withdraw(ErrorCode::aborted, rank_, "rank ", rank_, " was interrupted");
      if (!is_open_ && options_.while_waiting) options_.while_waiting();
      transport_.progress(kPollInterval);
    }
  }

  std::vector<int> gone_ranks() {
    std::vector<int> ranks;
    if (control_.is_gone(rank_)) ranks.push_back(rank_);
    for (const int peer : peers_) {
      if (transport_.has_hung_up(peer))
        control_.mark_ended(peer, transport_.hangup_descriptor(peer));
      if (control_.is_gone(peer)) ranks.push_back(peer);
    }
    return ranks;
  }

  void receive() {
    transport_.progress({});
    for (const int peer : peers_) {
      std::deque<Frame>& inbox = transport_.inbox(peer);
      while (!inbox.empty() && inbox.front().step < number_) inbox.pop_front();
    }
  }

  bool has_frame_from(int peer) {
    const std::deque<Frame>& inbox = transport_.inbox(peer);
    return !inbox.empty() && inbox.front().step == number_ &&
           inbox.front().kind != FrameKind::cancellation;
  }

  bool has_answered(int peer) { return has_frame_from(peer) && transport_.is_flushed(peer); }

  std::vector<Message> take_messages(FrameKind kind, const Message& own) {
    std::vector<Message> messages(static_cast<std::size_t>(control_.size()));
    messages[rank_] = own;
    for (const int peer : peers_) {
      Frame frame = std::move(transport_.inbox(peer).front());
      transport_.inbox(peer).pop_front();
      if (frame.kind != kind) {
        raise(ErrorCode::mismatch, peer, "ranks ", rank_, " and ", peer,
              " disagree on its number of rounds; all ranks must pass the same arguments");
      }
      if (frame.lost_descriptor) {
        raise(ErrorCode::system, rank_, "rank ", rank_, " has too many open files to receive one ",
              "from rank ", peer, "; raise the limit with `ulimit -n`");
      }
      messages[peer] = std::move(frame.message);
    }
    return messages;
  }

  std::optional<Cancellation> cancellation_from(int peer) {
    for (const Frame& frame : transport_.inbox(peer)) {
      if (frame.step != number_) break;
      if (frame.kind == FrameKind::cancellation) return Cancellation::in(frame);
    }
    return std::nullopt;
  }

  /// Prefers one that this rank may not pass over.
  std::optional<Cancellation> find_cancellation() {
    std::optional<Cancellation> found;
    for (const int peer : peers_) {
      if (found && !was_skipped(*found)) break;
      if (auto cancellation = cancellation_from(peer)) found = std::move(cancellation);
    }
    return found;
  }

  [[nodiscard]] bool was_skipped(const Cancellation& cancellation) const {
    return cancellation.is_early && !cancellation.is_fatal &&
           (cancellation.position < options_.position ||
            (cancellation.withdrawn != 0 && cancellation.withdrawn != identity()));
  }

  [[nodiscard]] std::uint64_t identity() const {
    return digest_of(std::hash<std::string_view>()(name_), options_.terms) | 1;
  }

  [[nodiscard]] Cancellation make_cancellation(ErrorCode code, int rank, std::string text) const {
    return {code, rank, std::move(text), false, !is_open_, options_.position};
  }

  [[nodiscard]] Cancellation blame_this_rank(const Error& error) const {
    return make_cancellation(error.code(), error.rank() == Error::kNoRank ? rank_ : error.rank(),
                             concat(name_, " failed on rank ", rank_, ": ", error.what()));
  }

  [[noreturn]] void raise(Cancellation verdict) {
    verdict_ = std::move(verdict);
    throw verdict_->error();
  }

  template <class... Parts>
  [[noreturn]] void raise(ErrorCode code, int rank, const Parts&... parts) {
    raise(make_cancellation(code, rank, concat(name_, ": ", parts...)));
  }

  [[noreturn]] void raise_loss(const std::vector<int>& gone) {
    // An announced error holds the first cause, and ranks often leave because another has died.
    const int cause = std::ranges::max(gone, {}, [&](int rank) {
      return std::pair(control_.failure_of(rank).has_value(), control_.has_died(rank));
    });
    const Error error = control_.why_gone(cause);
    Cancellation verdict =
        make_cancellation(error.code(), error.rank() == Error::kNoRank ? cause : error.rank(),
                          concat(name_, ": ", error.what()));
    verdict.is_fatal = true;
    raise(std::move(verdict));
  }

  [[noreturn]] void raise_timeout(const std::vector<int>& awaited) {
    withdraw(ErrorCode::timeout, awaited.front(), format_ranks(awaited),
             is_open_ ? " stopped answering for " : " did not arrive within ",
             format_duration(options_.timeout),
             "; check that every rank makes this call, or raise SYMMEM_TIMEOUT");
  }

  /// For a rank that stops waiting.
  template <class... Parts>
  [[noreturn]] void withdraw(ErrorCode code, int rank, const Parts&... parts) {
    Cancellation verdict = make_cancellation(code, rank, concat(name_, ": ", parts...));
    // A stalled rank may yet find every closing frame, and believe that the step succeeded.
    verdict.is_fatal = is_open_;
    verdict.withdrawn = identity();
    raise(std::move(verdict));
  }

  void cancel(const Cancellation& verdict) {
    if (!verdict_ && !is_open_) pass_over_skipped_steps();
    for (const int peer : peers_) transport_.send(peer, verdict.frame(number_));
    if (verdict.is_fatal) control_.mark_failed(rank_, verdict.error());

    // Nothing is sent between steps, so a cancellation behind a long message must get out now.
    const auto needs_more = [&](int peer) {
      return !transport_.is_flushed(peer) && !control_.is_gone(peer) && !cancellation_from(peer);
    };
    const Deadline deadline(std::min<Duration>(kFlushTime, options_.timeout));
    while (std::ranges::any_of(peers_, needs_more) && !deadline.has_passed()) {
      transport_.progress(kPollInterval);
      receive();
    }
    ++number_;
    receive();  // Frees the descriptors and objects that this step did not take.
  }

  /// For a body that threw before its first gather, and so has not looked at any frame.
  void pass_over_skipped_steps() {
    for (receive();; receive()) {
      const std::optional<Cancellation> cancellation = find_cancellation();
      if (!cancellation || !was_skipped(*cancellation)) return;
      ++number_;
    }
  }

  Transport& transport_;
  const ControlPage& control_;
  int rank_;
  std::uint64_t& number_;
  std::string_view name_;
  const StepOptions& options_;
  std::vector<int> peers_;
  /// All ranks have arrived.
  bool is_open_ = false;
  /// What the peers are told, if the protocol itself ended the step.
  std::optional<Cancellation> verdict_;
  std::exception_ptr failure_;
};

}  // namespace

void run_step(StepContext& context, std::string_view name, const StepOptions& options,
              const std::function<void(Step&)>& body) {
  RunningStep(context, name, options).run(body);
}

}  // namespace symmem::detail
