// The CPU time that it takes to enqueue an all-reduce between GPUs on two hosts, beside one grouped
// ncclSend and ncclRecv. Start it as two ranks, one on each host.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <vector>

#include <symmem/symmem.hpp>

#include "backend/nccl/nccl_api.hpp"
#include "runtime/cuda/gpu.hpp"

int main() {
  using namespace symmem;
  namespace nccl = detail::nccl;
  const Group group =
      Group::from_environment({.device = Device::cuda(local_rank() % device_count())});
  const detail::cu::Gpu& gpu = detail::cu::Gpu::get(group.device().index());
  const detail::Runtime& runtime = detail::Runtime::of(group.device());
  const auto stream = runtime.make_stream();
  const Options options{.stream = stream.get()};
  const Buffer<float> values = group.allocate<float>(1 << 16, options.stream);

  nccl::UniqueId id{};
  nccl::Comm comm = nullptr;
  nccl::Config config{.blocking = 1};
  const detail::cu::ContextScope scope(gpu);
  SYMMEM_NCCL(ncclGetUniqueId, &id);
  runtime.copy(&id, values.data(), sizeof(id), stream.get());
  runtime.synchronize(stream.get());
  broadcast(group, values, 0, options);
  group.synchronize(options.stream);
  runtime.copy(values.data(), &id, sizeof(id), stream.get());
  runtime.synchronize(stream.get());
  SYMMEM_NCCL(ncclCommInitRankConfig, &comm, group.size(), id, group.rank(), &config);

  const auto sum = [&](std::size_t count) {
    const ArrayRef part(values.data(), count, DataType::float32);
    return [&, part] { all_reduce(group, part, part, ReduceOp::sum, options); };
  };
  const auto exchange = [&] {
    const int peer = 1 - group.rank();
    SYMMEM_NCCL(ncclGroupStart);
    SYMMEM_NCCL(ncclSend, values.data(), 8, nccl::kUint8, peer, comm, options.stream);
    SYMMEM_NCCL(ncclRecv, values.data() + 64, 8, nccl::kUint8, peer, comm, options.stream);
    SYMMEM_NCCL(ncclGroupEnd);
  };
  const std::pair<const char*, std::function<void()>> calls[] = {
      {"ncclSend and ncclRecv", exchange},
      {"all_reduce of 8 B", sum(2)},
      {"all_reduce of 256 KiB", sum(1 << 16)}};
  constexpr int kRounds = 9;
  constexpr int kCalls = 8;
  std::vector<std::vector<double>> samples(std::size(calls));
  for (int round = 0; round < kRounds; ++round) {
    for (std::size_t index = 0; index < std::size(calls); ++index) {
      const auto start = std::chrono::steady_clock::now();
      for (int call = 0; call < kCalls; ++call) calls[index].second();
      const std::chrono::duration<double, std::micro> time =
          std::chrono::steady_clock::now() - start;
      samples[index].push_back(time.count() / kCalls);
      group.synchronize(options.stream);
    }
  }
  for (std::size_t index = 0; index < std::size(calls) && group.rank() == 0; ++index) {
    std::ranges::sort(samples[index]);
    std::printf("%-24s %8.1f us\n", calls[index].first, samples[index][kRounds / 2]);
  }
  nccl::api().ncclCommDestroy(comm);
}
