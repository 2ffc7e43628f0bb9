// Allocate, rendezvous, write to a peer, and all-reduce.
//   symmem run -n 4 -- example_first

#include <algorithm>
#include <cstdio>
#include <exception>

#include <symmem/symmem.hpp>

int main() try {
  const auto group = symmem::Group::from_environment();
  const int next = (group.rank() + 1) % group.size();
  const int previous = (group.rank() + group.size() - 1) % group.size();

  const auto buffer = group.allocate<float>(1024);  // Local.
  std::ranges::fill(buffer, 1.0F);
  const auto window = group.rendezvous(buffer);  // Collective, once.

  window.peer(next)[0] = 42;
  window.signal(next);
  window.wait(previous);  // From here on, the previous rank's write is visible.

  symmem::all_reduce(group, buffer, buffer);
  std::printf("rank %d has %g and %g\n", group.rank(), buffer[0], buffer[1]);
  const auto ranks = static_cast<float>(group.size());
  return buffer[0] == 42 * ranks && buffer[1] == ranks ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
