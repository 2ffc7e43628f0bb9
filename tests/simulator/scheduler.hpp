#pragma once

#include <array>
#include <bit>
#include <csetjmp>
#include <cstdint>

#include "simulator/random.hpp"

namespace symmem::sim {

inline constexpr int kMostThreads = 32;

/// A set of threads, one bit each.
using Threads = std::uint32_t;

constexpr Threads threads_from(int first, int count = 1) {
  return static_cast<Threads>(((std::uint64_t{1} << count) - 1) << first);
}

template <class Visit>
void for_each_thread(Threads threads, Visit visit) {
  for (; threads != 0; threads &= threads - 1) visit(std::countr_zero(threads));
}

/// Runs every simulated thread as a fiber, in an order that the seed picks. A fiber can be ended at
/// any step without unwinding, so nothing on its stack may need a destructor.
class Scheduler {
 public:
  using Body = void (*)();

  /// Each rank has `threads_per_rank` consecutive threads.
  void reset(std::uint64_t seed, int ranks, int threads_per_rank);
  void spawn(int thread, Body body);
  /// The thread runs only when no other can, not even a stalled one.
  void put_last(int thread) { last_ |= threads_from(thread); }
  /// Calls `action` at that step, in whichever thread takes it.
  void set_alarm(int step, Body action);
  /// Runs until all threads have ended. Returns what went wrong, or null.
  const char* run();

  [[nodiscard]] int current() const { return current_; }
  [[nodiscard]] int rank_of(int thread) const { return thread / threads_per_rank_; }
  [[nodiscard]] Threads threads_of(int rank) const {
    return threads_from(rank * threads_per_rank_, threads_per_rank_);
  }

  /// A point at which another thread may run.
  void step() {
    if (--until_switch_ <= 0) yield();
  }
  void yield();
  /// Until the next wake(), or not at all if there was one since the last sleep().
  void sleep();
  void wake(Threads threads) {
    woken_ |= threads;
    asleep_ &= ~threads;
  }
  /// Does not return to a thread that is among them.
  void end(Threads threads);
  /// Ends the schedule.
  [[noreturn, gnu::format(printf, 2, 3)]] void fail(const char* format, ...);

  Random random;

 private:
  struct Fiber {
    std::jmp_buf start;
    std::jmp_buf resume;
    Body body;
  };

  static void enter_fiber();
  void make_fibers();
  void choose_stall();
  int choose_thread();
  [[noreturn]] void jump_to(int thread);

  std::array<Fiber, kMostThreads> fibers_;
  std::jmp_buf outside_;
  bool has_fibers_ = false;
  std::array<char, 256> failure_;

  int ranks_;
  int threads_per_rank_;
  int current_;
  Threads alive_;
  Threads unstarted_;
  Threads asleep_;
  Threads woken_;
  /// These run only when no other can.
  Threads stalled_;
  Threads last_;
  int longest_turn_;
  int stall_odds_;
  int until_switch_;
  int steps_;
  int alarm_step_;
  Body alarm_;
};

inline Scheduler scheduler;

}  // namespace symmem::sim
