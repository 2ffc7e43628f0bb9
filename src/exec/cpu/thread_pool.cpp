#include "exec/cpu/thread_pool.hpp"

#include <pthread.h>

#include <system_error>
#include <utility>

#include "support/errors.hpp"
#include "support/signals_blocked.hpp"

namespace symmem::detail {

ThreadPool::ThreadPool(int threads) {
  const SignalsBlocked blocked;
  threads_.reserve(static_cast<std::size_t>(threads));
  try {
    for (int index = 1; index < threads; ++index) {
      threads_.emplace_back([this, index] { serve(index); });
      ::pthread_setname_np(threads_.back().native_handle(), "symmem-worker");
    }
  } catch (const std::system_error& error) {
    stop();
    fail(ErrorCode::system, "cannot start ", threads - 1, " threads: ", error.what(),
         "; ask for fewer cpu_threads");
  }
}

void ThreadPool::parallel_for(int tasks, const CpuThreads::Task& task) {
  std::uint64_t left = ~std::uint64_t{0} >> (64 - tasks) & ~std::uint64_t{1};
  std::unique_lock lock(mutex_);
  const bool has_pool = task_ == nullptr;
  if (has_pool) {
    task_ = &task;
    waiting_ = left;
  }
  lock.unlock();
  if (has_pool) has_work_.notify_all();
  task(0);
  if (has_pool) {
    lock.lock();
    left = std::exchange(waiting_, 0);
    lock.unlock();
  }
  for (int index = 1; index < tasks; ++index) {
    if ((left >> index & 1) != 0) task(index);
  }
  if (!has_pool) return;
  // The others end at about the same time, which is sooner than a sleeper would wake.
  for (lock.lock(); running_ != 0; lock.lock()) {
    lock.unlock();
    std::this_thread::yield();
  }
  task_ = nullptr;
}

void ThreadPool::serve(int index) {
  const std::uint64_t own = std::uint64_t{1} << index;
  std::unique_lock lock(mutex_);
  while (true) {
    has_work_.wait(lock, [&] { return is_stopping_ || (waiting_ & own) != 0; });
    if (is_stopping_) return;
    waiting_ &= ~own;
    running_ |= own;
    lock.unlock();
    (*task_)(index);
    lock.lock();
    running_ &= ~own;
  }
}

void ThreadPool::stop() noexcept {
  {
    const std::scoped_lock lock(mutex_);
    is_stopping_ = true;
  }
  has_work_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

}  // namespace symmem::detail
