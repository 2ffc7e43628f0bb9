#pragma once

#include <chrono>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "bootstrap/fabric/fabric.hpp"
#include "bootstrap/shm/control_page.hpp"
#include "bootstrap/transport.hpp"

namespace symmem::detail {

/// Carries a team's frames over a board, and keeps a private control page up to date with the
/// peers' notes and ends. It has a thread of its own, since a store may block.
///
/// Each rank has one key, its *entry*, which holds its notes and the frames that a peer may still
/// need. After a change it writes a new value to the *bell*. The lowest rank that is left listens
/// to that, reads all entries and posts them as one *digest*, which the others read. So a round
/// costs some W calls of the store and not W * W, and the store does not grow.
class Relay final : public Transport {
 public:
  /// No other team has the name `job` on the board.
  Relay(Fabric fabric, std::string job, std::vector<int> global_ranks, int rank,
        ControlPage control);
  ~Relay() override { leave(); }

  /// A step sends each frame to every peer in turn, and one copy serves them all.
  void send(int peer, const Frame& frame) override;
  void progress(std::chrono::milliseconds patience) override;
  [[nodiscard]] bool is_flushed(int peer) const override;
  [[nodiscard]] int hangup_descriptor(int /*peer*/) const override { return -1; }
  [[nodiscard]] bool has_hung_up(int /*peer*/) const override { return false; }

  // These are safe from any thread.
  void publish_notes() const;
  /// Ends the entry of a peer whose process this rank has seen go. Idempotent.
  void report_end(int peer, bool has_died, const std::optional<Error>& failure) const;
  /// Ends this rank's own, and waits briefly for that to go out.
  void leave() const noexcept;

 private:
  struct Desk;
  class Courier;

  int first_peer_;
  std::shared_ptr<Board> board_;
  std::shared_ptr<Desk> desk_;
  std::shared_ptr<const void> exit_hook_;
  std::future<void> thread_;
};

}  // namespace symmem::detail
