#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "selftest/conformance.hpp"
#include "selftest/scene.hpp"

namespace symmem::selftest {

/// A case that can be set up any number of times, on fresh input. Its props' sizes and its call's
/// arguments do not depend on the seed, so that one captured graph serves every scene.
struct Trial {
  std::string description;
  std::function<void(Scene&)> set_up;
  Algorithm algorithm = Algorithm::automatic;
  int max_blocks = 0;
  /// Whether a GPU also replays it as a graph.
  bool is_replayed = false;
};

using Trials = std::vector<Trial>;

/// The memory on which one rank plays scenes, one at a time.
class Stage {
 public:
  /// Collective. A scene may have `capacity` bytes of each kind of memory.
  Stage(Workbench& bench, std::size_t capacity);

  /// An empty scene with the next seed. All ranks must ask equally often.
  [[nodiscard]] Scene next_scene() { return {*bench_, symmetric_, ordinary_, ++seed_}; }

  /// Collective. Also checks which algorithm the call says it used.
  [[nodiscard]] Verdict run(const Trial& trial);
  /// Collective. Records the call without running it.
  [[nodiscard]] Graph capture(const Trial& trial);
  [[nodiscard]] Verdict replay(const Trial& trial, Graph graph);

 private:
  [[nodiscard]] Options options_for(const Trial& trial) const;

  Workbench* bench_;
  Window<std::byte> symmetric_;
  std::span<std::byte> ordinary_;
  std::uint64_t seed_ = 0;
};

/// The capacity that run_trials() gives: room for operands that take several rounds of staging.
std::size_t stage_capacity(Device device, Depth depth) noexcept;

/// Collective. No barrier parts the trials: a rank overwrites its operands as soon as its own call
/// is complete.
void run_trials(Workbench& bench, Depth depth, const Trials& trials, SectionResult& section);

}  // namespace symmem::selftest
