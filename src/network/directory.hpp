#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <symmem/store.hpp>

#include "bootstrap/team.hpp"
#include "network/engine.hpp"

namespace symmem::detail {

/// Where the ranks of a job leave short notes for each other, whatever becomes of a group. It calls
/// them by their global ranks.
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
};

/// How ranks that may be on different hosts trade short records while they form a group.
struct Directory {
  static constexpr std::size_t kRecordBytes = 1024;
  /// What by_transfers() needs for each rank.
  static constexpr std::size_t kSlotBytes = kRecordBytes + sizeof(std::uint64_t);
  /// Completes transfers that lie in the table, or throws.
  using Transferer = std::function<void(std::string& table, std::vector<Transfer>)>;

  /// Of those global ranks. No other directory on the board has that name.
  static Directory on_board(std::shared_ptr<Board> board, const std::string& name,
                            std::vector<int> members, int rank, Duration timeout,
                            std::function<void()> while_waiting);
  static Directory by_transfers(Transferer transfer_all, int rank, int size, Duration timeout);

  /// Collective. Returns on all ranks, or throws what `action` threw on the lowest.
  void together(const std::function<void()>& action) const;

  int rank;
  int size;
  Duration timeout;
  /// Collective. Every rank's record, by rank.
  std::function<std::vector<std::string>(const std::string&)> gather;
  /// For waits: throws if a rank is known to be lost. May be empty.
  std::function<void()> while_waiting = {};
};

/// At most Directory::kRecordBytes.
std::string encode_error(const Error& error);
Error decode_error(std::string_view record);

}  // namespace symmem::detail
