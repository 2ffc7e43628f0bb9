#pragma once

#include <cstddef>
#include <functional>

namespace symmem {

/// The threads over which a rank splits its large CPU collectives. Ranks may differ: a call takes
/// as many as the rank with the fewest has, and at most 64. The bits never depend on the number.
struct CpuThreads {
  using Task = std::function<void(int index)>;

  /// The most there may be, the calling thread included. The group's scratch is sized for it.
  int count = 1;
  /// Lends the caller's pool: it runs `task(0)` to `task(tasks - 1)`, and returns when they have
  /// ended. Any order and any number at a time is right, and a thread for each is fastest. One
  /// should run on the calling thread, which alone can notice Ctrl-C.
  /// If unset, the group starts `count - 1` threads, which sleep between calls.
  std::function<void(int tasks, const Task& task)> parallel_for = {};
  /// How many the pool has now, if that can change. It is asked in each collective, and the answer
  /// holds from the next one on. It must not throw.
  std::function<int()> available = {};
  /// A call takes a thread for each so many bytes. With 0 the library chooses, and leaves a lent
  /// pool alone where the ranks' threads would have to take turns on the cores.
  std::size_t grain_bytes = 0;
};

}  // namespace symmem
