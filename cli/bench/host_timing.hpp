#pragma once

#include <algorithm>
#include <chrono>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

// The rules for timing a collective on the CPU. `symmem bench` and the MPI program that it is
// compared with both include this file, so that neither can be measured more kindly.
namespace symmem::bench {

/// What the timing loop needs from the ranks; `slowest` is the maximum over all of them.
template <class T>
concept TimedRanks = requires(const T& ranks, double seconds) {
  ranks.barrier();
  { ranks.slowest(seconds) } -> std::same_as<double>;
};

struct Timing {
  double seconds_per_call = 0;
  std::size_t calls_per_batch = 0;
  std::size_t batches = 0;
};

inline double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

/// Writes all of `input`, as the code before a real collective does. Unchanged input would stay in
/// its readers' caches, and hide the cost of moving it between cores.
inline void rewrite(std::span<std::byte> input, std::size_t call) {
  // Repeated, these bytes are normal numbers in every floating type: no slow subnormals.
  const auto byte = static_cast<std::uint8_t>(0x30 + call % 16);
  const std::uint32_t word = byte * 0x01010101U;
  // Not memset, whose string instructions treat the cache differently from a program's stores.
  std::size_t at = 0;
  for (; at + sizeof(word) <= input.size(); at += sizeof(word)) {
    std::memcpy(input.data() + at, &word, sizeof(word));
  }
  for (; at < input.size(); ++at) input[at] = std::byte{byte};
}

/// The median over batches of the slowest rank's time to rewrite `input` and make one `call`.
/// Every count derives from slowest(), so that all ranks make the same calls.
template <TimedRanks Ranks, std::invocable Call>
Timing time_on_host(const Ranks& ranks, std::span<std::byte> input, const Call& call) {
  constexpr double kWarmUpSeconds = 0.002;
  constexpr double kBatchSeconds = 0.01;
  constexpr double kTotalSeconds = 0.15;
  constexpr std::size_t kFewestBatches = 5;

  std::size_t calls_made = 0;
  const auto time_batch = [&](std::size_t calls) {
    ranks.barrier();
    const auto start = std::chrono::steady_clock::now();
    for (std::size_t left = calls; left > 0; --left) {
      rewrite(input, calls_made++);
      call();
    }
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    return ranks.slowest(elapsed.count());
  };
  // The better of two, so that neither page faults nor one preemption decide the batch size.
  const auto warm_up = [&](std::size_t calls) {
    const double first = time_batch(calls);
    return std::min(first, time_batch(calls));
  };

  std::size_t warm_up_calls = 1;
  double warm_up_seconds = warm_up(warm_up_calls);
  while (warm_up_seconds < kWarmUpSeconds) {
    warm_up_calls *= 4;
    warm_up_seconds = warm_up(warm_up_calls);
  }
  const double estimate = warm_up_seconds / static_cast<double>(warm_up_calls);
  const double calls_that_fit = std::max(1.0, kBatchSeconds / estimate);
  const auto calls = static_cast<std::size_t>(calls_that_fit);
  const auto batches = std::max(
      kFewestBatches, static_cast<std::size_t>(kTotalSeconds / (calls_that_fit * estimate)));

  std::vector<double> seconds(batches);
  for (double& each : seconds) each = time_batch(calls) / static_cast<double>(calls);
  return {median(seconds), calls, batches};
}

}  // namespace symmem::bench
