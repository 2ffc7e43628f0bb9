// Streams, events and graphs. A stream is a thread, and so is each branch of a graph.

#include "fakes/cuda/streams.hpp"

#include <chrono>
#include <condition_variable>
#include <deque>
#include <future>
#include <map>
#include <set>
#include <thread>
#include <vector>

#include "support/float_mode.hpp"

namespace symmem::fake {
namespace {

using Work = std::function<void()>;
using Clock = std::chrono::steady_clock;

constexpr int kCaptureModeGlobal = 0;
thread_local int thread_capture_mode = kCaptureModeGlobal;

struct Queue;

/// Work, or a wait for an earlier node.
struct Node {
  const Queue* branch;
  Work work = {};
  std::size_t awaited = 0;
};

/// The first node's branch runs on this thread.
void replay(const std::vector<Node>& nodes) {
  std::vector<std::promise<void>> ends(nodes.size());
  std::vector<std::shared_future<void>> ended;
  ended.reserve(ends.size());
  for (std::promise<void>& end : ends) ended.emplace_back(end.get_future());
  const auto run_branch = [&](const Queue* branch) {
    for (std::size_t index = 0; index < nodes.size(); ++index) {
      const Node& node = nodes[index];
      if (node.branch != branch) continue;
      node.work ? node.work() : ended[node.awaited].wait();
      ends[index].set_value();
    }
  };
  std::map<const Queue*, std::jthread> others;
  for (const Node& node : nodes) {
    if (node.branch != nodes.front().branch)
      others.try_emplace(node.branch, run_branch, node.branch);
  }
  if (!nodes.empty()) run_branch(nodes.front().branch);
}

struct Capture {
  const Queue* origin;
  std::uint64_t id;
  int mode;
  std::thread::id thread = std::this_thread::get_id();
  bool spoiled = false;
  std::vector<Node> nodes = {};
};

struct Queue {
  explicit Queue(int on) : device(on) {}

  int device;
  std::deque<Work> work;
  std::uint64_t submitted = 0;
  std::uint64_t finished = 0;
  bool destroyed = false;
  std::condition_variable_any changed;
  std::shared_ptr<Capture> capture;
};

struct UserStream {
  std::shared_ptr<Queue> queue;
  Counted counted{"stream"};
};

/// The point in a stream, or in a capture, at which an event was last recorded.
struct EventState {
  std::shared_ptr<Queue> queue;
  std::uint64_t position = 0;
  std::shared_ptr<Capture> capture;
  std::size_t node = 0;
  /// Null unless the event keeps time.
  std::shared_ptr<Clock::time_point> time;
  Counted counted{"event"};

