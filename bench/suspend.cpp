// Times suspend() and resume() of a group with one buffer, and checks what comes back.

#include <chrono>
#include <cstddef>
#include <cstdio>
#include <functional>
#include <string>
#include <vector>

#include <symmem/symmem.hpp>

#include "bench/program.hpp"
#include "cli/bench/host_timing.hpp"
#include "cli/host_group.hpp"
#include "cli/ranks.hpp"
#include "selftest/rank_context.hpp"
#include "support/text.hpp"

namespace symmem::bench {
namespace {

constexpr int kCycles = 3;

int measure_on_rank(const cli::Rank& rank, const cli::Placement& placement, std::size_t bytes) {
  const cli::HostGroup host_group(rank);
  const Group group = rank.join(rank.options());
  const selftest::RankContext context(group);
  const Window<std::byte> window =
      group.rendezvous(group.allocate<std::byte>(bytes, context.stream()), context.options());
  const auto milliseconds = [&](const std::function<void()>& call) {
    host_group.barrier();
    const auto start = std::chrono::steady_clock::now();
    call();
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    return host_group.slowest(time.count()) * 1e3;
  };
  if (rank.number() == 0) {
    std::printf("%s: a buffer of %s on each\n\n%-10s%14s%14s\n", placement.describe().c_str(),
                detail::format_size(bytes).c_str(), "Contents", "suspend, ms", "resume, ms");
  }
  for (const Contents contents : {Contents::discard, Contents::keep}) {
    std::vector<double> suspending;
    std::vector<double> resuming;
    for (int cycle = 1; cycle <= kCycles; ++cycle) {
      const auto value = static_cast<std::byte>(cycle);
      const auto fill = [&] {
        context.fill(window.local().data(), bytes, value);
        context.synchronize();
      };
      if (contents == Contents::keep) fill();
      suspending.push_back(milliseconds([&] { group.suspend(contents); }));
      resuming.push_back(milliseconds([&] { group.resume(); }));
      if (contents == Contents::discard) fill();
      host_group.barrier();
      const std::byte* last = &window.peer((group.rank() + 1) % group.size()).back();
      if (context.download(last, 1).front() != value) {
        detail::fail(ErrorCode::system, "a peer's buffer is wrong after resume()");
      }
      host_group.barrier();
    }
    if (rank.number() != 0) continue;
    std::printf("%-10s%14.1f%14.1f\n", contents == Contents::keep ? "keep" : "discard",
                median(suspending), median(resuming));
    std::fflush(stdout);
  }
  host_group.barrier();
  return cli::kSuccess;
}

int measure(const Flags& flags) {
  const std::size_t bytes = detail::parse_size(flags.get("--size", "1G"), "--size");
  const std::string kind = flags.get("--ranks", "processes");
  if (bytes == 0) detail::reject("--size is 0; give the buffer at least a byte");
  if (kind != "threads" && kind != "processes") detail::reject("--ranks is threads or processes");
  const cli::Placement placement = cli::place_ranks(
      {.count = static_cast<int>(detail::parse_integer(flags.get("-n", "2"), "-n", 1, kMaxRanks)),
       .backend = detail::parse_backend(flags.get("--backend", "auto"), "--backend"),
       .kind = kind == "threads" ? cli::RankKind::threads : cli::RankKind::processes,
       .arguments = flags.arguments},
      cli::RankKind::processes);
  return cli::run_on_ranks(
      placement, [&](const cli::Rank& rank) { return measure_on_rank(rank, placement, bytes); });
}

}  // namespace
}  // namespace symmem::bench

int main(int argc, char** argv) {
  return symmem::bench::run_program(
      {argv + 1, argv + argc}, {"-n", "--backend", "--size", "--ranks"},
      "bench_suspend [-n RANKS] [--backend NAME] [--size BYTES] [--ranks threads|processes]",
      symmem::bench::measure);
}
