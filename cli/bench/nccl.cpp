#include "cli/bench/nccl.hpp"

#include <algorithm>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <functional>
#include <optional>
#include <string_view>

#include <symmem/symmem.hpp>

#include "backend/nccl/nccl_api.hpp"
#include "cli/bench/graph_timer.hpp"
#include "cli/bench/printer.hpp"
#include "cli/bench/shard_workload.hpp"
#include "cli/status.hpp"
#include "runtime/cuda/gpu.hpp"

namespace symmem::cli {
namespace {

namespace nccl = detail::nccl;
using nccl::kFloat32;
using nccl::kSum;

/// What NCCL is called with.
struct NcclCall {
  const std::byte* from;
  std::byte* to;
  /// Of the smaller operand.
  std::size_t count;
  nccl::Comm comm;
  Stream stream;
  int rank;
  int ranks;

  void send_and_receive(std::size_t at, std::size_t bytes, int receiver, int sender) const {
    SYMMEM_NCCL(ncclSend, from + at, bytes, nccl::kUint8, receiver, comm, stream);
    SYMMEM_NCCL(ncclRecv, to + at, bytes, nccl::kUint8, sender, comm, stream);
  }
};

void in_a_group(const std::function<void()>& calls) {
  nccl::check(nccl::api().ncclGroupStart(), "ncclGroupStart");
  calls();
  nccl::check(nccl::api().ncclGroupEnd(), "ncclGroupEnd");
}

struct NcclOperation {
  std::string_view name;
  std::string_view function;
  void (*enqueue)(const NcclCall& c);
};

// clang-format off
constexpr NcclOperation kNcclOperations[] = {
  {"all_reduce", "ncclAllReduce", [](const NcclCall& c) {
     SYMMEM_NCCL(ncclAllReduce, c.from, c.to, c.count, kFloat32, kSum, c.comm, c.stream); }},
  {"all_gather", "ncclAllGather", [](const NcclCall& c) {
     SYMMEM_NCCL(ncclAllGather, c.from, c.to, c.count, kFloat32, c.comm, c.stream); }},
  {"reduce_scatter", "ncclReduceScatter", [](const NcclCall& c) {
     SYMMEM_NCCL(ncclReduceScatter, c.from, c.to, c.count, kFloat32, kSum, c.comm, c.stream); }},
  {"broadcast", "ncclBroadcast", [](const NcclCall& c) {
     SYMMEM_NCCL(ncclBroadcast, c.from, c.to, c.count, kFloat32, kRootRank, c.comm, c.stream); }},
  {"reduce", "ncclReduce", [](const NcclCall& c) {
     SYMMEM_NCCL(ncclReduce, c.from, c.to, c.count, kFloat32, kSum, kRootRank, c.comm, c.stream); }},
  {"all_to_all", "ncclSend", [](const NcclCall& c) { in_a_group([&] {
     const std::size_t bytes = c.count * sizeof(float) / c.ranks;
     for (int peer = 0; peer < c.ranks; ++peer) c.send_and_receive(peer * bytes, bytes, peer, peer);
   }); }},
  {"send_receive", "ncclSend", [](const NcclCall& c) { in_a_group([&] {
     c.send_and_receive(0, c.count * sizeof(float), (c.rank + 1) % c.ranks,
                        (c.rank + c.ranks - 1) % c.ranks);
   }); }},
};
// clang-format on

/// Null if NCCL has none.
const NcclOperation* counterpart_of(const Operation& operation) {
  const auto* found = std::ranges::find(kNcclOperations, operation.name, &NcclOperation::name);
  return found != std::end(kNcclOperations) ? found : nullptr;
}

/// One rank's communicator and two windows. They are never released: NCCL would wait for the
/// captured graphs, which outlive them.
class NcclRank {
 public:
  /// Collective. Needs the rank's CUDA context to be current.
  NcclRank(const Group& on_host, std::size_t capacity, NcclWindows windows)
      : rank_(on_host.rank()), size_(on_host.size()) {
    nccl::UniqueId id{};
    if (on_host.rank() == 0) SYMMEM_NCCL(ncclGetUniqueId, &id);
    broadcast(on_host, ArrayRef(id.bytes, sizeof(id.bytes), DataType::uint8), 0);
    // A non-blocking communicator would launch from a thread of its own.
    nccl::Config config = {.blocking = 1};
    SYMMEM_NCCL(ncclCommInitRankConfig, &comm_, on_host.size(), id, on_host.rank(), &config);
    input_ = make_window(capacity, windows);
    output_ = make_window(capacity, windows);
  }

  [[nodiscard]] std::byte* input() const { return input_; }
  [[nodiscard]] std::byte* output() const { return output_; }

  [[nodiscard]] NcclCall call_with(const Operands& with) const {
    return {static_cast<const std::byte*>(with.input.data),
            static_cast<std::byte*>(with.output.data),
            std::min(with.input.count, with.output.count),
            comm_,
            with.options.stream,
            rank_,
            size_};
  }

 private:
  static constexpr std::size_t kGranularity = std::size_t{2} << 20;

