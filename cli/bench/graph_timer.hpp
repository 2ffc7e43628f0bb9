#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "cli/bench/host_timing.hpp"
#include "cli/host_group.hpp"
#include "selftest/rank_context.hpp"

namespace symmem::cli {

struct GraphSchedule {
  std::size_t calls_per_graph = 0;
  std::size_t replays = 0;
};

inline constexpr GraphSchedule kConcurrentRanks = {.calls_per_graph = 50, .replays = 9};
/// Processes that share a GPU take turns on it, so that each call lasts milliseconds.
inline constexpr GraphSchedule kTimeSlicedRanks = {.calls_per_graph = 2, .replays = 3};

inline GraphSchedule schedule_for(const BenchRequest& request, const Placement& placement,
                                  std::size_t bytes) {
  return bytes >= request.few_calls_from || placement.is_time_sliced() ? kTimeSlicedRanks
                                                                       : kConcurrentRanks;
}

/// Times GPU work as replays of a captured graph, which leaves out the cost of launching it.
class GraphTimer {
 public:
  GraphTimer(selftest::RankContext& context, const HostGroup& host_group, GraphSchedule schedule);

  /// For the graphs that are captured from now on.
  void reschedule(GraphSchedule schedule) { schedule_ = schedule; }

  /// Collective. The median over replays of the slowest rank's time for what one `enqueue` puts on
  /// the context's stream.
  [[nodiscard]] bench::Timing time(const std::function<void()>& enqueue);

  /// The two collective steps of time(), for graphs that take turns. In seconds for one `enqueue`.
  [[nodiscard]] selftest::Graph prepare(const std::function<void()>& enqueue);
  [[nodiscard]] double time_once(const selftest::Graph& graph) const;

  /// Collective. What `enqueue` puts on the context's stream starts on all ranks at once.
  void start_together(const std::function<void()>& enqueue) const;

 private:
  [[nodiscard]] selftest::Graph capture_calls(const std::function<void()>& enqueue);
  void enqueue_between_events(const selftest::Graph& graph) const;
  [[nodiscard]] double time_replay(const selftest::Graph& graph) const;

  selftest::RankContext& context_;
  const HostGroup& host_group_;
  GraphSchedule schedule_;
  std::unique_ptr<detail::Event> start_;
  std::unique_ptr<detail::Event> stop_;
  /// A run of barriers, which all ranks leave together.
  selftest::Graph starting_gate_;
};

}  // namespace symmem::cli
