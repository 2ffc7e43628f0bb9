// Times NCCL's own collectives on symmetric windows, with the ranks, the timer, the check and the
// output of `symmem bench`.

#include <algorithm>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <symmem/symmem.hpp>

#include "backend/nccl/nccl_api.hpp"
#include "bench/program.hpp"
#include "cli/bench/flags.hpp"
#include "cli/bench/graph_timer.hpp"
#include "cli/bench/printer.hpp"
#include "cli/bench/shard_workload.hpp"
#include "runtime/cuda/gpu.hpp"
#include "runtime/vendor_library.hpp"
#include "support/text.hpp"

namespace symmem::bench {
namespace {

namespace nccl = detail::nccl;

const char* function_for(const cli::Operation& operation) {
  if (operation.name == "all_reduce") return "ncclAllReduce";
  if (operation.name == "all_gather") return "ncclAllGather";
  if (operation.name == "reduce_scatter") return "ncclReduceScatter";
  detail::reject("--operations: use all_reduce, all_gather or reduce_scatter, not ",
                 operation.name);
}

template <class... Parameters>
auto bind_function(const char* name, Parameters... arguments) {
  detail::VendorLibrary loaded({.file = "libnccl.so.2"});
  nccl::Result (*function)(Parameters...) = nullptr;
  loaded.resolve(function, name);
  if (function == nullptr) detail::fail(ErrorCode::unavailable, loaded.problem());
  return [=] { nccl::check(function(arguments...), name); };
}

/// One rank's communicator and two windows. They are never released: NCCL would wait for the
/// captured graphs, which outlive them.
class NcclRank {
 public:
  /// Collective. Needs the rank's CUDA context to be current.
  NcclRank(const Group& on_host, std::size_t capacity) {
    nccl::api();
    nccl::UniqueId id{};
    if (on_host.rank() == 0) SYMMEM_NCCL(ncclGetUniqueId, &id);
    broadcast(on_host, ArrayRef(id.bytes, sizeof(id.bytes), DataType::uint8), 0);
    // A non-blocking communicator would launch from a thread of its own.
    nccl::Config config = {.blocking = 1};
    SYMMEM_NCCL(ncclCommInitRankConfig, &comm_, on_host.size(), id, on_host.rank(), &config);
    input_ = make_window(capacity);
    output_ = make_window(capacity);
  }

  [[nodiscard]] std::byte* input() const { return input_; }
  [[nodiscard]] std::byte* output() const { return output_; }

  [[nodiscard]] std::function<void()> bind(const cli::Operation& operation,
                                           const cli::Operands& with) const {
    const char* name = function_for(operation);
    const void* from = with.input.data;
    void* to = with.output.data;
    const std::size_t count = std::min(with.input.count, with.output.count);
    Stream stream = with.options.stream;
    if (!operation.reduces) return bind_function(name, from, to, count, kFloat32, comm_, stream);
    return bind_function(name, from, to, count, kFloat32, kSum, comm_, stream);
  }

 private:
  static constexpr int kFloat32 = 7;
  static constexpr int kSum = 0;
  static constexpr std::size_t kGranularity = std::size_t{2} << 20;

