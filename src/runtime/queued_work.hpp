#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "runtime/runtime.hpp"

namespace symmem::detail {

/// Remembers how far several sequences of GPU work have been enqueued, so that other streams can
/// follow them and memory can outlive them. Replays of a graph are out of its sight.
/// Safe from several threads.
class QueuedWork {
 public:
  /// Names a sequence: any address, and a number.
  using Key = std::pair<const void*, int>;

  explicit QueuedWork(const Runtime& runtime) noexcept : runtime_(runtime) {}

  /// Makes `stream` wait for the sequence's last mark.
  void follow(Key key, Stream stream);
  /// Notes that the sequence ends with what `stream` holds now.
  void mark(Key key, Stream stream);

  /// The same with an event that has been recorded, which `stream` has reached or waits for.
  void mark(Key key, Stream stream, std::shared_ptr<Event> event);

  /// The same for a sequence that only this stream belongs to.
  void mark(Stream stream) { mark({runtime_.identify(stream), -1}, stream); }

  /// Names a stream of the library's own, whose work the caller has not asked to wait for.
  void add_background(Stream stream);
  /// The marks on all other streams, as they are now.
  [[nodiscard]] std::unique_ptr<QueuedWork> foreground();

  [[nodiscard]] bool is_idle();
  /// Blocks until all marks have been reached.
  void wait();
  /// Drops `resource` once all marks have been reached: now, or else as release_later() does.
  void release_after(std::shared_ptr<const void> resource) noexcept;
  /// The same, but always on another thread.
  void release_later(std::shared_ptr<const void> resource) noexcept;

 private:
  using SharedEvent = std::shared_ptr<Event>;

  struct Mark {
    SharedEvent event;
    const void* stream = nullptr;
    std::uint64_t capture = 0;
  };
  /// An event recorded in a capture means something only inside it.
  struct Sequence {
    Mark eager;
    Mark captured;
    /// The last eager mark before the sequence went into the background.
    SharedEvent foreground;
  };

  struct Garbage;

  void collect_later(std::shared_ptr<const void> resource,
                     std::vector<SharedEvent> events) noexcept;
  void record(Key key, Stream stream);
  /// With the lock held.
  Mark& move_mark(Key key, Stream stream, std::uint64_t capture);
  std::vector<SharedEvent> pending();
  void forget_finished();

  const Runtime& runtime_;
  /// Never held while enqueueing, which blocks when a stream is full.
  std::mutex mutex_;
  std::map<Key, Sequence> sequences_;
  /// Owned by the thread that drops it, for as long as there is any.
  std::weak_ptr<Garbage> garbage_;
  std::set<const void*> background_;
};

}  // namespace symmem::detail