  [[nodiscard]] bool is_done() const { return !queue || queue->finished >= position; }
};

struct GraphState {
  std::shared_ptr<const std::vector<Node>> nodes;
  Counted counted{"graph"};
};

struct State {
  Handles<Stream, UserStream> streams;
  Handles<Event, EventState> events;
  Handles<Graph, GraphState> graphs;
  Handles<GraphExec, GraphState> executables;
  std::map<int, std::shared_ptr<Queue>> default_queues;
  std::set<std::shared_ptr<Queue>> running;
  std::uint64_t captures = 0;
};

State& state() {
  return singleton<State>();
}

void serve(const std::shared_ptr<Queue>& queue) {
  const detail::DefaultFloatMode float_mode;  // A new thread inherits its maker's; a GPU does not.
  std::unique_lock lock(driver_mutex());
  while (true) {
    queue->changed.wait(lock, [&] { return queue->destroyed || !queue->work.empty(); });
    if (queue->work.empty()) break;
    const Work work = std::move(queue->work.front());
    queue->work.pop_front();
    lock.unlock();
    work();
    lock.lock();
    ++queue->finished;
    queue->changed.notify_all();
  }
  state().running.erase(queue);
}

std::shared_ptr<Queue> start_queue() {
  auto queue = std::make_shared<Queue>(current_device());
  state().running.insert(queue);
  std::thread(serve, queue).detach();
  return queue;
}

std::shared_ptr<Queue> queue_of(Stream stream) {
  // Null, CU_STREAM_LEGACY and CU_STREAM_PER_THREAD.
  if (address(stream) > 2) return state().streams.at(stream)->queue;
  auto& queue = state().default_queues[current_device()];
  if (!queue) queue = start_queue();
  return queue;
}

void wait_until_finished(Queue& queue, std::uint64_t position) {
  queue.changed.wait(driver_mutex(), [&] { return queue.finished >= position; });
}

void spoil(const std::shared_ptr<Capture>& capture, Result result) {
  if (capture) capture->spoiled = true;
  require(!capture, result);
}

}  // namespace

void enqueue(Stream stream, Work work) {
  const auto queue = queue_of(stream);
  if (queue->capture) {
    require(!queue->capture->spoiled, kCaptureInvalidated);
    queue->capture->nodes.push_back({queue.get(), std::move(work)});
    return;
  }
  queue->work.push_back(std::move(work));
  ++queue->submitted;
  queue->changed.notify_all();
}

bool is_capturing(Stream stream) {
  return queue_of(stream)->capture != nullptr;
}

int device_of(Stream stream) {
  return queue_of(stream)->device;
}

void wait_for_stream(Stream stream) {
  const auto queue = queue_of(stream);
  spoil(queue->capture, kCaptureUnsupported);
  wait_until_finished(*queue, queue->submitted);
}

void wait_for_device(int device) {
  for (const auto& queue : std::set(state().running)) {
    if (queue->device == device) wait_until_finished(*queue, queue->submitted);
  }
}

void refuse_during_capture() {
  if (thread_capture_mode == kCaptureModeRelaxed) return;
  for (const auto& queue : state().running) {
    const auto& capture = queue->capture;
    if (!capture || capture->mode == kCaptureModeRelaxed) continue;
    const bool both_global =
        capture->mode == kCaptureModeGlobal && thread_capture_mode == kCaptureModeGlobal;
    if (both_global || capture->thread == std::this_thread::get_id()) {
      spoil(capture, kCaptureUnsupported);
    }
  }
}

Result cuStreamCreate(Stream* stream, unsigned flags) {
  return call(__func__, [&] {
    demand(flags == kStreamNonBlocking, "the fake driver has only non-blocking streams");
    auto created = std::make_shared<UserStream>();
    created->queue = start_queue();
    *stream = state().streams.add(created);
  });
}

Result cuStreamCreateWithPriority(Stream* stream, unsigned flags, int) {
  return cuStreamCreate(stream, flags);
}

Result cuStreamDestroy(Stream stream) {
  return release_call(__func__, [&] {
    const auto queue = state().streams.take(stream)->queue;
    queue->destroyed = true;
    queue->changed.notify_all();
  });
}

Result cuStreamSynchronize(Stream stream) {
  return release_call(__func__, [&] {
    refuse_during_capture();
    wait_for_stream(stream);
  });
}

Result cuCtxSynchronize() {
  return call(__func__, [&] { wait_for_device(current_device()); });
}

Result cuStreamWaitEvent(Stream stream, Event event, unsigned flags) {
  return call(__func__, [&] {
    require(flags == 0);
    const EventState& awaited = *state().events.at(event);
    const auto queue = queue_of(stream);
    if (awaited.capture) {
      require(awaited.capture->origin != nullptr);
      if (queue->capture != awaited.capture) spoil(queue->capture, kCaptureIsolation);
      queue->capture = awaited.capture;
      queue->capture->nodes.push_back({.branch = queue.get(), .awaited = awaited.node});
    } else if (awaited.queue) {
      spoil(queue->capture, kCaptureIsolation);
      enqueue(stream, [other = awaited.queue, position = awaited.position] {
        const std::lock_guard lock(driver_mutex());
        wait_until_finished(*other, position);
      });
    }
  });
}

Result cuStreamBeginCapture(Stream stream, int mode) {
  return call(__func__, [&] {
    require(stream != nullptr, kCaptureUnsupported);
    const auto queue = queue_of(stream);
    require(!queue->capture, kIllegalState);
    queue->capture = std::make_shared<Capture>(Capture{queue.get(), ++state().captures, mode});
  });
}

Result cuStreamEndCapture(Stream stream, Graph* graph) {
  return call(__func__, [&] {
    const auto queue = queue_of(stream);
    const auto capture = queue->capture;
    require(capture && capture->origin == queue.get(), kIllegalState);
    for (const auto& member : state().running) {
      if (member->capture == capture) member->capture = nullptr;
    }
    capture->origin = nullptr;
    *graph = nullptr;
    require(!capture->spoiled, kCaptureInvalidated);
    auto created = std::make_shared<GraphState>();
    created->nodes = std::make_shared<std::vector<Node>>(std::move(capture->nodes));
    *graph = state().graphs.add(created);
  });
}

Result cuStreamGetCaptureInfo(Stream stream, int* status, std::uint64_t* id, Graph* graph,
                              const void** nodes, std::size_t* node_count) {
  return call(__func__, [&] {
    demand(graph == nullptr && nodes == nullptr && node_count == nullptr,
           "the fake driver's graphs have no nodes to look at");
    const auto capture = queue_of(stream)->capture;
    *status = !capture ? kCaptureStatusNone : capture->spoiled ? 2 : 1;
    if (capture && id != nullptr) *id = capture->id;
  });
}

Result cuThreadExchangeStreamCaptureMode(int* mode) {
  std::swap(*mode, thread_capture_mode);
  return kSuccess;
}

Result cuGraphInstantiateWithFlags(GraphExec* executable, Graph graph, unsigned long long) {
  return call(__func__, [&] {
    current_device();
    auto created = std::make_shared<GraphState>();
    created->nodes = state().graphs.at(graph)->nodes;
    *executable = state().executables.add(created);
  });
}

Result cuGraphLaunch(GraphExec executable, Stream stream) {
  return call(__func__, [&] {
    enqueue(stream, [nodes = state().executables.at(executable)->nodes] { replay(*nodes); });
  });
}

Result cuGraphExecDestroy(GraphExec executable) {
  return release_call(__func__, [&] { state().executables.take(executable); });
}

Result cuGraphDestroy(Graph graph) {
  return release_call(__func__, [&] { state().graphs.take(graph); });
}

Result cuEventCreate(Event* event, unsigned flags) {
  return call(__func__, [&] {
    current_device();
    auto created = std::make_shared<EventState>();
    if ((flags & kEventDisableTiming) == 0) created->time = std::make_shared<Clock::time_point>();
    *event = state().events.add(created);
  });
}

Result cuEventDestroy(Event event) {
  return release_call(__func__, [&] { state().events.take(event); });
}

Result cuEventRecord(Event event, Stream stream) {
  return call(__func__, [&] {
    EventState& recorded = *state().events.at(event);
    recorded.queue = queue_of(stream);
    recorded.capture = recorded.queue->capture;
    if (recorded.time) enqueue(stream, [time = recorded.time] { *time = Clock::now(); });
    recorded.position = recorded.queue->submitted;
    if (!recorded.capture) return;
    recorded.node = recorded.capture->nodes.size();
    recorded.capture->nodes.push_back({recorded.queue.get(), [] {}});
  });
}

Result cuEventSynchronize(Event event) {
  return release_call(__func__, [&] {
    refuse_during_capture();
    const EventState& awaited = *state().events.at(event);
    spoil(awaited.capture, kCapturedEvent);
    if (const auto queue = awaited.queue) wait_until_finished(*queue, awaited.position);
  });
}

// An error here would say that the context is dead, so no test can ask for one while work goes on.
Result cuEventQuery(Event event) {
  return run_locked([&] {
    refuse_during_capture();
    const EventState& queried = *state().events.at(event);
    spoil(queried.capture, kCapturedEvent);
    require(queried.is_done(), kNotReady);
  });
}

Result cuStreamQuery(Stream stream) {
  return run_locked([&] {
    const Queue& queue = *state().streams.at(stream)->queue;
    require(queue.finished == queue.submitted, kNotReady);
  });
}

Result cuEventElapsedTime(float* milliseconds, Event start, Event end) {
  return call(__func__, [&] {
    const auto time_of = [](Event event) {
      const EventState& timed = *state().events.at(event);
      require(timed.time && timed.queue && !timed.capture, kInvalidHandle);
      require(timed.is_done(), kNotReady);
      return *timed.time;
    };
    *milliseconds = std::chrono::duration<float, std::milli>(time_of(end) - time_of(start)).count();
  });
}

}  // namespace symmem::fake
