#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <vector>

#include "bootstrap/deadline.hpp"
#include "group/hosts/hosts.hpp"
#include "protocol/operations.hpp"

namespace symmem::detail {

/// The supervisor's eyes on the other hosts. It passes news of a failure to and from the bulletin.
/// It also keeps the deadlines of a GPU's transfers, which have none, and aborts them.
class Lookout {
 public:
  /// What a GPU's batch waits for.
  struct Wait {
    Operation operation;
    Duration timeout;
    std::vector<int> ranks;

    auto operator<=>(const Wait&) const = default;
  };

  explicit Lookout(Hosts& hosts) noexcept : hosts_(hosts) {}

  /// Puts what `enqueue` adds to the stream under the wait's deadline, in every replay too.
  void guard(int queue, const Wait& wait, Stream stream, const std::function<void()>& enqueue);
  /// For the monitor thread.
  void tick();
  /// The group has failed. Does not wait.
  void spread(const Error& cause) const;

 private:
  [[nodiscard]] std::vector<int> suspects(int queue, const Wait& wait) const;

  Hosts& hosts_;
  std::mutex mutex_;
  /// Each has a number from 1, which a stream writes to its queue's word while it waits.
  std::map<Wait, std::uint32_t> numbers_;
  std::vector<const Wait*> waits_;
  /// By queue.
  std::map<int, Deadline> deadlines_;
};

}  // namespace symmem::detail
