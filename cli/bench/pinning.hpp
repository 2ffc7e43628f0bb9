#pragma once

#include <sched.h>

#include <algorithm>
#include <cstddef>
#include <fstream>
#include <map>
#include <string>
#include <utility>
#include <vector>

// Where ranks run while they are timed. Shared with the MPI program, like host_timing.hpp.
namespace symmem::bench {

/// The lowest-numbered CPU on the same physical core; `cpu` itself if the system does not say.
inline int core_of(int cpu) {
  std::ifstream siblings("/sys/devices/system/cpu/cpu" + std::to_string(cpu) +
                         "/topology/thread_siblings_list");
  int first = 0;
  return siblings >> first ? first : cpu;
}

/// The CPUs that this thread may use: one of each core, then the cores' further hardware threads.
inline std::vector<int> allowed_cpus() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0) return {};
  std::map<int, int> seen_on_core;
  std::vector<std::pair<int, int>> order;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &allowed)) order.emplace_back(seen_on_core[core_of(cpu)]++, cpu);
  }
  std::sort(order.begin(), order.end());
  std::vector<int> cpus;
  cpus.reserve(order.size());
  for (const auto& [hardware_thread, cpu] : order) cpus.push_back(cpu);
  return cpus;
}

/// Gives the calling thread `threads` CPUs of its own, if there are that many for every rank.
inline void pin_rank(int rank, int ranks, int threads = 1) {
  const std::vector<int> cpus = allowed_cpus();
  if (std::cmp_less(cpus.size(), ranks * threads)) return;
  cpu_set_t own;
  CPU_ZERO(&own);
  for (int index = rank * threads; index < (rank + 1) * threads; ++index)
    CPU_SET(cpus[index], &own);
  // A refusal leaves the rank where it was, which only makes the timing noisier.
  sched_setaffinity(0, sizeof(own), &own);
}

}  // namespace symmem::bench
