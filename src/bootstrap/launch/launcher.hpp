#pragma once

#include <optional>
#include <string>
#include <utility>

#include <symmem/error.hpp>
#include <symmem/export.hpp>

namespace symmem::detail {

inline constexpr const char* kOwnLauncher = "symmem run";

/// This process's place in a job, as its launcher's variables give it.
struct Launch {
  /// For people: "symmem run", "torchrun", "Open MPI", "PMI" or "Slurm".
  std::string launcher = {};
  int rank = 0;
  int size = 1;
  /// The rank among those on this host.
  int local_rank = 0;
  /// The same on all ranks of a job, and different for every other job or restart on this host.
  std::string job = {};
  /// The setting which shows that the job spans several hosts, as "NAME=value"; else empty.
  std::string several_hosts = {};
};

/// The variables of two launchers give this process different places.
struct LaunchConflict : Error {
  LaunchConflict(const std::string& message, std::optional<Launch> peers)
      : Error(ErrorCode::invalid_argument, message), waiting_peers(std::move(peers)) {}

  /// Where those ranks go on to meet whose two places happen to be the same, if there can be any.
  std::optional<Launch> waiting_peers;
};

/// The innermost launcher that has set its variables, or nothing for a process that was started
/// alone. Throws invalid_argument if they are malformed, only half set, or in conflict.
SYMMEM_API std::optional<Launch> detect_launcher();

/// 0 without a launcher.
int launcher_local_rank();

}  // namespace symmem::detail
