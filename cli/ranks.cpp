#include "cli/ranks.hpp"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <exception>
#include <filesystem>
#include <future>
#include <new>
#include <utility>

#include <symmem/backend.hpp>
#include <symmem/device/config.hpp>

#include "cli/bench/pinning.hpp"
#include "cli/run/job.hpp"
#include "cli/settings.hpp"
#include "cli/status.hpp"
#include "group/group_access.hpp"
#include "network/topology.hpp"
#include "support/errors.hpp"

namespace symmem::cli {
namespace {

using Body = std::function<int(const Rank&)>;
using detail::concat;
using detail::reject;

constexpr int kDefaultRanks = 2;
/// The library's ten minutes suit a training job, not a person who is watching.
constexpr Duration kDefaultTimeout = std::chrono::seconds(30);

void reject_conflicts(const RanksRequest& request, const detail::Launch& launch) {
  if (request.count && *request.count != launch.size) {
    reject("-n ", *request.count, " contradicts ", launch.launcher, ", whose rank count is ",
           launch.size, "; leave -n out");
  }
  if (request.kind == RankKind::threads) {
    reject("--threads contradicts ", launch.launcher,
           ", which has started the ranks as processes; use one or the other");
  }
  if (launch.size > kMaxRanks && launch.several_hosts.empty()) {
    reject(launch.launcher, " started ", launch.size, " ranks; use at most ", kMaxRanks,
           " on a host");
  }
}

bool launcher_has_pinned_us() {
  cpu_set_t ours;
  cpu_set_t launchers;
  return ::sched_getaffinity(0, sizeof(ours), &ours) == 0 &&
         ::sched_getaffinity(::getppid(), sizeof(launchers), &launchers) == 0 &&
         !CPU_EQUAL(&ours, &launchers);
}

int run_rank(const Rank& rank, const Body& body) {
  try {
    return body(rank);
  } catch (const Error& error) {
    throw Error(error.code(), concat("on rank ", rank.number(), ": ", error.what()), error.rank());
  } catch (const std::bad_alloc&) {
    detail::fail(ErrorCode::out_of_memory, "on rank ", rank.number(),
                 ": out of memory; use smaller sizes or fewer ranks");
  }
}

int run_as_threads(const Placement& placement, const Body& body) {
  const ThreadWorld world(placement.ranks);
  std::vector<std::future<int>> threads;
  threads.reserve(static_cast<std::size_t>(placement.ranks));
  for (int number = 0; number < placement.ranks; ++number) {
    threads.push_back(std::async(std::launch::async, [&, number] {
      const auto join = [&](const GroupOptions& options) {
        return Group::from_threads(world, number, options);
      };
      return run_rank(Rank(placement, number, number, join), body);
    }));
  }

  int status = kSuccess;
  std::exception_ptr cause;
  for (auto& thread : threads) {
    try {
      status = std::max(status, thread.get());
    } catch (const Error& error) {
      // A lost peer is the consequence of that peer's own error, which says more.
      if (error.code() != ErrorCode::peer_lost) throw;
      cause = std::current_exception();
    }
  }
  if (cause) std::rethrow_exception(cause);
  return status;
}

int run_as_processes(const Placement& placement) {
  std::vector<std::string> program = {std::filesystem::read_symlink("/proc/self/exe").string()};
  program.insert(program.end(), placement.arguments.begin(), placement.arguments.end());
  return run_job(program, placement.ranks, Report::deaths_only);
}

}  // namespace

Placement Placement::as_found_by(const Group& group) const {
  Placement found = *this;
  found.backend = group.backend();
  found.hosts.assign(group.hosts().begin(), group.hosts().end());
  found.engine = group.engine();
  if (found.engine.empty()) {
    found.is_gpu_shared = detail::GroupAccess::site(group) == detail::Site::shared_gpu;
    if (gpus > 0 && !found.is_gpu_shared) found.gpus = ranks;
  }
  return found;
}

std::string Placement::describe() const {
  std::string layout;
  for (int host = 0; !engine.empty() && host <= std::ranges::max(hosts); ++host) {
    layout += concat(host == 0 ? "; hosts of " : "+", std::ranges::count(hosts, host));
  }
  if (!engine.empty()) layout += ", joined by " + engine;
  const std::string where = gpus == 0 ? "" : concat(" (", gpus, gpus == 1 ? " GPU)" : " GPUs)");
  std::string threads;
  for (const int count : cpu_threads) threads += concat(threads.empty() ? "" : ",", count);
  if (threads != "1") layout = concat(" with ", threads, " CPU threads", layout);
  return concat(ranks, ranks == 1 ? " rank" : " ranks", " as ", name_of(kind), " on ",
                to_string(backend), where, layout);
}

std::string Placement::shared_gpu_caveat() const {
  return is_time_sliced()
             ? "The ranks are processes that share a GPU: this measures how it switches between "
               "them, not the protocol or NVLink."
             : "The ranks are threads that share a GPU: this measures protocol overhead and "
               "memory efficiency, not NVLink.";
}

Placement place_ranks(const RanksRequest& request, RankKind when_sharing_a_gpu) {
  const Settings settings = read_settings();
  Placement placement = {.launch = detail::detect_launcher(),
                         .arguments = request.arguments,
                         .cpu_threads = request.cpu_threads};
  if (placement.launch) reject_conflicts(request, *placement.launch);
  placement.ranks =
      placement.launch ? placement.launch->size : request.count.value_or(kDefaultRanks);
  placement.timeout = request.timeout.value_or(settings.timeout.value_or(kDefaultTimeout));

  // Streams that share a hardware queue run in turn, and a rank would wait for a peer queued behind
  // it. The driver reads this when it starts, which choosing a backend makes it do.
  if (!placement.launch && request.kind != RankKind::processes) {
    ::setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
  }
  Backend wanted = request.backend == Backend::automatic ? settings.backend : request.backend;
  if (std::ranges::max(request.cpu_threads) > 1) {
    if (wanted != Backend::automatic && wanted != Backend::host) {
      reject("--cpu-threads contradicts the ", to_string(wanted), " backend; use --backend host");
    }
    wanted = Backend::host;
  }
  placement.backend = choose_backend(wanted);
  placement.is_backend_named = wanted != Backend::automatic;
  require_available(placement.backend);
  if (placement.backend != Backend::host) {
    placement.gpus = std::min(device_count(), placement.ranks);
    // All ranks must come to one answer, and those of other machines may see other GPUs.
    placement.is_gpu_shared = placement.ranks > placement.gpus &&
                              (!placement.launch || placement.launch->several_hosts.empty());
  }

  const bool is_split = detail::team_label(0).has_value();
  if (is_split && request.kind == RankKind::threads) {
    reject("--threads contradicts SYMMEM_TEAMS, which splits processes; use one or the other");
  }
  const bool is_free_to_choose = !placement.launch && !is_split && placement.shares_a_gpu();
  placement.kind =
      request.kind.value_or(is_free_to_choose ? when_sharing_a_gpu : RankKind::processes);
  return placement;
}

Rank::Rank(const Placement& placement, int number, int local_number, Join join)
    : number_(number),
      is_launched_(placement.launch.has_value()),
      options_{.backend = placement.is_backend_named ? placement.backend : Backend::automatic,
               .timeout = placement.timeout,
               .cpu_threads = {.count = placement.cpu_threads_of(number)}},
      join_(std::move(join)) {
  if (placement.gpus > 0) options_.device = Device::cuda(local_number % placement.gpus);
}

Group Rank::join_unsplit(const GroupOptions& options) const {
  return is_launched_ ? detail::GroupAccess::from_environment_unsplit(options) : join(options);
}

void pin_for_timing(const Rank& rank, const Placement& placement) {
  if (placement.gpus == 0 && !(placement.launch && launcher_has_pinned_us())) {
    bench::pin_rank(rank.number(), placement.ranks, std::ranges::max(placement.cpu_threads));
  }
}

int run_on_ranks(const Placement& placement, const Body& body) {
  if (const auto& launch = placement.launch) {
    return run_rank(Rank(placement, launch->rank, launch->local_rank, Group::from_environment),
                    body);
  }
  return placement.kind == RankKind::threads ? run_as_threads(placement, body)
                                             : run_as_processes(placement);
}

}  // namespace symmem::cli
