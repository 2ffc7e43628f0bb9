// How ranks that have met become a group on one host.

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <utility>

#include "backend/links.hpp"
#include "bootstrap/agreement.hpp"
#include "bootstrap/meeting.hpp"
#include "exec/limits.hpp"
#include "exec/plan.hpp"
#include "group/failure/diagnosis.hpp"
#include "group/group_state.hpp"
#include "group/hosts/forming.hpp"
#include "group/hosts/lookout.hpp"
#include "group/multicast_probe.hpp"
#include "group/requests/side_streams.hpp"
#include "group/requests/started_calls.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"

namespace symmem::detail {
namespace {

void check_options(const GroupOptions& options, int ranks) {
  if (options.lanes < 1 || options.lanes > kMostLanes) {
    reject("a group has 1 to ", kMostLanes, " lanes, not ", options.lanes);
  }
  if (options.nccl_communicator != nullptr && options.backend != Backend::automatic &&
      options.backend != Backend::nccl) {
    reject("only the nccl backend takes an NCCL communicator; choose it, or pass none");
  }
  if (options.cpu_threads.count < 1) {
    reject("cpu_threads is ", options.cpu_threads.count, "; use 1 for the calling thread, or more");
  }
  if (options.cpu_threads.count > 1 && options.device.is_cuda()) {
    reject("a group on a GPU has no use for cpu_threads; leave it at 1");
  }
  constexpr std::size_t kLargestPad = 1024 * kMiB;
  const std::size_t one_channel = sizeof(std::uint32_t) * ranks;
  const std::size_t pad = options.signal_pad_bytes;
  if (pad < one_channel || pad > kLargestPad || pad % sizeof(std::uint32_t) != 0) {
    reject("signal_pad_bytes is ", pad, "; with ", ranks, " ranks use a multiple of 4 from ",
           one_channel, " to ", format_size(kLargestPad));
  }
}

Algorithm resolve_sum_algorithm(const GroupOptions& options) {
  constexpr const char* kVariable = "SYMMEM_SUM_ALGORITHM";
  const Algorithm algorithm =
      options.sum_algorithm ? *options.sum_algorithm
                            : parse_algorithm(environment(kVariable).value_or("auto"), kVariable);
  if (!is_open({.algorithm = algorithm})) {
    reject(options.sum_algorithm ? "sum_algorithm" : kVariable, " is ", to_string(algorithm),
           ", which a whole group cannot take; use auto, multicast or engine");
  }
  return algorithm;
}

/// Throws if the backend was named, since that asks for mapped memory.
BrokenLinks way_around(const GpuLinks& links, const Topology& topology,
                       const std::vector<BackendChoice>& candidates) {
  const std::string fault = links.first_fault(topology.ranks_of(topology.host()));
  if (candidates.size() == 1) {
    fail(ErrorCode::unavailable, kJoinStep, ": ", fault, "; the ",
         to_string(candidates[0].entry->backend), " backend needs that, so mend the machine, or ",
         "leave the backend at auto to go through NCCL");
  }
  if (std::ranges::any_of(links.all(), &GpuLink::loses_writes)) {
    // NCCL believes the driver, and would hang.
    ::setenv("NCCL_P2P_DISABLE", "1", 0);  // NOLINT(concurrency-mt-unsafe)
  }
  return {fault, links.parts()[topology.place_of(topology.rank())]};
}

device::detail::PlainLinks plain_links_of(const GpuLinks& links, int rank, std::uint32_t* locks) {
  device::detail::PlainLinks plain{0, 0, locks};
  for (int peer = 0; peer < links.size(); ++peer) {
    if (links.at(rank, peer).has_native_atomics() && links.at(peer, rank).has_native_atomics())
      continue;
    (peer < 64 ? plain.low_ranks : plain.high_ranks) |= std::uint64_t{1} << peer % 64;
  }
  return plain;
}

}  // namespace

Duration resolve_timeout(const GroupOptions& options) {
  if (options.timeout) {
    if (options.timeout->count() <= 0) reject("the group's timeout must be positive");
    return *options.timeout;
  }
  const std::optional<std::string> text = environment("SYMMEM_TIMEOUT");
  return text ? parse_duration(*text, "SYMMEM_TIMEOUT") : std::chrono::minutes(10);
}

std::shared_ptr<GroupState> GroupState::form(std::unique_ptr<Team> members, GroupOptions chosen,
                                             std::optional<Topology> layout,
                                             const GroupState* parent) {
  const GroupOptions asked = chosen;
  const bool has_layout = layout.has_value();
  std::unique_ptr<GroupState> state(
      new GroupState(std::move(members), std::move(chosen), std::move(layout)));
  const nvtx::Range range(state->profiler, kJoinStep);
  const StepOptions step_options{.timeout = state->timeout_};
  std::vector<BackendChoice> candidates;
  state->team->run_step(kJoinStep, step_options, [&](Step& step) {
    candidates = state->agree_on_options(step);
    state->tuning = parent != nullptr ? parent->tuning : agree_on_tuning(step);
  });
  GpuLinks links;
  set_up_first_that_works(
      *state->team, kJoinStep, step_options, candidates,
      [&](Step& step, const BackendChoice& choice) {
        if (asked.device.is_cuda() && state->size > 1) {
          links = try_links(step, {*state->team, asked.device, state->timeout_});
        }
        if (links.first_fault().empty()) state->build(step, choice, links);
      });
  if (!links.first_fault().empty()) {
    const BrokenLinks broken = way_around(links, state->topology, candidates);
    if (has_layout) throw BrokenLinks(broken);
    return form_apart(*state->team, asked, broken);
  }
  if (state->options.device.is_cuda()) {
    state->side_streams = &state->progress->add<SideStreams>(*state);
  } else {
    for (int index = 0; index < state->lanes->count(); ++index) {
      Lane& lane = (*state->lanes)[index];
      lane.started = &state->progress->add<StartedCalls>(*state, lane);
    }
  }
  state->team->watch([group = state.get()] {
    if (Lookout* lookout = group->lookout) lookout->tick();
    group->supervisor->tick();
    // A vendor's windows are undone only in set-up steps, which sweep first.
    if (group->space->registry() == nullptr) group->space->sweep_in_background();
  });
  log_choices(*state);
  return {state.release(), destroy};
}

std::shared_ptr<GroupState> GroupState::form_part(std::span<const int> places,
                                                  GroupOptions chosen) const {
  chosen.nccl_communicator = nullptr;  // It has this group's ranks.
  return form(team->subteam(places, timeout_), std::move(chosen), std::nullopt, this);
}

std::vector<BackendChoice> GroupState::agree_on_options(Step& step) {
  log = Log::from_environment(concat(options.name, options.name.empty() ? "" : " ", "rank ",
                                     world_rank, " of ", world_size));
  const Device device = options.device;
  constexpr const char* kRemedy = "use the same options and variables on every rank";
  check_options(options, size);
  require_agreement(step, "the kind of device", device.is_cuda() ? "a GPU" : "the host", kRemedy);
  require_agreement(step, "the number of lanes", concat(options.lanes), kRemedy);
  require_agreement(step, "the signal pad's size", concat(options.signal_pad_bytes, " bytes"),
                    kRemedy);
  options.sum_algorithm = resolve_sum_algorithm(options);
  require_agreement(step, "the algorithm for sums", concat(to_string(*options.sum_algorithm)),
                    kRemedy);
  const bool is_lent = options.nccl_communicator != nullptr;
  require_agreement(step, "the NCCL communicator", is_lent ? "one" : "none", kRemedy);
  return agree_on_candidates(step, is_lent ? Backend::nccl : options.backend, device);
}

/// May run again after a failure, with another backend.
void GroupState::build(Step& step, const BackendChoice& choice, const GpuLinks& links) {
  const Device device = options.device;
  options.backend = choice.entry->backend;
  backend_reason = choice.reason;
  mapper = choice.entry->make_mapper(step, {*team, device, timeout_, options.nccl_communicator});
  allocator = std::make_unique<ScratchAllocator>(choice.entry->make_allocator(device));
  suspension = std::make_unique<Suspension>(*this, choice.entry->why_no_suspension);
  pool = std::make_shared<PoolState>(*choice.entry, device, PoolOptions().limit);

  executor = Executor::make(step, size, device, options.lanes, options.cpu_threads);
  site = site_of(device, links);
  executor->adopt(site, tuning.thresholds_for(site, executor->geometry()));
  lanes = std::make_unique<Lanes>(step, *team, *allocator, *mapper, device, executor->geometry(),
                                  options.lanes);
  plain_links = plain_links_of(links, rank, lanes->slot_locks());
  pads = std::make_unique<PadArena>(*allocator, *mapper, *team, device, options.signal_pad_bytes);
  space = std::make_shared<SymmetricSpace>(*team, *mapper, *allocator, runtime(),
                                           executor->queued(), space_guards());
  space->no_multicast_reason = probe_multicast(step, *this);
  registered_pools = std::make_shared<RegisteredPools>(space, *mapper);
  windows = std::make_shared<WindowCache>(space, *pads, *registered_pools, device);
  (*lanes)[0].record->note_set_up_thread();
  forming_thread = (*lanes)[0].record->set_up_thread();
  supervisor = std::make_unique<Supervisor>(
      *team, executor->health(),
      Supervisor::Hooks{
          .contain =
              [this](const Error& cause) {
                space->quarantine();
                if (Lookout* other_hosts = lookout) other_hosts->spread(cause);
                log.info("the group has failed: ", cause.what());
              },
          .notify = options.on_failure,
          .acknowledge_expiry = [this] { return acknowledge_expiry(); },
          .explain = [this](const device::detail::Fault& fault) { return explain(*this, fault); },
          .why_gone = [this](int place) { return why_gone(place); }});
}

}  // namespace symmem::detail
