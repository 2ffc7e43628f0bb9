// Times NCCL's own collectives on symmetric windows, with the ranks, the timer, the check and the
// output of `symmem bench`.

#include "cli/bench/nccl.hpp"

#include <algorithm>
#include <string>
#include <vector>

#include <symmem/device/config.hpp>

#include "bench/program.hpp"
#include "cli/bench/flags.hpp"
#include "support/text.hpp"

namespace symmem::bench {
namespace {

int measure(const Flags& flags) {
  std::vector<cli::BenchRequest> requests;
  for (const std::string& operation : flags.list("--operations", "all_reduce")) {
    cli::BenchFlags wanted;
    wanted.operation = operation;
    wanted.sizes = flags.get("--sizes", "1K,16K,64K,256K,4M,64M");
    cli::BenchRequest& request = requests.emplace_back(cli::interpret(wanted));
    request.format = cli::Format::json;
    if (std::ranges::min(request.sizes) == 0) detail::reject("--sizes: give at least 4 bytes");
  }
  const auto ranks = detail::parse_integer(flags.get("-n", "2"), "-n", 2, kMaxRanks);
  return cli::bench_nccl(
      {.count = static_cast<int>(ranks), .backend = Backend::cuda, .arguments = flags.arguments},
      requests, cli::NcclWindows::required);
}

}  // namespace
}  // namespace symmem::bench

int main(int argc, char** argv) {
  return symmem::bench::run_program(
      {argv + 1, argv + argc}, {"-n", "--operations", "--sizes"},
      "bench_nccl [-n RANKS] [--operations NAME,...] [--sizes BYTES,...]", symmem::bench::measure);
}