  [[nodiscard]] std::byte* make_window(std::size_t capacity, NcclWindows windows) const {
    const std::size_t bytes = (capacity + kGranularity - 1) / kGranularity * kGranularity;
    void* memory = nullptr;
    SYMMEM_NCCL(ncclMemAlloc, &memory, bytes);
    nccl::WindowHandle window = nullptr;
    SYMMEM_NCCL(ncclCommWindowRegister, comm_, memory, bytes, &window, nccl::kWindowSymmetric);
    if (window == nullptr && windows == NcclWindows::required) {
      detail::fail(ErrorCode::unavailable, "NCCL offers no symmetric memory for these GPUs; ",
                   "NCCL_DEBUG=INFO says why");
    }
    return static_cast<std::byte*>(memory);
  }

  int rank_;
  int size_;
  nccl::Comm comm_ = nullptr;
  std::byte* input_ = nullptr;
  std::byte* output_ = nullptr;
};

/// Runs no destructor, since NCCL's threads are still at work.
[[noreturn]] void leave(int status) {
  std::fflush(nullptr);
  std::_Exit(status);
}

/// Returns the number of wrong elements.
std::size_t measure_sizes(const BenchRequest& request, const Placement& placement,
                          const HostGroup& host_group, const NcclRank& peer,
                          selftest::RankContext& context, GraphTimer& timer) {
  std::optional<BenchPrinter> printer;
  if (context.group().rank() == 0) printer.emplace(request, placement);

  const NcclOperation& operation = *counterpart_of(*request.operation);
  std::byte* output = request.in_place ? peer.input() : peer.output();
  std::size_t wrong = 0;
  for (const std::size_t bytes : request.sizes) {
    // NCCL does not add in the order of the ranks.
    const ShardWorkload workload(
        {request, context, bytes, peer.input(), output, selftest::Values::summable});
    workload.prepare();
    timer.reschedule(schedule_for(request, placement, bytes));
    Measurement result = {.bytes = workload.bytes(),
                          .algorithm = operation.function,
                          .bus_factor = request.operation->bus_factor(placement.ranks)};
    result.timing = timer.time([&] { operation.enqueue(peer.call_with(workload.operands())); });
    // What the replays left. A call outside a graph would make NCCL's own streams wait for its
    // kernel, and one of them may share a hardware queue with another rank's.
    result.wrong = host_group.total(workload.count_wrong());
    wrong += result.wrong;
    if (printer) printer->print(result);
  }
  return wrong;
}

int measure_nccl_on_rank(const Rank& rank, const Placement& placement,
                         std::span<const BenchRequest> requests, NcclWindows windows) {
  const HostGroup host_group(rank);
  const Group on_host = rank.join({.backend = Backend::host, .timeout = placement.timeout});
  // This group supplies only the timer's starting gate.
  const Group group = rank.join(rank.options());
  selftest::RankContext context(group);
  const detail::cu::ContextScope scope(detail::cu::Gpu::get(group.device().index()));
  GraphTimer timer(context, host_group, schedule_for(requests[0], placement, 0));
  Placement found = placement.as_found_by(group);
  found.backend = Backend::nccl;
  // Streams get hardware queues in the order of their making, so all ranks' come before NCCL's.
  host_group.barrier();
  try {
    const NcclRank peer(on_host, std::ranges::max(requests[0].sizes), windows);
    std::size_t wrong = 0;
    for (const BenchRequest& request : requests) {
      wrong += measure_sizes(request, found, host_group, peer, context, timer);
    }
    host_group.barrier();
    leave(wrong == 0 ? kSuccess : kFailure);
  } catch (const std::exception& error) {
    // The other ranks may be in a call to NCCL, which has no deadline.
    say("on rank ", rank.number(), ": ", error.what());
    leave(kFailure);
  }
}

/// Leaves alone what the user has set.
void configure_nccl(const Placement& placement) {
  ::setenv("NCCL_SOCKET_IFNAME", "lo", 0);
  ::setenv("NCCL_IB_DISABLE", "1", 0);
  if (!placement.shares_a_gpu()) return;
  ::setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1", 0);
  ::setenv("NCCL_NVLS_ENABLE", "0", 0);
}

}  // namespace

bool nccl_has(const Operation& operation) {
  return counterpart_of(operation) != nullptr;
}

int bench_nccl(const RanksRequest& ranks, std::span<const BenchRequest> requests,
               NcclWindows windows) {
  // NCCL logs to stdout, and a rank's half-written line must not run into a line of JSON.
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  for (const BenchRequest& request : requests) {
    if (!nccl_has(*request.operation)) detail::reject("NCCL has no ", request.operation->name);
  }
  const Placement placement = place_ranks(ranks, RankKind::threads);
  if (placement.is_time_sliced()) {
    detail::reject("ranks that share a GPU must be threads; start this without a launcher");
  }
  configure_nccl(placement);
  return run_on_ranks(placement, [&](const Rank& rank) {
    return measure_nccl_on_rank(rank, placement, requests, windows);
  });
}

}  // namespace symmem::cli
