#pragma once

#include <atomic>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "group/requests/progress.hpp"
#include "operations/messages/engine_links.hpp"
#include "operations/messages/matcher.hpp"
#include "protocol/operations.hpp"

namespace symmem::detail {

/// The messages of one lane that the host moves: all in a host group, and in a GPU group those with
/// tags that cross hosts. Whichever thread waits for one of them moves them all, and otherwise the
/// progress thread does.
class Messenger final : public Activity {
 public:
  /// With the lane held for messages.
  static Messenger& of(GroupState& group, int lane);

  Messenger(GroupState& group, int lane);

  /// A blocking call's request must be waited for at once.
  std::shared_ptr<RequestState> post(Operation operation, std::span<Posting> postings,
                                     const Options& options, bool is_blocking);
  /// Passes the first messages of a blocking call, if that takes no more than a short spin, and
  /// gives the rest.
  std::span<Posting> try_at_once(std::span<Posting> postings);

  Pace advance() override;
  void stop(const Error& cause) override;
  [[nodiscard]] bool is_busy() override;

 private:
  friend class MessageRequest;

  void stamp(std::span<Posting> postings) const;
  /// Runs `action`, moves what can be moved, and ends all requests if the group has failed. With
  /// the lock held. False if nothing moved.
  template <class Action>
  bool work(Action action);
  bool poll();
  void note_progress(PendingMessage& message);
  void note_loss(PendingMessage& message, const Link& link);
  void finish(MessageRequest& request, const std::optional<Error>& error);
  void end_all(const Error& cause);

  GroupState& group_;
  Progress& progress_;
  int lane_;
  std::atomic<int> waiters_ = 0;

  std::mutex mutex_;
  std::list<std::shared_ptr<MessageRequest>> requests_;
  /// Why both of these are gone.
  std::optional<Error> ending_;
  std::optional<EngineLinks> far_links_;
  std::optional<Matcher> matcher_;
};

}  // namespace symmem::detail
