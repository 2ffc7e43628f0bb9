#pragma once

#include <chrono>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "bootstrap/board/board.hpp"
#include "support/log.hpp"

namespace symmem::detail {

/// What the control page is to ranks that share no memory: how they hear of their group's failure,
/// and agree on who is left. It has a thread of its own, since a store may block.
class Bulletin {
 public:
  /// No other group has the name `job` on the board.
  Bulletin(std::shared_ptr<Board> board, std::string job, std::vector<int> global_ranks, int rank,
           Duration timeout, const Log& log = {});
  Bulletin(const Bulletin&) = delete;
  Bulletin& operator=(const Bulletin&) = delete;
  ~Bulletin() { stop(); }

  // These are safe from any thread.
  /// Whether to look for news. One rank can do that for all that share its control page.
  void listen(bool listens) const;
  [[nodiscard]] std::optional<Error> news() const;
  /// Posts the first cause for those global ranks, if any, unless the board has one. From then on
  /// this rank leaves a pulse there. Does not wait.
  void announce(const Error& cause, std::vector<int> readers) const;
  /// Waits briefly for an announcement to go out.
  void stop() const noexcept;

  /// As Membership::take, after announce().
  Membership::Outcome agree_on_members(bool says_yes, Duration timeout);
  /// The round of that which is under way; 0 before the first, and once a group is confirmed.
  [[nodiscard]] int open_round() const noexcept;
  /// In an open round, also if the rank's pulse has stopped.
  [[nodiscard]] bool is_dead(int rank);

 private:
  struct State;
  struct Pulse {
    std::optional<std::string> note;
    std::chrono::steady_clock::time_point read;
    std::chrono::steady_clock::time_point changed = std::chrono::steady_clock::now();
  };

  std::shared_ptr<Board> board_;
  std::vector<int> global_ranks_;
  std::shared_ptr<State> state_;
  std::future<void> thread_;
  std::vector<int> members_;
  int round_ = 0;
  std::map<int, Pulse> pulses_;
};

}  // namespace symmem::detail
