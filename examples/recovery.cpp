// Survivors go on. Four ranks share out a sum in each of ten steps, and two of them are killed on
// the way. It starts its own ranks, since launchers end a whole job when one rank dies.
//   example_recovery

#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <string>

#include <symmem/symmem.hpp>

namespace {

constexpr int kRanks = 4;
constexpr int kSurvivors = 2;
constexpr int kSteps = 10;
constexpr int kItems = 100;

/// step * (1 + 2 + ... + kItems), with the items shared among whoever is in the group.
int compute(const symmem::Group& group, int step) {
  std::array sum = {0};
  for (int item = 1 + group.rank(); item <= kItems; item += group.size()) sum[0] += step * item;
  symmem::all_reduce(group, sum, sum);
  return sum[0];
}

int work() try {
  auto group = symmem::Group::from_environment();
  const int me = group.rank();
  std::array<int, kSteps> results = {};
  std::array step = {0};
  for (bool has_shrunk = false; step[0] < kSteps;) {
    try {
      // A call can succeed on some ranks and fail on others, so resume where the slowest was.
      if (has_shrunk) {
        std::array earliest = {0};
        symmem::all_reduce(group, step, earliest, symmem::ReduceOp::min);
        step = earliest;
        has_shrunk = false;
      }
      if ((me == 2 && step[0] == 3) || (me == 0 && step[0] == 6)) std::raise(SIGKILL);
      results[step[0]] = compute(group, step[0]);
      ++step[0];
    } catch (const symmem::Error& error) {
      if (error.code() != symmem::ErrorCode::peer_lost) throw;
      group = group.shrink();
      has_shrunk = true;
      std::printf("rank %d: %s; going on with %d ranks\n", me, error.what(), group.size());
    }
  }
  bool is_right = group.size() == kSurvivors;
  for (int at = 0; at < kSteps; ++at) is_right &= results[at] == at * kItems * (kItems + 1) / 2;
  std::printf("rank %d: %s\n", me, is_right ? "right" : "wrong");
  return is_right ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}

}  // namespace

int main() {
  ::setenv("SYMMEM_JOB", ("recovery-" + std::to_string(::getpid())).c_str(), 1);
  ::setenv("SYMMEM_WORLD_SIZE", std::to_string(kRanks).c_str(), 1);
  for (int rank = 0; rank < kRanks; ++rank) {
    ::setenv("SYMMEM_RANK", std::to_string(rank).c_str(), 1);
    if (::fork() == 0) return work();
  }
  int finished = 0;
  for (int status = 0; ::wait(&status) > 0;) finished += status == 0 ? 1 : 0;
  return finished == kSurvivors ? 0 : 1;
}
