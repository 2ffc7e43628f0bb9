#include "cli/bench/graph_timer.hpp"

#include <vector>

#include <symmem/collectives.hpp>

namespace symmem::cli {

GraphTimer::GraphTimer(selftest::RankContext& context, const HostGroup& host_group,
                       GraphSchedule schedule)
    : context_(context),
      host_group_(host_group),
      schedule_(schedule),
      start_(context.runtime().make_event(detail::Runtime::Timing::on)),
      stop_(context.runtime().make_event(detail::Runtime::Timing::on)),
      starting_gate_(capture_calls([&] { barrier(context.group(), context.options()); })) {
  // A graph's first launch also uploads it, and the driver does the ranks' uploads in one order.
  // One that is queued behind a gate would hold up a peer's first launch of that gate.
  host_group_.barrier();
  context_.replay(starting_gate_);
  context_.synchronize();
  host_group_.barrier();
}

bench::Timing GraphTimer::time(const std::function<void()>& enqueue) {
  const selftest::Graph graph = prepare(enqueue);
  std::vector<double> seconds(schedule_.replays);
  for (double& each : seconds) each = time_once(graph);
  return {bench::median(seconds), schedule_.calls_per_graph, schedule_.replays};
}

selftest::Graph GraphTimer::prepare(const std::function<void()>& enqueue) {
  selftest::Graph graph = capture_calls(enqueue);
  // Capturing may wait for the whole GPU, so no kernel may wait for a rank that is still at it.
  host_group_.barrier();
  // A graph's first launch also uploads it.
  context_.replay(starting_gate_);
  enqueue_between_events(graph);
  context_.synchronize();
  return graph;
}

double GraphTimer::time_once(const selftest::Graph& graph) const {
  return host_group_.slowest(time_replay(graph)) / static_cast<double>(schedule_.calls_per_graph);
}

selftest::Graph GraphTimer::capture_calls(const std::function<void()>& enqueue) {
  return context_.capture([&] {
    for (std::size_t call = 0; call < schedule_.calls_per_graph; ++call) enqueue();
  });
}

void GraphTimer::start_together(const std::function<void()>& enqueue) const {
  // A rank that launched late would be counted as a slow call. So the others queue everything and
  // wait at the gate for rank 0, which then has the driver to itself, and the gate's length to
  // queue its own work.
  const bool opens_the_gate = context_.group().rank() == 0;
  if (opens_the_gate) host_group_.barrier();
  context_.replay(starting_gate_);
  enqueue();
  if (!opens_the_gate) host_group_.barrier();
}

void GraphTimer::enqueue_between_events(const selftest::Graph& graph) const {
  start_->record(context_.stream());
  context_.replay(graph);
  stop_->record(context_.stream());
}

double GraphTimer::time_replay(const selftest::Graph& graph) const {
  start_together([&] { enqueue_between_events(graph); });
  context_.synchronize();
  return stop_->seconds_since(*start_);
}

}  // namespace symmem::cli
