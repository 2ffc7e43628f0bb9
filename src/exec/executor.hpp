#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include <symmem/cpu_threads.hpp>
#include <symmem/device/watch.hpp>
#include <symmem/types.hpp>

#include "bootstrap/team.hpp"
#include "exec/thresholds.hpp"
#include "protocol/call.hpp"
#include "protocol/pad_operation.hpp"
#include "runtime/queued_work.hpp"

namespace symmem::detail {

/// What planning needs to know about a group's machine. The same on every rank.
struct Geometry {
  bool on_gpu;
  int world_size;
  /// The most blocks of one call that are sure to be resident together with its peers'.
  int most_blocks;
  LaneLayout layout;
  /// The most blocks that can share a row of a norm.
  int most_row_parts = 1;
  bool has_too_few_cores = false;
  Thresholds thresholds = {};
  /// On the CPU, the threads that every rank has at present: up to `most_blocks`.
  int cpu_threads = 1;
  /// The most work that is left to one of those.
  std::size_t grain_bytes = 1;
  /// See for_local_work().
  int most_local_blocks = 1;
  /// On a GPU, of a kernel that moves the messages of requests.
  int most_request_blocks = 1;
  /// What a link carries in the time of one crossing.
  std::size_t crossing_bytes = crossing_bytes_at(Site::separate_gpus);
};

/// With a lane's address, the QueuedWork::Key of its messages. Its collectives have 0.
inline constexpr int kMessageSequence = 1;

/// Lays out a lane whose mailbox halves have that size.
LaneLayout lay_out_lane(Device device, int world_size, int most_blocks,
                        std::size_t mailbox_half_bytes, std::size_t payload_bytes,
                        int cpu_threads = 1);

/// Runs the protocols for one rank of one group: at once on the CPU, in stream order on a GPU.
class Executor {
 public:
  /// Collective.
  static std::unique_ptr<Executor> make(Step& step, int ranks, Device device, int lanes,
                                        const CpuThreads& threads);

  virtual ~Executor() = default;

  /// The algorithm that ran, or that was planned if the call is queued. Nothing if it has already
  /// failed; the Health then says why.
  [[nodiscard]] virtual std::optional<Algorithm> run(const Protocol& protocol, const Call& call,
                                                     const Remote& remote, int blocks,
                                                     Stream stream) = 0;
  /// False if it has already failed.
  [[nodiscard]] virtual bool run(const PadCall& call, Stream stream) = 0;
  /// Takes the rejected call's place in the lane's order.
  virtual void count_rejection(const LaneHeader* lane, std::uint32_t* counter, Stream stream) = 0;
  /// The threads that this rank has for a call now; 0 if the calling thread cannot tell.
  [[nodiscard]] virtual int available_threads() const { return 1; }
  /// The Runtime's, counted among the queued calls.
  void copy(const std::byte* source, std::byte* destination, std::size_t bytes, Stream stream);
  void write_value(std::uint32_t* word, std::uint32_t value, Stream stream);

  /// Before the first call. Sizes that would choose packets where the CommonPlan does not are
  /// lowered.
  void adopt(Site site, const Thresholds& thresholds) noexcept;

  [[nodiscard]] const Runtime& runtime() const noexcept { return runtime_; }
  [[nodiscard]] const Geometry& geometry() const noexcept { return geometry_; }
  [[nodiscard]] device::detail::Health& health() const noexcept { return *health_; }
  /// Polls before a wait starts to look at the clock.
  [[nodiscard]] std::uint32_t spins() const noexcept { return spins_; }
  /// The calls that have been enqueued; null if calls run at once.
  [[nodiscard]] const std::shared_ptr<QueuedWork>& queued() const noexcept { return queued_; }

 protected:
  explicit Executor(const Runtime& runtime) noexcept : runtime_(runtime) {}

  const Runtime& runtime_;
  Geometry geometry_ = {};
  std::shared_ptr<device::detail::Health> health_;
  std::uint32_t spins_ = 0;
  std::shared_ptr<QueuedWork> queued_;
};

std::unique_ptr<Executor> make_cpu_executor(Step& step, const CpuThreads& threads);
/// Defined by the vendor's folder that the build takes.
std::unique_ptr<Executor> make_gpu_executor(Step& step, int ranks, Device device, int lanes);

}  // namespace symmem::detail
