// Counts what the calls of `symmem bench` would send between GPUs, and prints a JSON line for each.
// The library plans and launches them on the fake driver, which hands the kernels to a Node.
//
// Usage: traffic [OPERATION [ALGORITHM]]

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <memory>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "cli/bench/operations.hpp"
#include "cli/bench/shard_workload.hpp"
#include "support/errors.hpp"
#include "support/rounding.hpp"
#include "support/text.hpp"
#include "traffic/node.hpp"

namespace symmem::traffic {
namespace {

using cli::Buffers;
using detail::kKiB;

constexpr std::array<std::size_t, 4> kSizes = {kKiB, 16 * kKiB, 256 * kKiB, 4 * detail::kMiB};
/// Above this, the reference would take far longer than the count.
constexpr std::size_t kMostCheckedBytes = 16 * kKiB;

struct Case {
  cli::BenchRequest request;
  std::size_t bytes;
  /// As rank 0 saw it.
  cli::Ran algorithm = {};
};

std::vector<Case> list_cases(std::span<const cli::Operation> operations, Algorithm algorithm) {
  std::vector<Case> cases;
  for (const cli::Operation& operation : operations) {
    for (const Buffers buffers : {Buffers::symmetric, Buffers::ordinary}) {
      // The algorithm may need symmetric ones.
      if (buffers == Buffers::ordinary && algorithm != Algorithm::automatic) continue;
      cli::BenchRequest request{.operation = &operation,
                                .type = DataType::bfloat16,
                                .buffers = buffers,
                                .algorithm = algorithm};
      if (!operation.moves_data()) cases.push_back({request, 0});
      for (const std::size_t bytes : std::span(kSizes).first(operation.moves_data() ? 4 : 0)) {
        cases.push_back({request, bytes});
        cases.back().request.hidden = std::min(request.hidden, bytes / sizeof(BFloat16));
      }
    }
  }
  return cases;
}

/// Peers may be waiting for the thread that fails, so it ends the process.
template <class Body>
void or_exit(Body body) {
  try {
    body();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "traffic: %s\n", error.what());
    std::_Exit(1);
  }
}

void run_rank(const Group& group, Node& node, std::span<Case> cases) {
  selftest::RankContext context(group);
  std::array<Buffer<std::byte>, 2> symmetric;
  for (Buffer<std::byte>& buffer : symmetric) {
    buffer = group.allocate<std::byte>(kSizes.back());
    group.rendezvous(buffer, context.options());
  }
  const std::array ordinary = {context.allocate(kSizes.back()), context.allocate(kSizes.back())};

  for (Case& current : cases) {
    const cli::Operation& operation = *current.request.operation;
    const auto operand = [&](int index) {
      return current.request.buffers == Buffers::symmetric ? symmetric[index].data()
                                                           : ordinary[index].data();
    };
    // It frees what the workload allocates.
    selftest::RankContext own(group);
    const auto make = operation.takes_tokens() ? operation.token_workload
                                               : cli::make_workload<cli::ShardWorkload>;
    const auto workload = make({current.request, own, current.bytes, operand(0),
                                operand(operation.is_always_in_place() ? 0 : 1)});
    const bool is_checked = operation.moves_data() && current.bytes <= kMostCheckedBytes;
    if (is_checked) workload->prepare();
    own.synchronize();

    fake::divert_protocols([&node](const fake::ProtocolLaunch& kernel) { node.run(kernel); });
    const cli::Ran algorithm = workload->call();
    fake::divert_protocols({});
    own.synchronize();
    if (is_checked && workload->count_wrong() != 0) {
      detail::fail(ErrorCode::mismatch, operation.name, " of ", current.bytes, " bytes is wrong");
    }
    if (group.rank() == 0) current.algorithm = algorithm;
    node.leave(group.rank());
  }
}

void count_cases(int ranks, std::span<Case> cases) {
  const ThreadWorld world(ranks);
  Node node(ranks);
  std::vector<std::jthread> threads(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads[rank] = std::jthread([&, rank] {
      const GroupOptions options{.device = Device::cuda(rank), .backend = Backend::cuda};
      or_exit([&] { run_rank(Group::from_threads(world, rank, options), node, cases); });
    });
  }
  for (const Case& current : cases) {
    Counts counts{};
    or_exit([&] { counts = node.count(); });
    const std::string line = detail::concat(
        R"({"op":")", current.request.operation->name, R"(","ranks":)", ranks, R"(,"bytes":)",
        current.bytes, R"(,"buffers":")", name_of(current.request.buffers), R"(","algorithm":")",
        current.algorithm ? to_string(*current.algorithm) : "none", R"(","busiest_link_bytes":)",
        counts.busiest_link_bytes, R"(,"crossings":)", counts.crossings, '}');
    std::puts(line.c_str());
    std::fflush(stdout);
  }
}

}  // namespace
}  // namespace symmem::traffic

int main(int count, char** arguments) {
  using namespace symmem;
  ::setenv("SYMMEM_FAKE_MULTIPROCESSORS", "132", 1);  // An H100's.
  traffic::or_exit([&] {
    auto cases = traffic::list_cases(
        count > 1 ? std::span(&cli::find_operation(arguments[1]), 1) : cli::all_operations(),
        count > 2 ? detail::parse_algorithm(arguments[2], "ALGORITHM") : Algorithm::automatic);
    for (const int ranks : {2, 4, 8}) traffic::count_cases(ranks, cases);
  });
}
