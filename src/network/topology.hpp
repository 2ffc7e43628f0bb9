#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include <symmem/error.hpp>

namespace symmem::detail {

struct Directory;

/// Which of a group's ranks can map each other's memory. A set that can is a *host*, and a rank's
/// number within it is its *place*.
class Topology {
 public:
  /// `hosts` is by rank, and `names` by host.
  Topology(int rank, std::vector<int> hosts, std::vector<std::string> names);
  static Topology one_host(int rank, int size);

  [[nodiscard]] int rank() const noexcept { return rank_; }
  [[nodiscard]] int size() const noexcept { return static_cast<int>(hosts_.size()); }
  [[nodiscard]] int host() const noexcept { return hosts_[rank_]; }
  [[nodiscard]] int host_count() const noexcept { return static_cast<int>(members_.size()); }
  [[nodiscard]] std::span<const int> hosts() const noexcept { return hosts_; }
  [[nodiscard]] int place_of(int rank) const noexcept { return places_[rank]; }
  [[nodiscard]] bool is_near(int rank) const noexcept { return hosts_[rank] == host(); }
  [[nodiscard]] const std::vector<int>& ranks_of(int host) const noexcept { return members_[host]; }
  [[nodiscard]] const std::string& name_of(int host) const noexcept { return names_[host]; }
  /// The rank that deals with `rank` on that host's behalf: `rank` itself on its own.
  [[nodiscard]] int agent_for(int rank, int host) const noexcept {
    return members_[host][places_[rank] % members_[host].size()];
  }

  /// "host 1 (node7: ranks 1, 3)".
  [[nodiscard]] std::string describe(int host) const;
  /// An error of this host's team, which calls ranks by their places, as one of the group.
  [[nodiscard]] Error restate(const Error& error) const;

 private:
  int rank_;
  std::vector<int> hosts_;
  std::vector<std::string> names_;
  std::vector<int> places_;
  std::vector<std::vector<int>> members_;
};

/// The team that SYMMEM_TEAMS puts that rank in, if the variable is set.
SYMMEM_API std::optional<int> team_label(int rank);

struct Survey {
  Topology topology;
  /// Random, and the same on all ranks.
  std::string job;
};

/// Collective. Ranks are on one host if they have the same `label` and one can connect to the
/// other's Unix socket, over which memory is shared. Throws unless all have the same `terms`.
Survey survey_hosts(const Directory& directory, int label, const std::string& terms);

}  // namespace symmem::detail
