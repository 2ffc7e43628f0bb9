#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>

#include <symmem/window.hpp>

#include "cli/bench/graph_timer.hpp"
#include "cli/bench/host_timing.hpp"
#include "cli/host_group.hpp"
#include "selftest/rank_context.hpp"

namespace symmem::cli {

struct LateTiming {
  bench::Timing timing = {};
  /// How late rank 0 really came.
  double seconds_late = 0;
};

/// Times eager calls to which rank 0 comes late: from its arrival to the slowest rank's end.
class LateTimer {
 public:
  /// Collective. With `graph_timer`, whose gate starts the ranks, the GPU takes the times.
  LateTimer(selftest::RankContext& context, const HostGroup& host_group, const Placement& placement,
            const GraphTimer* graph_timer, Duration lateness);

  /// Collective. Medians over the calls. On the CPU each rank rewrites `input` as it arrives.
  [[nodiscard]] LateTiming time(std::span<std::byte> input, const std::function<void()>& call);

 private:
  /// In seconds from a start that all ranks share.
  struct Times {
    double arrival;
    double end;
  };

  [[nodiscard]] bool is_late() const { return context_.group().rank() == 0; }
  [[nodiscard]] Times time_on_host(const std::function<void()>& call) const;
  [[nodiscard]] Times time_on_device(const std::function<void()>& call);

  selftest::RankContext& context_;
  const HostGroup& host_group_;
  const GraphTimer* graph_timer_;
  Duration lateness_;
  std::unique_ptr<detail::Event> start_;
  /// Streams leave the gate microseconds apart. So ranks that can, all count from rank 0's start.
  const detail::Event* origin_ = nullptr;
  std::unique_ptr<detail::Event> arrival_;
  std::unique_ptr<detail::Event> end_;
  /// Counts the calls that the host has let the late rank's stream begin.
  std::optional<Window<std::uint32_t>> released_;
  std::uint32_t calls_ = 0;
};

}  // namespace symmem::cli
