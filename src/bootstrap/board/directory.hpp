#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "bootstrap/board/board.hpp"

namespace symmem::detail {

/// How ranks that may be on different hosts trade records of up to 1 KiB while they form a group.
struct Directory {
  /// Of those global ranks. No other directory on the board has that name.
  static Directory on_board(const std::shared_ptr<Board>& board, const std::string& name,
                            const std::vector<int>& members, int rank, Duration timeout,
                            const std::function<void()>& while_waiting);

  /// Collective. What `action` gave on each rank; or throws on all what it threw on the lowest.
  std::vector<std::string> together(const std::function<std::string()>& action) const;

  int rank;
  int size;
  Duration timeout;
  /// Collective. Every rank's record, by rank.
  std::function<std::vector<std::string>(const std::string&)> gather;
  /// For waits: throws if a rank is known to be lost. May be empty.
  std::function<void()> while_waiting;
};

}  // namespace symmem::detail
