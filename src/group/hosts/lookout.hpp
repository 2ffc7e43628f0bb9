#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "bootstrap/deadline.hpp"
#include "group/hosts/hosts.hpp"
#include "protocol/operations.hpp"

namespace symmem::detail {

/// The supervisor's eyes on the other hosts. It trades news of a failure with them through the
/// board, on a thread of its own since a store may block. It also keeps the deadlines of a GPU's
/// transfers, which have none, and aborts them when the group fails.
class Lookout {
 public:
  /// How often it reads the board, and after a failure shows there that its rank lives.
  static constexpr std::chrono::milliseconds kInterval{200};
  static std::string pulse_key(const std::string& job, int rank);

  /// What a GPU's batch waits for.
  struct Wait {
    Operation operation;
    Duration timeout;
    std::vector<int> ranks;

    auto operator<=>(const Wait&) const = default;
  };

  explicit Lookout(Hosts& hosts);
  Lookout(const Lookout&) = delete;
  Lookout& operator=(const Lookout&) = delete;
  ~Lookout() { stop(); }

  /// Puts what `enqueue` adds to the stream under the wait's deadline, in every replay too.
  void guard(int queue, const Wait& wait, Stream stream, const std::function<void()>& enqueue);
  /// For the monitor thread.
  void tick();
  /// The group has failed. Does not wait.
  void spread(const Error& cause) const;
  /// Another host's failure.
  [[nodiscard]] std::optional<Error> news() const;
  /// Waits briefly for news to go out.
  void stop() const noexcept;

 private:
  struct Mail;
  [[nodiscard]] std::vector<int> suspects(int queue, const Wait& wait) const;

  Hosts& hosts_;
  std::shared_ptr<Mail> mail_;
  std::mutex mutex_;
  /// Each has a number from 1, which a stream writes to its queue's word while it waits.
  std::map<Wait, std::uint32_t> numbers_;
  std::vector<const Wait*> waits_;
  /// By queue.
  std::map<int, Deadline> deadlines_;
};

}  // namespace symmem::detail
