#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <vector>

#include <symmem/device/config.hpp>

#include "bootstrap/transport.hpp"

namespace symmem::detail {

class ControlPage;

/// Passes short frames through the control page, and the rest through the sockets, all in order.
///
/// A round is a frame between every two ranks. Over sockets each costs system calls and wakes its
/// reader, which among many ranks takes far longer than the step's work. Here a rank is woken once.
class ShmTransport final : public Transport {
 public:
  struct ShortFrame {
    std::uint64_t step;
    /// How many frames its sender had given to the socket before it.
    std::uint64_t socket_frames;
    FrameKind kind;
    std::uint8_t length;
    std::array<char, 110> bytes;
  };
  /// From one sender. A peer is seldom more than two frames ahead; if it is, it uses the socket.
  struct Queue {
    std::atomic<std::uint64_t> written;
    std::atomic<std::uint64_t> read;
    std::atomic<std::uint64_t> socket_frames;
    std::array<ShortFrame, 4> frames;
  };
  /// A receiver's part of the control page. Every access to its counters is sequentially
  /// consistent.
  struct Page {
    /// Counts frames of either kind. The receiver sleeps on it, as a futex, until `wake_at`.
    std::atomic<std::uint32_t> arrivals;
    std::atomic<std::uint32_t> wake_at;
    std::array<Queue, kMaxRanks> queues;
  };

  /// All ranks change over between the same two steps. Both arguments must outlive this.
  ShmTransport(Transport& sockets, const ControlPage& control, int rank);

  void send(int peer, const Frame& frame) override;
  /// Once it waits, it returns early only when no peer's inbox is empty.
  void progress(std::chrono::milliseconds patience) override;
  [[nodiscard]] bool has_news() const override {
    return own_.arrivals != arrivals_seen_ || needs_sockets();
  }
  [[nodiscard]] bool is_flushed(int peer) const override { return sockets_.is_flushed(peer); }
  [[nodiscard]] int hangup_descriptor(int peer) const override {
    return sockets_.hangup_descriptor(peer);
  }
  [[nodiscard]] bool has_hung_up(int peer) const override { return sockets_.has_hung_up(peer); }

 private:
  [[nodiscard]] bool needs_sockets() const;
  /// Whether there was anything to deliver.
  bool deliver();

  Transport& sockets_;
  const ControlPage& control_;
  int rank_;
  Page& own_;
  std::uint32_t arrivals_seen_ = 0;
  /// By sender, how many of the sockets' frames have been delivered.
  std::vector<std::uint64_t> socket_frames_;
};

}  // namespace symmem::detail
