#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "bootstrap/board/bulletin.hpp"
#include "bootstrap/fabric/relay.hpp"
#include "bootstrap/meeting.hpp"
#include "bootstrap/team.hpp"

namespace symmem::detail {

/// What a team across machines has in addition. Its control page is private, and this keeps it up
/// to date: from the relay, from the bulletin, and from a team of the ranks of this machine, which
/// notice each other's deaths as any team does.
class FarRanks {
 public:
  /// The meeting's key is unique.
  FarRanks(Fabric fabric, const Meeting& meeting, const std::vector<int>& global_ranks,
           const ControlPage& control);

  [[nodiscard]] Relay& relay() noexcept { return relay_; }
  [[nodiscard]] Bulletin& bulletin() noexcept { return bulletin_; }

  /// The team's first step.
  void meet(Step& step, const Meeting& meeting);
  /// Collective among `ranks`, whose meeting need not have a unique key.
  [[nodiscard]] std::unique_ptr<Team> subteam(std::span<const int> ranks, Meeting meeting) const;
  /// Tells all others if this rank has failed. Safe from any thread.
  void spread_failure() const;
  void leave() noexcept;

 private:
  void copy_fates() const;

  Fabric fabric_;
  int rank_;
  std::vector<int> global_ranks_;
  ControlPage control_;
  /// The ranks of this machine.
  std::vector<int> near_;
  Relay relay_;
  Bulletin bulletin_;
  /// Last, since its monitor thread uses the rest.
  std::unique_ptr<Team> neighbours_;
};

}  // namespace symmem::detail
