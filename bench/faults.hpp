#pragma once

// One rank's part in a fault of compare_faults.py, whatever the library. After one good all-reduce,
// all ranks sum kCount ones, except that rank 1 does as the fault says.

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <string_view>
#include <vector>

namespace symmem::bench {

/// `sum(values)` is the library's all-reduce in place, and throws if that reports an error. Prints
/// "outcome RANK right", "wrong" or "error TEXT".
template <class Sum>
void play_fault(std::string_view fault, int rank, int ranks, Sum sum) {
  constexpr std::size_t kCount = 1000;
  const auto add_ones = [&](auto one, std::size_t count) {
    std::vector values(count, one);
    sum(values);
    return std::ranges::count(values, one * ranks) == std::ssize(values) ? "right" : "wrong";
  };
  add_ones(1.0F, kCount);
  std::printf("started %d\n", rank);
  std::fflush(stdout);

  if (rank != 1) fault = "none";
  if (fault == "dead") std::raise(SIGKILL);
  while (fault == "absent") ::pause();
  try {
    std::printf("outcome %d %s\n", rank,
                fault == "type" ? add_ones(std::int32_t{1}, kCount)
                                : add_ones(1.0F, fault == "count" ? kCount / 2 : kCount));
  } catch (const std::exception& error) {
    std::printf("outcome %d error %s\n", rank, error.what());
  }
  std::fflush(stdout);
  // An exit would be a second fault. The script ends the job.
  while (true) ::pause();
}

}  // namespace symmem::bench