  [[nodiscard]] std::byte* make_window(std::size_t capacity) const {
    const std::size_t bytes = (capacity + kGranularity - 1) / kGranularity * kGranularity;
    void* memory = nullptr;
    SYMMEM_NCCL(ncclMemAlloc, &memory, bytes);
    nccl::WindowHandle window = nullptr;
    SYMMEM_NCCL(ncclCommWindowRegister, comm_, memory, bytes, &window, nccl::kWindowSymmetric);
    if (window == nullptr) {
      detail::fail(ErrorCode::unavailable, "NCCL offers no symmetric memory for these GPUs; ",
                   "NCCL_DEBUG=INFO says why");
    }
    return static_cast<std::byte*>(memory);
  }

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
std::size_t measure_sizes(const cli::BenchRequest& request, const cli::Placement& placement,
                          const cli::HostGroup& host_group, const NcclRank& peer,
                          selftest::RankContext& context, cli::GraphTimer& timer) {
  std::optional<cli::BenchPrinter> printer;
  if (context.group().rank() == 0) printer.emplace(request, placement);

  std::size_t wrong = 0;
  for (const std::size_t bytes : request.sizes) {
    // NCCL does not add in the order of the ranks.
    const cli::ShardWorkload workload(
        {request, context, bytes, peer.input(), peer.output(), selftest::Values::summable});
    workload.prepare();
    cli::Measurement result = {.bytes = workload.bytes(),
                               .algorithm = function_for(*request.operation),
                               .bus_factor = request.operation->bus_factor(placement.ranks)};
    result.timing = timer.time(peer.bind(*request.operation, workload.operands()));
    // What the replays left. A call outside a graph would make NCCL's own streams wait for its
    // kernel, and one of them may share a hardware queue with another rank's.
    result.wrong = host_group.total(workload.count_wrong());
    wrong += result.wrong;
    if (printer) printer->print(result);
  }
  return wrong;
}

int measure_on_rank(const cli::Rank& rank, const cli::Placement& placement,
                    const std::vector<cli::BenchRequest>& requests) {
  const cli::HostGroup host_group(rank);
  const Group on_host = rank.join({.backend = Backend::host, .timeout = placement.timeout});
  // This group supplies only the timer's starting gate.
  const Group group = rank.join(rank.options());
  selftest::RankContext context(group);
  const detail::cu::ContextScope scope(detail::cu::Gpu::get(group.device().index()));
  cli::GraphTimer timer(context, host_group, cli::kConcurrentRanks);
  cli::Placement found = placement.as_found_by(group);
  found.backend = Backend::nccl;
  // Streams get hardware queues in the order of their making, so all ranks' come before NCCL's.
  host_group.barrier();
  try {
    const NcclRank peer(on_host, std::ranges::max(requests[0].sizes));
    std::size_t wrong = 0;
    for (const cli::BenchRequest& request : requests) {
      wrong += measure_sizes(request, found, host_group, peer, context, timer);
    }
    host_group.barrier();
    leave(wrong == 0 ? cli::kSuccess : cli::kFailure);
  } catch (const std::exception& error) {
    // The other ranks may be in a call to NCCL, which has no deadline.
    cli::say("on rank ", rank.number(), ": ", error.what());
    leave(cli::kFailure);
  }
}

/// Leaves alone what the user has set.
void configure_nccl(const cli::Placement& placement) {
  ::setenv("NCCL_SOCKET_IFNAME", "lo", 0);
  ::setenv("NCCL_IB_DISABLE", "1", 0);
  if (!placement.shares_a_gpu()) return;
  ::setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1", 0);
  ::setenv("NCCL_NVLS_ENABLE", "0", 0);
}

int measure(const Flags& flags) {
  std::vector<cli::BenchRequest> requests;
  for (const std::string& operation : flags.list("--operations", "all_reduce")) {
    cli::BenchFlags wanted;
    wanted.operation = operation;
    wanted.sizes = flags.get("--sizes", "1K,16K,64K,256K,4M,64M");
    cli::BenchRequest& request = requests.emplace_back(cli::interpret(wanted));
    request.format = cli::Format::json;
    function_for(*request.operation);
    if (std::ranges::min(request.sizes) == 0) detail::reject("--sizes: give at least 4 bytes");
  }

  const cli::Placement placement = cli::place_ranks(
      {.count = static_cast<int>(detail::parse_integer(flags.get("-n", "2"), "-n", 2, kMaxRanks)),
       .backend = Backend::cuda,
       .arguments = flags.arguments},
      cli::RankKind::threads);
  if (placement.is_time_sliced()) {
    detail::reject("ranks that share a GPU must be threads; start bench_nccl without a launcher");
  }
  configure_nccl(placement);
  return cli::run_on_ranks(
      placement, [&](const cli::Rank& rank) { return measure_on_rank(rank, placement, requests); });
}

}  // namespace
}  // namespace symmem::bench

int main(int argc, char** argv) {
  // NCCL logs to stdout, and a rank's half-written line must not run into a line of JSON.
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  return symmem::bench::run_program(
      {argv + 1, argv + argc}, {"-n", "--operations", "--sizes"},
      "bench_nccl [-n RANKS] [--operations NAME,...] [--sizes BYTES,...]", symmem::bench::measure);
}
