#include <algorithm>
#include <bit>
#include <map>
#include <memory>
#include <string>
#include <type_traits>
#include <vector>

#include "exec/cuda/kernel_abi.hpp"
#include "exec/cuda/kernel_set.hpp"
#include "exec/cuda/pinned_health.hpp"
#include "exec/executor.hpp"
#include "protocol/fifos.hpp"
#include "protocol/ll_mailbox.hpp"
#include "protocol/operations.hpp"
#include "runtime/cuda/driver.hpp"
#include "support/arithmetic.hpp"
#include "support/rounding.hpp"
#include "support/wire.hpp"

namespace symmem::detail {
namespace {

/// More do not fill NVLink better, and take SMs from the caller's compute.
constexpr int kMostBlocksBetweenGpus = 32;

/// Blocks wait for their peers, so all must be resident at once. A block needs at most one SM.
/// Gives the number of GPUs.
std::size_t agree_on_blocks(Step& step, const cu::Gpu& gpu, int lanes, Geometry& geometry) {
  const std::vector<Message> everyones =
      step.gather({encode(gpu.uuid(), gpu.attribute(cu::kAttributeMultiprocessors))});
  std::map<std::string, int> ranks_by_gpu;
  for (const Message& message : everyones) ++ranks_by_gpu[message.bytes];
  int most = kMostBlocks;
  int half = kMostBlocks;
  int sharers = 1;
  for (const auto& [description, ranks] : ranks_by_gpu) {
    cu::Uuid uuid{};
    int multiprocessors = 0;
    decode(description, uuid, multiprocessors);
    most = std::clamp(multiprocessors / (ranks * lanes), 1, most);
    half = std::min(half, (multiprocessors - kMostFifos) / (2 * ranks * lanes));
    sharers = std::max(sharers, ranks);
  }
  geometry.most_blocks = ranks_by_gpu.size() > 1 ? std::min(most, kMostBlocksBetweenGpus) : most;
  // Ranks may start messages and another group's call in any order, so those must fit too.
  geometry.most_local_blocks = std::max(geometry.most_blocks, half);
  // Two kernels of each rank's requests may wait beside the other ranks' collectives. The last rank
  // then still finds an SM, on which its blocks run in turn.
  geometry.most_request_blocks = std::max((most - 1) / (2 * sharers), 1);
  return ranks_by_gpu.size();
}

class CudaExecutor final : public Executor {
 public:
  CudaExecutor(Step& step, int ranks, Device device, int lanes)
      : Executor(Runtime::of(device)), gpu_(cu::Gpu::get(device.index())) {
    const cu::ContextScope scope(gpu_);
    kernels_ = &KernelSet::of(gpu_);
    health_ = make_pinned_health();
    queued_ = std::make_shared<QueuedWork>(gpu_);
    spins_ = 256;
    geometry_.on_gpu = true;
    geometry_.world_size = ranks;
    const std::size_t gpus = agree_on_blocks(step, gpu_, lanes, geometry_);
    const std::size_t payload = std::max(std::bit_floor(2 * kMiB / std::max(ranks, 2)), 64 * kKiB);
    geometry_.layout = lay_out_lane(device, ranks, geometry_.most_local_blocks,
                                    LLMailbox::half_bytes(ranks, payload), payload);
    geometry_.layout.has_links = gpus > 1;
    const auto has_clusters = [](const Message& message) { return message.bytes == encode(true); };
    if (std::ranges::all_of(step.gather({encode(kernels_->has_sm90_launches())}), has_clusters)) {
      geometry_.most_row_parts = kMostRowParts;
    }
  }

  std::optional<Algorithm> run(const Protocol& protocol, const Call& call, const Remote& remote,
                               int blocks, Stream stream) override {
    KernelArguments arguments{call, {}, {}, {}};
    // The kernels know only scalars.
    arguments.call.type = scalar_type(call.type);
    arguments.call.op = scalar_operator(call.type, call.op);
    for (int rank = 0; rank < call.world_size; ++rank) {
      arguments.lanes[rank] = remote.lanes[rank];
      arguments.inputs[rank] = remote.inputs[rank];
      arguments.outputs[rank] = remote.outputs[rank];
    }
    Kernel kernel = kernels_->protocol(protocol, arguments.call);
    if (call.workers == 0) arguments.call.workers = kernel.threads;
    // Two bulk blocks of half the size fit on an SM, as clusters need them to, only without
    // listeners.
    const int listeners =
        protocol.threads == kBulkThreads && call.part_shift != 0 ? 0 : kListenerThreads;
    kernel.threads = std::min(kernel.threads, arguments.call.workers + listeners);
    kernel.blocks_per_cluster = 1 << call.part_shift;
    // Messages keep an order of their own.
    const bool takes_turn = scope_of(call.operation) != Scope::pair;
    launch(takes_turn ? QueuedWork::Key{call.lane, 0} : QueuedWork::Key{gpu_.identify(stream), -1},
           kernel, blocks, stream, arguments);
    return call.algorithm;
  }

  /// Barriers on one channel are ordered. Signals and waits must not be: a wait may be enqueued
  /// before the signal that the peer needs in order to answer it.
  bool run(const PadCall& call, Stream stream) override {
    const QueuedWork::Key sequence = call.operation == Operation::window_barrier
                                         ? QueuedWork::Key{call.signals.pads, call.channel}
                                         : QueuedWork::Key{gpu_.identify(stream), -1};
    launch(sequence, kernels_->pad_operation(), 1, stream, call);
    return true;
  }

  void count_rejection(const LaneHeader* lane, std::uint32_t* counter, Stream stream) override {
    const int sequence = counter == &lane->messages_rejected ? kMessageSequence : 0;
    launch({lane, sequence}, kernels_->count_rejection(), 1, stream, counter);
  }

 private:
  template <class Argument>
  void launch(QueuedWork::Key sequence, Kernel kernel, int blocks, Stream stream,
              Argument& argument) {
    void* pointer = const_cast<std::remove_const_t<Argument>*>(&argument);
    const cu::ContextScope scope(gpu_);
    queued_->follow(sequence, stream);
    cu::LaunchAttribute attributes[2];
    unsigned attribute_count = 0;
    // Outside a graph, the event after each kernel would keep the next from starting early anyway.
    if (gpu_.capture_of(stream) != 0) {
      attributes[attribute_count++] = {cu::kLaunchProgrammaticSerialization, {1}};
    }
    if (kernel.blocks_per_cluster > 1) {
      attributes[attribute_count++] = {cu::kLaunchClusterSize, {kernel.blocks_per_cluster, 1, 1}};
    }
    const cu::LaunchConfig config{
        .grid = {static_cast<unsigned>(blocks), 1, 1},
        .block = {static_cast<unsigned>(kernel.threads), 1, 1},
        .shared_bytes = 0,
        .stream = stream,
        .attributes = attributes,
        .attribute_count = kernels_->has_sm90_launches() ? attribute_count : 0};
    SYMMEM_CU(cuLaunchKernelEx, &config, kernel.function, &pointer, nullptr);
    queued_->mark(sequence, stream);
  }

  const cu::Gpu& gpu_;
  const KernelSet* kernels_ = nullptr;
};

}  // namespace

std::unique_ptr<Executor> make_gpu_executor(Step& step, int ranks, Device device, int lanes) {
  return std::make_unique<CudaExecutor>(step, ranks, device, lanes);
}

}  // namespace symmem::detail
