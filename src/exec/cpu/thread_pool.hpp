#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include <symmem/cpu_threads.hpp>

namespace symmem::detail {

/// The threads of a group that is lent none. They never spin, and so take no core from the caller
/// between calls.
class ThreadPool {
 public:
  /// With the calling thread, there are `threads`; at most 64.
  explicit ThreadPool(int threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool() { stop(); }

  /// Task n goes to thread n, whose cache has its scratch. The caller runs task 0, and those that
  /// have not started by then: all of them, if another lane has the pool.
  void parallel_for(int tasks, const CpuThreads::Task& task);

 private:
  void serve(int index);
  void stop() noexcept;

  std::mutex mutex_;
  std::condition_variable has_work_;
  const CpuThreads::Task* task_ = nullptr;
  /// A bit for each task that has yet to start, and for each that a thread of the pool runs.
  std::uint64_t waiting_ = 0;
  std::uint64_t running_ = 0;
  bool is_stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace symmem::detail
