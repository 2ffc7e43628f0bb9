#include "simulator/scheduler.hpp"

#include <ucontext.h>

#include <cstdarg>
#include <cstddef>
#include <cstdio>
#include <utility>

// swapcontext() makes a system call, so it only puts each fiber on its stack. Jumps do the rest.
namespace symmem::sim {

void Scheduler::enter_fiber() {
  if (_setjmp(scheduler.fibers_[scheduler.current_].start) == 0) _longjmp(scheduler.outside_, 1);
  scheduler.fibers_[scheduler.current_].body();
  scheduler.end(threads_from(scheduler.current_));
}

void Scheduler::make_fibers() {
  // Not a power of two, so that the stacks' tops do not share a cache set.
  constexpr std::size_t kStackBytes = 129 * 1024 + 64;
  alignas(64) static std::byte stacks[kMostThreads][kStackBytes];
  for (current_ = 0; current_ < kMostThreads; ++current_) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {.ss_sp = stacks[current_], .ss_flags = 0, .ss_size = kStackBytes};
    makecontext(&context, enter_fiber, 0);
    if (_setjmp(outside_) == 0) setcontext(&context);
  }
  has_fibers_ = true;
}

void Scheduler::reset(std::uint64_t seed, int ranks, int threads_per_rank) {
  if (!has_fibers_) make_fibers();
  random = Random(seed);
  ranks_ = ranks;
  threads_per_rank_ = threads_per_rank;
  alive_ = unstarted_ = asleep_ = woken_ = last_ = 0;
  longest_turn_ = random.pick({2, 8, 32, 128});
  stall_odds_ = random.pick({4, 16, 64, 256});
  until_switch_ = steps_ = 0;
  alarm_ = nullptr;
  failure_[0] = '\0';
  choose_stall();
}

void Scheduler::spawn(int thread, Body body) {
  fibers_[thread].body = body;
  alive_ |= threads_from(thread);
  unstarted_ |= threads_from(thread);
  asleep_ &= ~threads_from(thread);
}

void Scheduler::set_alarm(int step, Body action) {
  alarm_step_ = step;
  alarm_ = action;
}

const char* Scheduler::run() {
  if (_setjmp(outside_) == 0) jump_to(choose_thread());
  return failure_[0] == '\0' ? nullptr : failure_.data();
}

void Scheduler::yield() {
  constexpr int kMostSteps = 4'000'000;
  if (steps_ > kMostSteps) fail("livelock: no end after %d steps", kMostSteps);
  if (alarm_ != nullptr && steps_ >= alarm_step_) std::exchange(alarm_, nullptr)();
  const int next = choose_thread();
  if (next != current_ && _setjmp(fibers_[current_].resume) == 0) jump_to(next);
}

void Scheduler::sleep() {
  const Threads self = threads_from(current_);
  asleep_ |= self & ~woken_;
  yield();
  woken_ &= ~self;
}

void Scheduler::end(Threads threads) {
  alive_ &= ~threads;
  if (alive_ == 0) _longjmp(outside_, 1);
  if ((alive_ & threads_from(current_)) == 0) jump_to(choose_thread());
}

void Scheduler::fail(const char* format, ...) {
  std::va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(failure_.data(), failure_.size(), format, arguments);
  va_end(arguments);
  _longjmp(outside_, 1);
}

void Scheduler::choose_stall() {
  const Threads rank = threads_of(random.below(ranks_));
  const Threads thread = threads_from(random.below(ranks_ * threads_per_rank_));
  stalled_ = random.pick<Threads>({0, rank, rank, thread, static_cast<Threads>(random.next())});
}

int Scheduler::choose_thread() {
  Threads ready = alive_ & ~asleep_;
  if (ready == 0) fail("deadlock: rank %d waits for ever", rank_of(std::countr_zero(alive_)));
  if (random.one_in(stall_odds_)) choose_stall();
  if ((ready & ~last_) != 0) ready &= ~last_;
  if ((ready & ~stalled_) != 0) ready &= ~stalled_;
  for (int skipped = random.below(std::popcount(ready)); skipped > 0; --skipped) ready &= ready - 1;
  until_switch_ = random.between(1, longest_turn_);
  steps_ += until_switch_;
  return std::countr_zero(ready);
}

void Scheduler::jump_to(int thread) {
  current_ = thread;
  const bool is_new = (unstarted_ & threads_from(thread)) != 0;
  unstarted_ &= ~threads_from(thread);
  _longjmp(is_new ? fibers_[thread].start : fibers_[thread].resume, 1);
}

}  // namespace symmem::sim
