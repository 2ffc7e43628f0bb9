#include "api/fixture.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <ostream>
#include <utility>

#include "backend/nccl/nccl_api.hpp"

namespace symmem::testing {
namespace {

/// Every test runs on each of these.
constexpr std::array kBackends = {Backend::host, Backend::cuda, Backend::nccl, Backend::nvshmem};

/// Empty if it is available. Initialises CUDA, which a process that forks ranks must not have done.
std::string why_unavailable(Backend backend, int ranks) {
  if (const BackendInfo info = backend_info(backend); !info.available) return info.reason;
  namespace nccl = detail::nccl;
  const bool is_refused = backend == Backend::nccl && ranks > device_count() &&
                          nccl::api().version < nccl::kWithSharedGpus;
  return is_refused ? "ranks on one GPU need NCCL 2.30.3 or newer" : "";
}

/// Keeps NCCL and NVSHMEM on this machine, and lets ranks share a GPU.
void configure_vendors() {
  for (const auto& [name, value] : {std::pair{"NCCL_SOCKET_IFNAME", "lo"},
                                    {"NCCL_IB_DISABLE", "1"},
                                    {"NCCL_MULTI_RANK_GPU_ENABLE", "1"},
                                    {"NVSHMEM_REMOTE_TRANSPORT", "none"},
                                    {"NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", "lo"},
                                    {"NVSHMEM_BOOTSTRAP_UID_SOCK_FAMILY", "AF_INET"},
                                    {"NVSHMEM_DISABLE_NCCL", "1"}}) {
    ::setenv(name, value, 1);
  }
}

}  // namespace

void PrintTo(const Setup& setup, std::ostream* out) {
  *out << to_string(setup.backend) << (setup.in_processes() ? "_processes" : "_threads");
}

std::vector<Setup> setups_where(bool (*wanted)(const Setup&)) {
  std::vector<Setup> setups;
  for (const Backend backend : kBackends) {
    const Setup processes = {backend, Hosting::processes};
    const Setup threads = {backend, Hosting::threads};
    const bool hosts_threads = backend != Backend::nvshmem;
    if (wanted(processes) || (!hosts_threads && wanted(threads))) setups.push_back(processes);
    if (hosts_threads && wanted(threads)) setups.push_back(threads);
  }
  return setups;
}

Member::Member(const Rank& rank, Setup setup, const ThreadWorld& world)
    : Rank(rank),
      setup_(setup),
      world_(world),
      device_(setup.on_gpu() ? Device::cuda(rank.number() % device_count()) : Device::host()) {}

Pool Member::make_pool() const {
  return Pool(PoolOptions{.device = device_, .backend = setup_.backend});
}

GroupOptions Member::complete(GroupOptions options) const {
  options.device = device_;
  options.backend = setup_.backend;
  return options;
}

Group Member::join_with(const GroupOptions& exact_options) const {
  return setup_.in_processes() ? Group::from_environment(exact_options)
                               : Group::from_threads(world_, number(), exact_options);
}

void ApiTest::start(int size, const std::function<void(const Member&)>& body,
                    const ProcessOptions& options) {
  // Shorter than the watchdog, so that the library names what a failing test waits for.
  ::setenv("SYMMEM_TIMEOUT", "15s", 0);
  // Streams that share a hardware queue would put a kernel behind one that waits for it.
  ::setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
  configure_vendors();
  const auto setup = GetParam();
  const ThreadWorld world(size);
  const auto run_member = [&](const Rank& rank) {
    if (const std::string reason = why_unavailable(setup.backend, size); !reason.empty()) {
      GTEST_SKIP() << to_string(setup.backend) << " is unavailable: " << reason;
    }
    body(Member(rank, setup, world));
  };
  run_ranks(setup.hosting, size, run_member, options);
}

void ApiTest::run(int size, const Body& body, const ProcessOptions& options) {
  const auto run_member = [&](const Member& member) { in_new_group(member, body); };
  start(size, run_member, options);
}

void ApiTest::in_new_group(const Member& member, const Body& body, const GroupOptions& options) {
  RankContext context(member.join(options));
  member.meet();
  body(member, context);
  member.meet();
}

::testing::AssertionResult fails(const RankContext& context, const std::function<void()>& call,
                                 const ExpectedError& expected) {
  const auto call_and_wait = [&] {
    call();
    if (context.group().device().is_cuda()) context.synchronize();
  };
  return raises(call_and_wait, expected);
}

void reject_a_call(const RankContext& context) {
  const ArrayRef none(nullptr, 0, DataType::float32);
  const auto call = [&] {
    all_reduce(context.group(), none, none, ReduceOp::bit_or, context.options());
  };
  EXPECT_TRUE(rejects(call, {"bit_or"}));
}

Options briefly(const RankContext& context) {
  return {.stream = context.stream(), .timeout = kBriefly};
}

Buffer<Word> allocate(const RankContext& context, std::size_t count) {
  return context.group().allocate<Word>(count, context.stream());
}

Window<Word> make_window(const RankContext& context, std::size_t count, Word value) {
  const Buffer<Word> buffer = allocate(context, count);
  write(context, buffer, value);
  return context.group().rendezvous(buffer, context.options());
}

void write(const RankContext& context, std::span<Word> destination, Word value) {
  const Words words(destination.size(), value);
  context.upload(destination.data(), std::as_bytes(std::span(words)));
}

Words read(const RankContext& context, std::span<const Word> source) {
  Words words(source.size());
  std::ranges::copy(context.download(source.data(), source.size_bytes()),
                    std::as_writable_bytes(std::span(words)).begin());
  return words;
}

void expect_sum(const RankContext& context, const Buffer<Word>& buffer, Algorithm algorithm) {
  const Group& group = context.group();
  write(context, buffer, group.rank() + 1);
  all_reduce(group, buffer, buffer, ReduceOp::sum,
             {.stream = context.stream(), .algorithm = algorithm});
  context.synchronize();
  EXPECT_EQ(read(context, buffer), Words(buffer.size(), group.size() * (group.size() + 1) / 2));
}

void expect_working(const RankContext& context) {
  // A pool of its own: the test may have used the group's differently on each rank.
  const Group& group = context.group();
  const Pool pool(PoolOptions{.device = group.device(), .backend = group.backend()});
  const auto window =
      group.rendezvous(pool.allocate<Word>(300, context.stream()), context.options());
  window.barrier(0, context.options());
  expect_sum(context, window.local());
}

void expect_working(const Group& group) {
  expect_working(RankContext(group));
}

}  // namespace symmem::testing
