#pragma once

#include <chrono>
#include <cstddef>
#include <deque>
#include <vector>

#include "bootstrap/frame.hpp"

namespace symmem::detail {

/// Carries frames between the ranks of a team, in order for each pair. For one thread at a time.
class Transport {
 public:
  explicit Transport(int size) : inboxes_(static_cast<std::size_t>(size)) {}
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  /// Never waits: what cannot be sent now is sent by progress().
  virtual void send(int peer, const Frame& frame) = 0;
  /// Sends what is queued and moves every frame that has arrived to its inbox. Waits for at most
  /// `patience` if there is nothing to do.
  virtual void progress(std::chrono::milliseconds patience) = 0;
  /// False only if progress() would have nothing to do. Cheap enough to spin on.
  [[nodiscard]] virtual bool has_news() const { return true; }

  /// Whether the peer can get all that was sent to it without further calls of progress().
  [[nodiscard]] virtual bool is_flushed(int peer) const = 0;
  /// A descriptor that polls as POLLHUP once the peer's process has ended, or -1 if the peer cannot
  /// end before this rank does.
  [[nodiscard]] virtual int hangup_descriptor(int peer) const = 0;
  /// Whether progress() has met the end of what the peer sent.
  [[nodiscard]] virtual bool has_hung_up(int peer) const = 0;

  [[nodiscard]] std::deque<Frame>& inbox(int peer) { return inboxes_[peer]; }

 private:
  std::vector<std::deque<Frame>> inboxes_;
};

}  // namespace symmem::detail
