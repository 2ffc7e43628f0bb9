#include "driver/queued_work.hpp"

#include <algorithm>
#include <chrono>
#include <exception>
#include <thread>

#include "driver/driver.hpp"

namespace symmem::detail::cu {
namespace {

/// Any error means that the work will never run.
bool is_reached(const std::shared_ptr<OpaqueEvent>& event) {
  return !event || loaded_driver().cuEventQuery(event.get()) != kNotReady;
}

/// The per-thread handle names another stream on each thread.
bool is_same_stream(Stream first, Stream second) {
  return first == second && address(first) != kStreamPerThread;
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
    return mark.event && !is_same_stream(mark.stream, stream);
  };
  if (!is_elsewhere(last.eager) && !is_elsewhere(last.captured)) return;
  const std::uint64_t capture = capture_id(stream);
  const Mark& mark = capture == 0 ? last.eager : last.captured;
  if (mark.capture == capture && is_elsewhere(mark)) {
    SYMMEM_CU(cuStreamWaitEvent, stream, mark.event.get(), 0);
  }
}

void QueuedWork::mark(Key key, Stream stream) {
  try {
    record(key, stream);
  } catch (...) {
    // Nothing else would keep the work's memory alive until it has run.
    loaded_driver().cuStreamSynchronize(stream);
    throw;
  }
}

void QueuedWork::record(Key key, Stream stream) {
  const std::uint64_t capture = capture_id(stream);
  if (capture == kForeignCapture) return;
  SharedEvent event;
  {
    const std::scoped_lock lock(mutex_);
    if (!sequences_.contains(key)) forget_finished();
    Sequence& sequence = sequences_[key];
    Mark& mark = capture == 0 ? sequence.eager : sequence.captured;
    // An event that someone waits for keeps its place, or a busy stream would never reach it.
    if (!mark.event || mark.event.use_count() > 1) {
      Event created = nullptr;
      SYMMEM_CU(cuEventCreate, &created, kEventDisableTiming);
      mark.event.reset(created, [&gpu = gpu_](Event old) {
        const ContextScope scope(gpu);
        loaded_driver().cuEventDestroy(old);
      });
    }
    mark.stream = stream;
    mark.capture = capture;
    event = mark.event;
  }
  SYMMEM_CU(cuEventRecord, event.get(), stream);
}

bool QueuedWork::is_idle() {
  const ContextScope scope(gpu_);
  return pending().empty();
}

void QueuedWork::wait() {
  const ContextScope scope(gpu_);
  for (const SharedEvent& event : pending()) SYMMEM_CU(cuEventSynchronize, event.get());
}

void QueuedWork::release_after(std::shared_ptr<const void> resource) noexcept {
  // If no thread can be had, the resource leaks: a kernel may still be using it.
  auto* kept = new (std::nothrow) std::shared_ptr<const void>(std::move(resource));
  try {
    const Gpu& gpu = gpu_;
    const ContextScope scope(gpu);
    std::vector<SharedEvent> events = pending();
    if (events.empty()) {
      delete kept;
      return;
    }
    std::thread([&gpu, kept, events = std::move(events)] {
      const ContextScope own_scope(gpu);
      while (!std::ranges::all_of(events, is_reached)) {
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      }
      delete kept;
    }).detach();
  } catch (const std::exception&) {
    return;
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

}  // namespace symmem::detail::cu
