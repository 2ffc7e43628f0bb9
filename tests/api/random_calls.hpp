#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <random>
#include <vector>

#include <symmem/symmem.hpp>

#include "operations/routed/selftest.hpp"

namespace symmem::testing {

/// One rank's calls. Each takes its input from a table of whole numbers, which sum exactly, and its
/// output goes to a log in stream order: nothing waits for a call until the log is full.
class RandomCalls {
 public:
  /// Collective, with the same values on every rank. `largest_block` is in elements, at least 9001.
  RandomCalls(selftest::RankContext& context, std::uint64_t seed, std::size_t largest_block);

  void make_one();
  /// Synchronises, then check_log().
  void check();
  /// Checks the output of every call that has returned. On the host it works after a failure.
  void check_log();

 private:
  /// The same on every rank.
  std::size_t draw(std::size_t bound) { return random_() % bound; }
  /// Fills the input, calls, logs the output and spoils both at once.
  template <class Call>
  void around(std::size_t given, const Buffer<float>& output, Call call);
  void expect(const std::vector<float>& table, std::size_t first);
  void call_routed(const selftest::RoutedOperation& operation);
  void call_ring();
  void call_with_counts();
  void call_norm();

  selftest::RankContext& context_;
  const Group& group_;
  std::size_t rank_;
  std::size_t ranks_;
  std::size_t largest_block_;
  std::size_t room_;
  std::mt19937_64 random_;
  std::vector<std::vector<float>> tables_;
  std::vector<float> sums_;
  Buffer<float> table_;
  Buffer<float> normed_;
  /// Symmetric, then ordinary.
  std::array<Buffer<float>, 2> inputs_;
  std::array<Buffer<float>, 2> outputs_;

  Buffer<float> log_;
  std::vector<float> expected_;
  int unchecked_ = 0;

  // Of the current call.
  std::size_t count_ = 0;
  std::size_t start_ = 0;
  Buffer<float> input_;
  Buffer<float> output_;
  Options options_;
};

}  // namespace symmem::testing
