#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>

namespace symmem::sim {

/// What the schedules so far have done.
struct Tally {
  std::uint64_t on_gpu = 0;
  std::uint64_t near_wrap = 0;
  std::uint64_t kills = 0;
  /// Of one rank each.
  std::uint64_t exact_operations = 0;
  std::uint64_t failed_operations = 0;
  /// Launches that succeeded, by protocol.
  std::array<std::uint64_t, 64> launches = {};
};

/// Runs the schedule that the seed stands for. Returns what went wrong, if anything did.
std::optional<std::string> run_schedule(std::uint64_t seed, Tally& tally);

}  // namespace symmem::sim
