#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "exec/cpu/cpu_machine.hpp"
#include "exec/executor.hpp"
#include "exec/program.hpp"
#include "support/errors.hpp"
#include "support/float_mode.hpp"
#include "support/rounding.hpp"
#include "support/wire.hpp"

namespace symmem::detail {
namespace {

constexpr std::size_t kPayloadBytes = 64 * kKiB;

std::size_t last_level_cache_bytes() {
  const long bytes = ::sysconf(_SC_LEVEL3_CACHE_SIZE);
  // Some processors report the sum over their dies, of which a core reaches one.
  constexpr std::size_t kUsual = 32 * kMiB;
  return bytes > 0 ? std::min(static_cast<std::size_t>(bytes), kUsual) : kUsual;
}

class CpuExecutor final : public Executor {
 public:
  explicit CpuExecutor(Step& step) : Executor(host_runtime()), kernels_(simd::select_level()) {
    cpu_set_t cores;
    if (::sched_getaffinity(0, sizeof(cores), &cores) != 0)
      std::memset(&cores, 0xFF, sizeof(cores));
    const std::vector<Message> everyones = step.gather({encode(cores)});
    for (const Message& message : everyones) {
      cpu_set_t theirs;
      decode(message.bytes, theirs);
      CPU_OR(&cores, &cores, &theirs);
    }
    const auto ranks = static_cast<int>(everyones.size());
    geometry_ = {false, ranks, 1,
                 lay_out_lane(Device::host(), ranks, 1,
                              CacheLineMailbox::half_bytes(ranks, kPayloadBytes), kPayloadBytes)};
    geometry_.has_too_few_cores = CPU_COUNT(&cores) < ranks;
    // The rank that is waited for may need this very core.
    spins_ = geometry_.has_too_few_cores ? 0 : 2000;
    health_ = std::make_shared<device::detail::Health>();
    // Every rank's input and output pass through the cache.
    streaming_above_ = last_level_cache_bytes() / (2 * everyones.size());
  }

  std::optional<Algorithm> run(const Protocol& protocol, const Call& call, const Remote& remote,
                               int, Stream) override {
    const simd::Stores cold_stores =
        call.bytes > streaming_above_ ? simd::Stores::streaming : simd::Stores::cached;
    const CpuMachine machine(kernels_, call, cold_stores);
    const DefaultFloatMode float_mode;
    if (!protocol.run_on_cpu(machine, call, remote)) return std::nullopt;
    return machine.has_fallen_back() ? call.common.algorithm : call.algorithm;
  }

  bool run(const PadCall& call, Stream) override {
    if (call.operation != Operation::window_barrier) {
      return run_pad_operation(CpuWaiter(call.signals.watch), call);
    }
    const Channel channel{call.signals.pads, call.channel};
    std::unique_lock lock(mutex_);
    if (std::ranges::find(busy_channels_, channel) != busy_channels_.end()) {
      reject("another thread is in a barrier on channel ", call.channel,
             " of this window; give each thread a channel of its own");
    }
    busy_channels_.push_back(channel);
    lock.unlock();
    const bool ok = run_pad_operation(CpuWaiter(call.signals.watch), call);
    lock.lock();
    std::erase(busy_channels_, channel);
    return ok;
  }

  void count_rejection(const LaneHeader*, std::uint32_t* counter, Stream) override {
    device::ThisBlock{}.add_relaxed(counter, 1);
  }

 private:
  using Channel = std::pair<const void*, int>;

  const simd::Kernels& kernels_;
  std::size_t streaming_above_ = 0;
  std::mutex mutex_;
  std::vector<Channel> busy_channels_;
};

}  // namespace

std::unique_ptr<Executor> make_cpu_executor(Step& step) {
  return std::make_unique<CpuExecutor>(step);
}

}  // namespace symmem::detail
