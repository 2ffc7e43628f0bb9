#pragma once

#include <gtest/gtest.h>

#include <chrono>
#include <functional>
#include <map>
#include <vector>

namespace symmem::testing {

using RankBody = std::function<void(int rank)>;

struct ProcessOptions {
  /// Ranks that are still running after this long print their stacks, are killed, and fail.
  std::chrono::milliseconds watchdog = std::chrono::seconds(60);
  /// By rank, the signal that must end it. Every other rank must return, or exit with status 0.
  std::map<int, int> dies_by_signal = {};
  /// Called in the parent with each rank that a signal has ended.
  std::function<void(int rank)> on_death = {};
};

/// Forks `count` processes that each run `body`, and waits for them all. Their failures, skips and
/// uncaught exceptions become the current test's, whichever of their threads they came from.
void run_processes(int count, const RankBody& body, const ProcessOptions& options = {});

/// The same, but returns the failures and skips and leaves the current test alone.
std::vector<::testing::TestPartResult> collect_from_processes(int count, const RankBody& body,
                                                              const ProcessOptions& options = {});

/// Runs `body`, and turns an exception that escapes it into a test failure.
void run_reporting_exceptions(const RankBody& body, int rank);

}  // namespace symmem::testing
