#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <thread>

#include "harness/processes.hpp"

namespace symmem::testing {

enum class Hosting : std::uint8_t { processes, threads };

/// One rank of a test, with ways to order its steps that do not use the library under test.
class Rank {
 public:
  struct Job;

  Rank(Job& job, int number) noexcept : job_(&job), number_(number) {}

  [[nodiscard]] int number() const noexcept { return number_; }
  [[nodiscard]] int size() const noexcept;
  [[nodiscard]] bool is(int number) const noexcept { return number_ == number; }

  /// A barrier among the ranks that are still running.
  void meet() const;
  /// Ends the process with SIGKILL.
  [[noreturn]] void die() const;
  /// Since the latest call of die().
  [[nodiscard]] std::chrono::nanoseconds time_since_death() const;
  /// Whether a rank called die() within the last second.
  [[nodiscard]] ::testing::AssertionResult follows_death_promptly() const;

 private:
  Job* job_;
  int number_;
};

/// Runs `size` ranks under a watchdog, outside this process. Ranks that are processes find the
/// variables of `symmem run` set; threads share one forked process.
void run_ranks(Hosting hosting, int size, const std::function<void(const Rank&)>& body,
               const ProcessOptions& options = {});

/// kMaxRanks, except under an emulator, where each process costs a translation of its own.
int most_ranks();

/// The options of a run in which that rank calls die().
ProcessOptions with_death_of(int rank);

inline void sleep_ms(int milliseconds) {
  std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds));
}

}  // namespace symmem::testing
