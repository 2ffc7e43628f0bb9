#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <functional>
#include <limits>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "exec/cpu/cpu_machine.hpp"
#include "exec/cpu/grid.hpp"
#include "exec/cpu/thread_pool.hpp"
#include "exec/executor.hpp"
#include "exec/limits.hpp"
#include "exec/program.hpp"
#include "support/errors.hpp"
#include "support/float_mode.hpp"
#include "support/resources.hpp"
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

/// The first is torch's own for 16-bit types, so each thread gets the part that it wrote. Our own
/// threads must be woken.
constexpr std::size_t kLentGrainBytes = 64 * kKiB;
constexpr std::size_t kOwnGrainBytes = 1 * kMiB;

/// What a rank tells the others when the group forms.
struct Means {
  cpu_set_t cores;
  std::size_t grain_bytes;
  std::int64_t threads;
};

class CpuExecutor final : public Executor {
 public:
  CpuExecutor(Step& step, CpuThreads threads)
      : Executor(host_runtime()), kernels_(simd::select_level()), threads_(std::move(threads)) {
    const bool is_lent = static_cast<bool>(threads_.parallel_for);
    Means all{.cores = {},
              .grain_bytes = threads_.grain_bytes != 0 ? threads_.grain_bytes
                             : is_lent                 ? kLentGrainBytes
                                                       : kOwnGrainBytes,
              .threads = std::min(threads_.count, kMostCpuThreads)};
    shuns_crowding_ = is_lent && threads_.grain_bytes == 0;
    // Pools count the machine's CPUs. Threads beyond a quota would spend it on waiting for peers.
    if (shuns_crowding_) all.threads = std::min<std::int64_t>(all.threads, cpu_quota());
    if (::sched_getaffinity(0, sizeof(all.cores), &all.cores) != 0)
      std::memset(&all.cores, 0xFF, sizeof(all.cores));
    const std::vector<Message> everyones = step.gather({encode(all)});
    int cores_claimed = 0;
    for (const Message& message : everyones) {
      Means theirs{};
      decode(message.bytes, theirs);
      cores_claimed += CPU_COUNT(&theirs.cores);
      CPU_OR(&all.cores, &all.cores, &theirs.cores);
      all.grain_bytes = std::max(all.grain_bytes, theirs.grain_bytes);
      all.threads = std::min(all.threads, theirs.threads);
    }
    const auto ranks = static_cast<int>(everyones.size());
    const auto blocks = static_cast<int>(all.threads);
    const int cores = CPU_COUNT(&all.cores);
    geometry_ = {
        false, ranks, blocks,
        lay_out_lane(Device::host(), ranks, 1, CacheLineMailbox::half_bytes(ranks, kPayloadBytes),
                     kPayloadBytes, blocks)};
    geometry_.has_too_few_cores = cores < ranks;
    geometry_.grain_bytes = all.grain_bytes;
    // Ranks that share no core have been placed, and a pool may have bound this thread to one.
    if (cores_claimed > cores) cores_each_ = cores / ranks;
    // The rank that is waited for may need this very core.
    spins_ = geometry_.has_too_few_cores ? 0 : 2000;
    health_ = std::make_shared<device::detail::Health>();
    // Every rank's input and output pass through the cache.
    streaming_above_ = last_level_cache_bytes() / (2 * everyones.size());
    if (blocks > 1) start_threads(step);
  }

  std::optional<Algorithm> run(const Protocol& protocol, const Call& call, const Remote& remote,
                               int blocks, Stream) override {
    const simd::Stores cold_stores =
        call.bytes > streaming_above_ ? simd::Stores::streaming : simd::Stores::cached;
    if (blocks > 1) return run_grid(protocol, call, remote, blocks, cold_stores);
    const CpuMachine machine(kernels_, call, cold_stores);
    const DefaultFloatMode float_mode;
    if (!protocol.run_on_cpu(machine, call, remote)) return std::nullopt;
    return machine.has_fallen_back() ? call.common.algorithm : call.algorithm;
  }

  [[nodiscard]] int available_threads() const override {
    return may_use_threads() ? count_threads() : 0;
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

  void start_threads(Step& step) {
    if (!threads_.parallel_for) {
      pool_.emplace(geometry_.most_blocks);
      threads_.parallel_for = std::bind_front(&ThreadPool::parallel_for, &*pool_);
    }
    geometry_.cpu_threads = geometry_.most_blocks;
    for (const Message& message : step.gather({encode(count_threads())})) {
      int theirs = 0;
      decode(message.bytes, theirs);
      geometry_.cpu_threads = std::min(geometry_.cpu_threads, theirs);
    }
  }

  [[nodiscard]] int count_threads() const {
    const int threads = threads_.available ? threads_.available() : threads_.count;
    // A pool's idle threads spin, on the cores that the peers' threads are waiting for.
    if (shuns_crowding_ && threads > cores_each_) return 1;
    return std::clamp(threads, 1, geometry_.most_blocks);
  }

  /// The progress thread runs beside the caller, who needs the cores. OpenMP would also start a
  /// second pool for it.
  static bool may_use_threads() { return Yielder::current == nullptr; }

  [[gnu::noinline]] std::optional<Algorithm> run_grid(const Protocol& protocol, const Call& call,
                                                      const Remote& remote, int blocks,
                                                      simd::Stores cold_stores) const {
    return Grid(protocol, call, remote, blocks, kernels_, cold_stores,
                blocks > cores_each_ ? 0 : spins_)
        .run(may_use_threads() ? &threads_ : nullptr);
  }

  const simd::Kernels& kernels_;
  CpuThreads threads_;
  std::optional<ThreadPool> pool_;
  int cores_each_ = std::numeric_limits<int>::max();
  bool shuns_crowding_ = false;
  std::size_t streaming_above_ = 0;
  std::mutex mutex_;
  std::vector<Channel> busy_channels_;
};

}  // namespace

std::unique_ptr<Executor> make_cpu_executor(Step& step, const CpuThreads& threads) {
  return std::make_unique<CpuExecutor>(step, threads);
}

}  // namespace symmem::detail
