#include "runtime/queued_work.hpp"

#include <algorithm>
#include <chrono>
#include <exception>
#include <list>
#include <system_error>
#include <thread>

namespace symmem::detail {
namespace {

bool is_reached(const std::shared_ptr<Event>& event) {
  return !event || event->is_reached();
}

}  // namespace

void QueuedWork::follow(Key key, Stream stream) {
  Sequence last;
  {
    const std::scoped_lock lock(mutex_);
    const auto found = sequences_.find(key);
    if (found == sequences_.end()) return;
    last = found->second;
  }
  const auto is_elsewhere = [&](const Mark& mark) {
    return mark.event && mark.stream != runtime_.identify(stream);
  };
  if (!is_elsewhere(last.eager) && !is_elsewhere(last.captured)) return;
  const std::uint64_t capture = runtime_.capture_of(stream);
  const Mark& mark = capture == 0 ? last.eager : last.captured;
  if (mark.capture == capture && is_elsewhere(mark)) {
    mark.event->hold_back(stream);
  }
}

void QueuedWork::mark(Key key, Stream stream) {
  try {
    record(key, stream);
  } catch (...) {
    // Nothing else would keep the work's memory alive until it has run.
    runtime_.synchronize(stream);
    throw;
  }
}

void QueuedWork::record(Key key, Stream stream) {
  const std::uint64_t capture = runtime_.capture_of(stream);
  if (capture == Runtime::kForeignCapture) return;
  SharedEvent event;
  {
    const std::scoped_lock lock(mutex_);
    Mark& mark = move_mark(key, stream, capture);
    // An event that someone waits for keeps its place, or a busy stream would never reach it.
    if (!mark.event || mark.event.use_count() > 1) {
      mark.event = runtime_.make_event(Runtime::Timing::off);
    }
    event = mark.event;
  }
  event->record(stream);
}

void QueuedWork::mark(Key key, Stream stream, std::shared_ptr<Event> event) {
  const std::uint64_t capture = runtime_.capture_of(stream);
  if (capture == Runtime::kForeignCapture) return;
  const std::scoped_lock lock(mutex_);
  move_mark(key, stream, capture).event = std::move(event);
}

QueuedWork::Mark& QueuedWork::move_mark(Key key, Stream stream, std::uint64_t capture) {
  if (!sequences_.contains(key)) forget_finished();
  Sequence& sequence = sequences_[key];
  Mark& mark = capture == 0 ? sequence.eager : sequence.captured;
  const void* before = std::exchange(mark.stream, runtime_.identify(stream));
  if (capture == 0 && background_.contains(mark.stream) && !background_.contains(before)) {
    std::swap(sequence.foreground, mark.event);
  }
  mark.capture = capture;
  return mark;
}

void QueuedWork::add_background(Stream stream) {
  const std::scoped_lock lock(mutex_);
  background_.insert(runtime_.identify(stream));
}

std::unique_ptr<QueuedWork> QueuedWork::foreground() {
  auto marks = std::make_unique<QueuedWork>(runtime_);
  const std::scoped_lock lock(mutex_);
  for (const auto& [key, sequence] : sequences_) {
    marks->sequences_[key].eager.event =
        background_.contains(sequence.eager.stream) ? sequence.foreground : sequence.eager.event;
  }
  return marks;
}

bool QueuedWork::is_idle() {
  return pending().empty();
}

void QueuedWork::wait() {
  for (const SharedEvent& event : pending()) event->wait();
}

struct QueuedWork::Garbage {
  struct Item {
    std::shared_ptr<const void> resource;
    std::vector<SharedEvent> events;
  };

  /// False once the thread has ended.
  bool add(Item& item) {
    const std::scoped_lock lock(mutex);
    if (is_open) items.push_back(std::move(item));
    return is_open;
  }

  void drop_all() {
    std::list<Item> waiting;
    for (;; std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
      {
        const std::scoped_lock lock(mutex);
        waiting.splice(waiting.end(), items);
        is_open = !waiting.empty();
        if (!is_open) return;
      }
      waiting.remove_if(
          [](const Item& item) { return std::ranges::all_of(item.events, is_reached); });
    }
  }

  std::mutex mutex;
  std::list<Item> items;
  bool is_open = true;
};

void QueuedWork::release_after(std::shared_ptr<const void> resource) noexcept {
  std::vector<SharedEvent> events = pending();
  if (!events.empty()) collect_later(std::move(resource), std::move(events));
}

void QueuedWork::release_later(std::shared_ptr<const void> resource) noexcept {
  collect_later(std::move(resource), pending());
}

void QueuedWork::collect_later(std::shared_ptr<const void> resource,
                               std::vector<SharedEvent> events) noexcept {
  Garbage::Item item{std::move(resource), std::move(events)};
  std::unique_lock lock(mutex_);
  if (const auto running = garbage_.lock(); running && running->add(item)) return;
  const auto garbage = std::make_shared<Garbage>();
  garbage->add(item);
  garbage_ = garbage;
  // The resource may own this object, which can be gone once the thread runs.
  lock.unlock();
  try {
    std::thread([garbage] { garbage->drop_all(); }).detach();
  } catch (const std::system_error&) {
    // It leaks, since a kernel may still be using it.
    const std::scoped_lock closing(garbage->mutex);
    garbage->is_open = false;
    garbage->items.push_back({garbage, {}});
  }
}

std::vector<QueuedWork::SharedEvent> QueuedWork::pending() {
  const std::scoped_lock lock(mutex_);
  std::vector<SharedEvent> events;
  for (const auto& [key, sequence] : sequences_) {
    if (!is_reached(sequence.eager.event)) events.push_back(sequence.eager.event);
  }
  return events;
}

/// Streams come and go, and must not leave an event each.
void QueuedWork::forget_finished() {
  constexpr std::size_t kMostSequences = 256;
  if (sequences_.size() < kMostSequences) return;
  std::uint64_t latest_capture = 0;
  for (const auto& [key, sequence] : sequences_) {
    latest_capture = std::max(latest_capture, sequence.captured.capture);
  }
  std::erase_if(sequences_, [&](const auto& entry) {
    const Sequence& sequence = entry.second;
    const bool may_be_capturing =
        sequence.captured.event && sequence.captured.capture == latest_capture;
    return !may_be_capturing && is_reached(sequence.eager.event);
  });
}

}  // namespace symmem::detail
