#pragma once

#include <optional>
#include <span>

#include <symmem/group.hpp>

#include "bootstrap/board/directory.hpp"
#include "bootstrap/fabric/fabric.hpp"
#include "network/topology.hpp"

namespace symmem::detail {

struct FabricSurvey {
  /// Its hosts are sets of machines whose GPUs seem to map each other.
  Topology topology;
  /// For this rank's.
  Fabric fabric;
};

/// Collective. Tries which of the `machines` can be joined; nothing if no two can. Those with
/// different labels stay apart. `board` may be null.
std::optional<FabricSurvey> survey_fabric(const Directory& directory, const Topology& machines,
                                          int label, const std::shared_ptr<Board>& board,
                                          std::span<const int> global_ranks,
                                          const GroupOptions& options);

}  // namespace symmem::detail
