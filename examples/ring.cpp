// An all-gather around a ring, from put and signal. The same calls block on the host and are
// enqueued on a GPU.
//   symmem run -n 4 -- example_ring [cuda]

#include <algorithm>
#include <cstddef>
#include <cstdio>
#include <exception>
#include <numeric>
#include <string_view>
#include <vector>

#include <symmem/symmem.hpp>

int main(int argc, char** argv) try {
  constexpr std::size_t kShard = 1000;
  symmem::GroupOptions options;
  if (argc > 1 && std::string_view(argv[1]) == "cuda") {
    options.device =
        symmem::Device::cuda(symmem::local_rank() % std::max(symmem::device_count(), 1));
  }
  const auto group = symmem::Group::from_environment(options);
  const int rank = group.rank();
  const int ranks = group.size();
  const auto window = group.rendezvous(group.allocate<int>(ranks * kShard));
  const auto shard_of = [&](int owner) { return window.slice(owner * kShard, kShard); };

  std::vector<int> own(kShard);
  std::iota(own.begin(), own.end(), rank * kShard);
  symmem::copy(group, own, shard_of(rank).local());

  // Each step passes on the shard that the step before brought. No place is written twice, so a
  // sender never has to ask whether its receiver is ready.
  const int next = (rank + 1) % ranks;
  const int previous = (rank + ranks - 1) % ranks;
  for (int step = 0; step < ranks - 1; ++step) {
    const auto shard = shard_of((rank + ranks - step) % ranks);
    shard.put(next, shard.local());
    window.signal(next);
    window.wait(previous);
  }

  std::vector<int> gathered(window.size());
  symmem::copy(group, window.local(), gathered);
  group.synchronize();

  std::vector<int> expected(window.size());
  std::iota(expected.begin(), expected.end(), 0);
  std::printf("rank %d: %s\n", rank, gathered == expected ? "right" : "wrong");
  return gathered == expected ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
