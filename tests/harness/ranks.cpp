#include "harness/ranks.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <limits>
#include <string>
#include <vector>

#include <symmem/device/config.hpp>

#include "bootstrap/launch/exit_notice.hpp"
#include "harness/shared.hpp"
#include "harness/system.hpp"

namespace symmem::testing {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kHasEnded = std::numeric_limits<int>::max();

}  // namespace

struct Rank::Job {
  int size;
  /// How often each rank has called meet(), or kHasEnded.
  std::array<std::atomic<int>, kMaxRanks> meetings;
  std::atomic<Clock::time_point> death;
};

int Rank::size() const noexcept {
  return job_->size;
}

void Rank::meet() const {
  const int meeting = ++job_->meetings[number_];
  wait_until([&] {
    return std::all_of(job_->meetings.begin(), job_->meetings.begin() + size(),
                       [&](const std::atomic<int>& theirs) { return theirs >= meeting; });
  });
}

void Rank::die() const {
  job_->death = Clock::now();
  job_->meetings[number_] = kHasEnded;
  while (true) std::raise(SIGKILL);
}

std::chrono::nanoseconds Rank::time_since_death() const {
  return Clock::now() - job_->death.load();
}

::testing::AssertionResult Rank::follows_death_promptly() const {
  const std::chrono::duration<double> delay = time_since_death();
  return ::testing::AssertionResult(delay < std::chrono::seconds(1))
         << delay.count() << " s have passed since the death";
}

void run_ranks(Hosting hosting, int size, const std::function<void(const Rank&)>& body,
               const ProcessOptions& options) {
  const Shared<Rank::Job> job;
  job->size = size;
  const auto run_rank = [&](int number) {
    run_reporting_exceptions([&](int) { body(Rank(*job, number)); }, number);
    job->meetings[number] = kHasEnded;
  };

  const std::string id = "test-" + std::to_string(::getpid()) + '-' +
                         std::to_string(Clock::now().time_since_epoch().count());
  const auto as_process = [&](int number) {
    ::setenv("SYMMEM_JOB", id.c_str(), 1);
    ::setenv("SYMMEM_RANK", std::to_string(number).c_str(), 1);
    ::setenv("SYMMEM_WORLD_SIZE", std::to_string(size).c_str(), 1);
    run_rank(number);
  };
  const auto as_threads = [&](int) {
    std::vector<std::jthread> threads;
    threads.reserve(size);
    for (int number = 0; number < size; ++number) {
      threads.emplace_back([&, number] {
        SCOPED_TRACE("rank " + std::to_string(number));
        run_rank(number);
      });
    }
  };
  if (hosting == Hosting::processes) {
    // As `symmem run` does.
    std::vector<detail::UniqueFd> obituaries;
    ProcessOptions launcher = options;
    launcher.on_death = [&](int number) { obituaries.push_back(detail::announce_end(id, number)); };
    run_processes(size, as_process, launcher);
  } else {
    run_processes(1, as_threads, options);
  }
}

int most_ranks() {
  return is_emulated() ? 12 : kMaxRanks;
}

ProcessOptions with_death_of(int rank) {
  return {.dies_by_signal = {{rank, SIGKILL}}};
}

}  // namespace symmem::testing
