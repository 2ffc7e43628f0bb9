#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <symmem/group.hpp>

#include "bootstrap/launch/launcher.hpp"
#include "cli/requests.hpp"

// Where the ranks of `check`, `bench` and `tune` run, and how they are started.
namespace symmem::cli {

struct Placement {
  int ranks = 0;
  RankKind kind = RankKind::processes;
  Backend backend = Backend::host;
  /// If not, the library may go on through NCCL where links fail.
  bool is_backend_named = true;
  /// How many the ranks are spread over; 0 on the host.
  int gpus = 0;
  Duration timeout = {};
  /// Set if this process is already one of the ranks.
  std::optional<detail::Launch> launch = std::nullopt;
  std::vector<std::string> arguments = {};
  /// As in RanksRequest.
  std::vector<int> cpu_threads = {1};

  /// A guess until the group has formed: a launcher may show each rank only its own GPU.
  bool is_gpu_shared = false;
  /// Known once the group has formed: each rank's host, and what joins those.
  std::vector<int> hosts = {};
  std::string engine = {};

  [[nodiscard]] Placement as_found_by(const Group& group) const;
  [[nodiscard]] int cpu_threads_of(int rank) const {
    return cpu_threads[rank % cpu_threads.size()];
  }
  [[nodiscard]] bool shares_a_gpu() const { return is_gpu_shared; }
  [[nodiscard]] bool is_time_sliced() const {
    return shares_a_gpu() && kind == RankKind::processes;
  }
  /// "4 ranks as processes on host", then any "; hosts of 2+2, joined by mpi".
  [[nodiscard]] std::string describe() const;
  /// What times mean if shares_a_gpu().
  [[nodiscard]] std::string shared_gpu_caveat() const;
};

/// Settles what the request leaves open. Throws for misuse and for a missing backend.
Placement place_ranks(const RanksRequest& request, RankKind when_sharing_a_gpu);

/// One rank, before it has joined a group.
class Rank {
 public:
  using Join = std::function<Group(const GroupOptions&)>;

  Rank(const Placement& placement, int number, int local_number, Join join);

  [[nodiscard]] int number() const { return number_; }
  /// The backend, device, timeout and threads that were asked for.
  [[nodiscard]] const GroupOptions& options() const { return options_; }
  /// Collective.
  [[nodiscard]] Group join(const GroupOptions& options) const { return join_(options); }
  /// The same for a group that need not be split into teams, and so needs no engine on one machine.
  [[nodiscard]] Group join_unsplit(const GroupOptions& options) const;

 private:
  int number_;
  bool is_launched_;
  GroupOptions options_;
  Join join_;
};

/// Gives a CPU rank a CPU for each of its threads. Call it before the group forms, so that its
/// pages are first touched from where the rank will stay.
void pin_for_timing(const Rank& rank, const Placement& placement);

/// Runs `body` on every rank, and returns a failing status if any has one. To start processes it
/// runs this command again as their launcher: CUDA does not survive a plain fork.
int run_on_ranks(const Placement& placement, const std::function<int(const Rank&)>& body);

}  // namespace symmem::cli
