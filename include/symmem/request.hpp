#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>

#include <symmem/array_ref.hpp>
#include <symmem/export.hpp>
#include <symmem/group.hpp>
#include <symmem/types.hpp>

// Calls that end after they have returned. Their operands must stay alive, and be left alone, until
// then. On a GPU the work follows what `options.stream` holds now, and runs beside what comes next.
namespace symmem {
namespace detail {
class RequestState;
}  // namespace detail

/// Work that has been started. Copies refer to the same work, and keep the rank in its group.
/// Dropping the last one neither waits nor cancels. Safe from any thread.
class SYMMEM_API Request {
 public:
  /// Internal.
  Request(const Group& group, std::shared_ptr<detail::RequestState> state) noexcept;
  Request(const Request&) = default;
  Request& operator=(const Request&) = default;
  ~Request() = default;

  /// Whether the work has ended. Throws if it has failed. Never waits for a peer.
  [[nodiscard]] bool test() const;
  /// On the host, blocks until the work has ended, and throws if it has failed. On a GPU, holds
  /// back the stream that started it instead.
  void wait() const;
  /// The same, for another stream.
  void wait(Stream stream) const;
  /// Blocks, also on a GPU. If the time runs out it throws `timeout`, and the work goes on.
  void wait(Duration timeout) const;
  /// Ends the work with `aborted`. False if it has ended, if a message has begun to move, or on a
  /// GPU. The peers cannot finish a collective without this rank, so that fails the group.
  bool cancel() const;
  /// Who sent the message of the first receive, once the work has succeeded.
  [[nodiscard]] std::optional<int> source() const;
  /// Has `callback` called once the work has ended, however that is: here if that is known already,
  /// else on the group's progress thread, perhaps after wait() has returned. Callbacks run one at a
  /// time. They may start and wait for other requests, but must not throw.
  void on_completion(std::function<void()> callback) const;

 private:
  Group group_;
  std::shared_ptr<detail::RequestState> state_;
};

/// Starts the collectives that `body` makes with the options that it is given. They take their turn
/// on the lane, after those started earlier and before any later call. On a GPU the body runs at
/// once. On the host it runs later, perhaps on another thread, and the request throws what it does.
[[nodiscard]] SYMMEM_API Request start(const Group& group, std::function<void(const Options&)> body,
                                       const Options& options = {});

// A receive takes the earliest message of its sender that has its tag, on its lane. send() and
// receive() have tag 0. Tags are not negative.

struct Send {
  ConstDataRef input;
  int to = 0;
  int tag = 0;
};

struct Receive {
  DataRef output;
  /// On the host it may be unset, for a message from any rank.
  std::optional<int> from = std::nullopt;
  int tag = 0;
};

[[nodiscard]] SYMMEM_API Request start_send(const Group& group, const Send& message,
                                            const Options& options = {});
[[nodiscard]] SYMMEM_API Request start_receive(const Group& group, const Receive& message,
                                               const Options& options = {});
/// All of them, or none if one is refused. They advance together, so their order cannot deadlock.
[[nodiscard]] SYMMEM_API Request start_batch(const Group& group, std::span<const Send> sends,
                                             std::span<const Receive> receives,
                                             const Options& options = {});

}  // namespace symmem
