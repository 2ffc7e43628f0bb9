#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include <symmem/store.hpp>

#include "bootstrap/team.hpp"

namespace symmem::detail {

/// Where the ranks of a job leave notes for each other, whatever becomes of a group. It calls them
/// by their global ranks.
class Board {
 public:
  static std::shared_ptr<Board> in_store(std::shared_ptr<Store> store);
  /// Collective. For hosts that are parts of one machine.
  static std::shared_ptr<Board> in_team(std::unique_ptr<Team> team, Duration timeout);

  virtual ~Board() = default;
  /// Replaces the note with that key. Other ranks than the readers need not see it.
  virtual void post(const std::string& key, const std::string& note,
                    std::span<const int> readers) = 0;
  /// Does not wait.
  virtual std::optional<std::string> read(const std::string& key) = 0;
  [[nodiscard]] virtual bool has_died(int /*rank*/) const { return false; }

  /// Whether a thread of the library's may use it at any time.
  bool is_thread_safe = true;
  /// If not, the launcher ends the job when a rank dies.
  bool outlives_ranks = true;
  /// Runs a short wait for another thread that uses it, which may need a lock of the caller's.
  std::function<void(const std::function<void()>&)> await = [](const auto& wait) { wait(); };
};

/// Less than 800 bytes.
std::string encode_error(const Error& error);
Error decode_error(std::string_view record);

}  // namespace symmem::detail
