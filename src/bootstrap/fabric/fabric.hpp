#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "bootstrap/board/board.hpp"

namespace symmem::detail {

/// What a team whose GPUs map each other across machines has in place of sockets and a shared
/// control page.
struct Fabric {
  /// Safe from any thread.
  std::shared_ptr<Board> board;
  /// By rank; equal for ranks that can reach each other's sockets.
  std::vector<int> machines;
  /// Whether the fabric has forgotten the memory of the process with that global rank.
  std::function<bool(int)> is_gone;
};

}  // namespace symmem::detail
