#pragma once

#include <cstddef>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "bootstrap/frame.hpp"
#include "support/unique_fd.hpp"

namespace symmem::detail {

/// Frames over one connected stream socket. No call waits.
class Link {
 public:
  Link() = default;
  explicit Link(UniqueFd socket) noexcept : socket_(std::move(socket)) {}

  /// Queues the frame and calls flush().
  void send(const Frame& frame);
  /// Writes as much of the queue as the kernel takes.
  void flush();
  /// The next frame, once all of it is here. One that is longer than `max_bytes` ends the link.
  std::optional<Frame> receive(std::size_t max_bytes);

  /// -1 if the link was never connected.
  [[nodiscard]] int descriptor() const noexcept { return socket_.get(); }
  [[nodiscard]] bool is_flushed() const noexcept { return outbox_.empty(); }
  /// The kernel refused the last write for a reason whose end poll() does not report.
  [[nodiscard]] bool is_throttled() const noexcept { return is_throttled_; }
  /// No more frames will come.
  [[nodiscard]] bool has_ended() const noexcept { return has_ended_; }

 private:
  struct Outgoing {
    std::string bytes;
    std::shared_ptr<const UniqueFd> descriptor;
    std::size_t written = 0;
  };
  struct Incoming {
    std::string bytes = {};
    std::size_t filled = 0;
    Frame frame = {};
  };

  /// Reads until the incoming frame has `count` bytes, and says whether it has.
  bool fill(std::size_t count);

  UniqueFd socket_;
  std::deque<Outgoing> outbox_;
  Incoming incoming_;
  bool is_throttled_ = false;
  bool has_ended_ = false;
};

}  // namespace symmem::detail
