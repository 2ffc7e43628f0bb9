#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include <symmem/group.hpp>

namespace symmem::detail {

/// What is behind a Request. Progress::finish() ends it.
class RequestState : public std::enable_shared_from_this<RequestState> {
 public:
  RequestState() = default;
  RequestState(const RequestState&) = delete;
  RequestState& operator=(const RequestState&) = delete;
  virtual ~RequestState() = default;

  /// Acquire: pairs with Progress::finish(), and so with all that the work wrote.
  [[nodiscard]] bool is_done() const noexcept { return is_done_.load(std::memory_order_acquire); }
  /// Once it is done.
  [[nodiscard]] const std::exception_ptr& error() const noexcept { return error_; }

  // These are called only before it is done, by a thread that keeps the group alive.

  /// Does what can be done without waiting.
  virtual void poll() = 0;
  /// Blocks until it is done. Throws only if a timeout is given and runs out.
  virtual void block(std::optional<Duration> timeout) = 0;
  /// What Request::wait() does. Unset stands for the stream that started the work.
  virtual void wait(const Group& /*group*/, std::optional<Stream> /*stream*/) {
    block(std::nullopt);
  }
  virtual bool cancel() = 0;
  /// Has `callback` run when it is done, although nobody may wait for it.
  virtual void watch(const Group& group, std::function<void()> callback) = 0;

  /// Set from the start if the sender is named, and otherwise before it is done.
  std::optional<int> source;

 private:
  friend class Progress;

  std::atomic<bool> is_done_ = false;
  std::exception_ptr error_;
  std::vector<std::function<void()>> callbacks_;
};

}  // namespace symmem::detail
