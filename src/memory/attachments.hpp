#pragma once

#include <functional>
#include <mutex>
#include <utility>
#include <vector>

namespace symmem::detail {

/// Actions to run when their owner ends. It is how groups learn that memory is gone, without the
/// pool knowing of groups.
class Attachments {
 public:
  Attachments() = default;
  Attachments(const Attachments&) = delete;
  Attachments& operator=(const Attachments&) = delete;
  ~Attachments() { run(); }

  /// `action` must not throw.
  void add(std::function<void()> action) {
    const std::scoped_lock lock(mutex_);
    actions_.push_back(std::move(action));
  }

  /// Only the owner's destructor may call it.
  void run() noexcept {
    for (const auto& action : std::exchange(actions_, {})) action();
  }

 private:
  std::mutex mutex_;
  std::vector<std::function<void()>> actions_;
};

}  // namespace symmem::detail
