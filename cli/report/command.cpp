#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <string>
#include <vector>

#include <symmem/device/config.hpp>

#include "bootstrap/launch/launcher.hpp"
#include "cli/commands.hpp"
#include "cli/output_file.hpp"
#include "cli/report/findings.hpp"
#include "cli/report/measuring.hpp"
#include "cli/settings.hpp"
#include "cli/status.hpp"

namespace symmem::cli {
namespace {

using detail::concat;

constexpr int kMostCpuRanks = 8;

/// Runs the parts in turn. Each may take a third of the time that is left, and the sweeps, which
/// come last, share the rest: so any can hang, and the others still run.
class Reporter {
 public:
  explicit Reporter(const ReportRequest& request)
      : request_(request), end_(std::chrono::steady_clock::now() + request.time_limit) {}

  const Findings& run() {
    machine_ = findings_.add_machine(start("the machine", {"info", "--json"}, 6));
    test_links();
    test_backends();
    sweep();
    if (request_.is_quick) findings_.add_limit("This is the quick form, whose times are rough");
    return findings_;
  }

 private:
  [[nodiscard]] PartOutcome start(const std::string& subject, std::vector<std::string> arguments,
                                  int share) const {
    say("report: ", subject);
    const auto left = std::max<Duration>(end_ - std::chrono::steady_clock::now(), {});
    return run_part(std::move(arguments),
                    std::chrono::ceil<std::chrono::milliseconds>(left / share));
  }

  [[nodiscard]] PartOutcome start_ranks(const std::string& subject,
                                        std::vector<std::string> arguments, int ranks,
                                        int share) const {
    arguments.insert(arguments.end(), {"-n", std::to_string(ranks)});
    if (request_.is_quick) arguments.emplace_back("--quick");
    return start(subject, std::move(arguments), share);
  }

  [[nodiscard]] int ranks_on(bool is_gpu) const {
    const int places = is_gpu ? machine_.gpus : std::min(machine_.cores, kMostCpuRanks);
    return request_.ranks.count.value_or(std::clamp(places, 2, kMaxRanks));
  }
  [[nodiscard]] bool shares_a_gpu() const { return ranks_on(true) > machine_.gpus; }
  [[nodiscard]] bool can_run_nccl() const {
    return !shares_a_gpu() || machine_.nccl_can_share_a_gpu;
  }

  /// Empty if it is available.
  [[nodiscard]] std::string why_unavailable(const std::string& backend) const {
    for (const auto& [name, reason] : machine_.backends) {
      if (name == backend && reason.empty()) return "";
    }
    return concat("the ", backend, " backend is unavailable");
  }

  void test_links() {
    findings_.add_heading("Links");
    if (const std::string why = why_unavailable("cuda"); !why.empty()) {
      return findings_.skip("The test of the links", why);
    }
    has_broken_links_ = findings_.add_links(
        start_ranks("the links", {"report", "--part", "links"}, ranks_on(true), 4));
  }

  void test_backends() {
    findings_.add_heading("Self-test");
    for (const auto& [backend, unused] : machine_.backends) {
      const bool is_cut_off = has_broken_links_ && backend != "host";
      const std::string why =
          is_cut_off ? "some GPUs cannot write to each other" : why_unavailable(backend);
      why.empty() ? check(backend) : findings_.skip("The self-test on " + backend, why);
    }
    if (has_broken_links_) check("auto");
  }

  void check(const std::string& backend) {
    std::vector<std::string> arguments = {"check", "--json", "--backend", backend};
    // The vendors' backends only obtain and map memory; the protocols are those of cuda.
    if (backend == "nccl" || backend == "nvshmem") arguments.emplace_back("--quick");
    if (backend == "cuda" && shares_a_gpu()) arguments.emplace_back("--threads");
    const int ranks = backend == "nccl" && !can_run_nccl() ? 1 : ranks_on(backend != "host");
    findings_.add_check(backend, start_ranks("the self-test on " + backend, arguments, ranks, 3));
  }

  void sweep() {
    findings_.add_heading("Speed");
    const int ranks = ranks_on(machine_.sweeps_on_gpu);
    const std::string why_no_nccl = !machine_.sweeps_on_gpu ? "the sweep is on host memory"
                                    : !can_run_nccl() ? "this NCCL takes one rank for each GPU"
                                                      : why_unavailable("nccl");
    const PartOutcome ours =
        start_ranks("the sweep", {"report", "--part", "sweep"}, ranks, why_no_nccl.empty() ? 2 : 1);
    if (!why_no_nccl.empty()) {
      findings_.add_sweep(ours, {});
      return findings_.skip("NCCL's own sweep", why_no_nccl);
    }
    findings_.add_sweep(ours,
                        start_ranks("NCCL's own sweep", {"report", "--part", "nccl"}, ranks, 1));
  }

  const ReportRequest& request_;
  std::chrono::steady_clock::time_point end_;
  Machine machine_;
  bool has_broken_links_ = false;
  Findings findings_;
};

}  // namespace

int execute(const ReportRequest& request) {
  if (request.part) return measure_part(request);
  read_settings();  // A bad variable is said once here, instead of by every part.
  if (const auto launch = detail::detect_launcher()) {
    detail::reject("report starts its own ranks, on one machine; run it without ",
                   launch->launcher);
  }
  const std::filesystem::path target = writable_target(request.path);
  if (std::filesystem::exists(target) && !std::filesystem::is_regular_file(target)) {
    detail::reject("cannot write '", request.path, "': it is not a file; name another with -o");
  }
  // The report is about this machine as it is, and not about its network.
  for (const char* name : {"SYMMEM_TEAMS", "SYMMEM_BACKEND", "TORCH_SYMMMEM"}) ::unsetenv(name);
  for (const auto& [name, value] : {std::pair("NCCL_SOCKET_IFNAME", "lo"),
                                    {"NCCL_IB_DISABLE", "1"},
                                    {"NCCL_MULTI_RANK_GPU_ENABLE", "1"},
                                    {"NVSHMEM_REMOTE_TRANSPORT", "none"},
                                    {"NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", "lo"},
                                    {"NVSHMEM_BOOTSTRAP_UID_SOCK_FAMILY", "AF_INET"}}) {
    ::setenv(name, value, 0);
  }

  Reporter reporter(request);
  const Findings& findings = reporter.run();
  try {
    replace_file(target, findings.markdown());
  } catch (const Error&) {
    std::cout << findings.markdown() << std::flush;  // Minutes of work are not to be lost.
    throw;
  }
  say("wrote ", request.path);
  std::cout << findings.verdict();
  return findings.is_right() ? kSuccess : kFailure;
}

}  // namespace symmem::cli
