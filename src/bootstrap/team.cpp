#include "bootstrap/team.hpp"

#include <unistd.h>

#include <algorithm>
#include <mutex>
#include <numeric>
#include <tuple>
#include <utility>

#include <symmem/device/config.hpp>

#include "bootstrap/fabric/far_ranks.hpp"
#include "bootstrap/launch/launcher.hpp"
#include "bootstrap/meeting.hpp"
#include "bootstrap/shm/control_page.hpp"
#include "bootstrap/shm/monitor.hpp"
#include "bootstrap/shm/shm_transport.hpp"
#include "bootstrap/socket/socket_mesh.hpp"
#include "bootstrap/step_protocol.hpp"
#include "bootstrap/store_meeting.hpp"
#include "bootstrap/thread_hub.hpp"
#include "support/errors.hpp"
#include "support/fork.hpp"
#include "support/system.hpp"
#include "support/text.hpp"
#include "support/wire.hpp"

namespace symmem::detail {
namespace {

void check_size(int size) {
  if (size < 1 || size > kMaxRanks) {
    reject("a group has 1 to ", kMaxRanks, " ranks, not ", size);
  }
}

Meeting world_meeting(std::string key, int rank, int size, Duration timeout) {
  check_size(size);
  check_member(rank, size);
  return {std::move(key), rank, size, world_size_terms(size), timeout};
}

}  // namespace

void reject_forked_copy(std::string_view action) {
  reject(action, ": the group belongs to the process that this one was forked from; ",
         "form a new group in the child");
}

struct Team::State {
  /// Meets the other ranks, in `meeting_hub` if there is one and else over sockets.
  static std::unique_ptr<Team> form(const Meeting& meeting,
                                    const std::shared_ptr<ThreadHub>& meeting_hub = {}) {
    std::unique_ptr<Team> team(new Team(std::make_unique<State>(meeting, meeting_hub)));
    team->run_step(kJoinStep, {.timeout = meeting.timeout},
                   [&](Step& step) { team->state_->share_control_page(step); });
    if (!meeting_hub) team->state_->use_shm_for_frames();
    return team;
  }

  State(const Meeting& meeting, std::shared_ptr<ThreadHub> meeting_hub)
      : hub(std::move(meeting_hub)),
        global_ranks(static_cast<std::size_t>(meeting.size)),
        control(ControlPage::in_memory(meeting.size)),
        transport(hub ? hub->meet(meeting) : meet_over_sockets(meeting)),
        context{transport.get(), control, meeting.rank},
        membership(control, meeting.rank) {
    std::iota(global_ranks.begin(), global_ranks.end(), 0);
  }

  State(const Meeting& meeting, Fabric fabric, std::vector<int> members)
      : id(meeting.key),
        global_ranks(std::move(members)),
        control(ControlPage::in_memory(meeting.size)),
        far_ranks(std::make_unique<FarRanks>(std::move(fabric), meeting, global_ranks, control)),
        context{&far_ranks->relay(), control, meeting.rank},
        membership(control, meeting.rank),
        monitor(std::make_unique<Monitor>(control, meeting.rank, std::vector(meeting.size, -1))) {}

  /// Replaces the private control page that this first step began with by rank 0's, and starts to
  /// watch.
  void share_control_page(Step& step) {
    Message offer;
    if (context.rank == 0) {
      offer.bytes = random_id();
      if (hub) {
        offer.object = std::make_shared<ControlPage>(control);
      } else {
        offer.descriptor =
            std::make_shared<const UniqueFd>(ControlPage::create_file(control.size()));
      }
    }
    offer = step.gather(offer).front();
    id = offer.bytes;
    control = hub ? *std::static_pointer_cast<ControlPage>(offer.object)
                  : ControlPage::in_file(*offer.descriptor, control.size());

    std::vector<int> sockets(global_ranks.size());
    for (int peer = 0; peer < control.size(); ++peer) {
      sockets[peer] = transport->hangup_descriptor(peer);
    }
    monitor = std::make_unique<Monitor>(control, context.rank, std::move(sockets));
  }

  void use_shm_for_frames() {
    context.transport = &shm_transport.emplace(*transport, control, context.rank);
  }

  [[nodiscard]] bool is_forked_copy() const noexcept { return process.is_inherited(); }

  void check_not_forked(std::string_view action) const {
    if (is_forked_copy()) reject_forked_copy(action);
  }

  ForkStamp process;
  std::shared_ptr<ThreadHub> hub;
  /// Random, so that the subteams of different teams never meet.
  std::string id;
  std::vector<int> global_ranks;
  ControlPage control;
  std::unique_ptr<Transport> transport;
  std::optional<ShmTransport> shm_transport;
  /// In place of those two, across machines.
  std::unique_ptr<FarRanks> far_ranks;
  std::mutex step_mutex;
  StepContext context;
  std::mutex membership_mutex;
  Membership membership;
  /// Last, since it polls the transport's sockets.
  std::unique_ptr<Monitor> monitor;
};

Team::Team(std::unique_ptr<State> state) noexcept : state_(std::move(state)) {}

Team::~Team() {
  leave();
  // The fork copied no monitor thread to join, and may have caught any member in mid-change.
  if (state_->is_forked_copy()) std::ignore = state_.release();
}

std::unique_ptr<Team> Team::from_environment(const JoinOptions& options) {
  return from_launch(detect_launcher().value_or(Launch{}), options);
}

std::unique_ptr<Team> Team::from_launch(const Launch& launch, const JoinOptions& options) {
  check_group_name(options.name);
  if (!launch.several_hosts.empty()) {
    fail(ErrorCode::unavailable, "the ", launch.size, " ranks of this ", launch.launcher,
         " job are on several hosts (", launch.several_hosts,
         "), and have no way to meet; start them with mpirun or srun, or form the group from a "
         "store, as symmem.torch does");
  }
  Meeting meeting =
      world_meeting(encode(launch.job, options.name), launch.rank, launch.size, options.timeout);
  meeting.job = launch.job;
  return State::form(meeting);
}

std::unique_ptr<Team> Team::from_store(Store& store, int rank, int size,
                                       const JoinOptions& options) {
  check_group_name(options.name);
  const StoreJob job =
      agree_on_job(store, world_meeting(options.name, rank, size, options.timeout));
  if (job.why_apart) throw Error(*job.why_apart);
  Meeting meeting = world_meeting(job.id, rank, size, options.timeout);
  meeting.while_waiting = job.while_waiting;
  return State::form(meeting);
}

std::unique_ptr<Team> Team::from_job(std::string job, int rank, std::vector<int> global_ranks,
                                     Duration timeout, std::function<void()> while_waiting) {
  const auto size = static_cast<int>(global_ranks.size());
  Meeting meeting = world_meeting(std::move(job), rank, size, timeout);
  meeting.while_waiting = std::move(while_waiting);
  std::unique_ptr<Team> team = State::form(meeting);
  team->state_->global_ranks = std::move(global_ranks);
  return team;
}

std::unique_ptr<Team> Team::on_fabric(Fabric fabric, const Meeting& meeting,
                                      std::vector<int> global_ranks) {
  if (std::ranges::count(fabric.machines, fabric.machines.front()) == meeting.size) {
    std::unique_ptr<Team> team = State::form(meeting);
    team->state_->global_ranks = std::move(global_ranks);
    return team;
  }
  std::unique_ptr<Team> team(
      new Team(std::make_unique<State>(meeting, std::move(fabric), std::move(global_ranks))));
  team->run_step(kJoinStep, {.timeout = meeting.timeout, .while_waiting = meeting.while_waiting},
                 [&](Step& step) { team->state_->far_ranks->meet(step, meeting); });
  return team;
}

std::shared_ptr<ThreadHub> Team::make_hub(int size) {
  check_size(size);
  return std::make_shared<ThreadHub>(size);
}

std::unique_ptr<Team> Team::from_threads(const std::shared_ptr<ThreadHub>& hub, int rank,
                                         const JoinOptions& options) {
  check_group_name(options.name);
  if (!hub) reject("this ThreadWorld has been moved from; pass a copy instead");
  return State::form(world_meeting("world/" + options.name, rank, hub->size(), options.timeout),
                     hub);
}

std::unique_ptr<Team> Team::subteam(std::span<const int> ranks, Duration timeout) const {
  state_->check_not_forked(kJoinStep);
  const ControlPage& control = state_->control;
  if (control.has_left(rank())) reject("a closed group has no subgroups; form them before closing");

  std::vector<int> members(ranks.begin(), ranks.end());
  std::ranges::sort(members);
  const int place = place_in_subgroup(ranks, rank(), size());

  const auto check_members = [&] {
    for (int index = 0; index < std::ssize(ranks); ++index) {
      check_can_join(ranks[index], ranks[index], index);
    }
  };
  // The key ignores the order, so that ranks which differ in it meet and are told so.
  const Meeting meeting{.key = concat(state_->id, '/', format_ranks(members)),
                        .rank = place,
                        .size = static_cast<int>(ranks.size()),
                        .terms = "a subgroup of " + format_ranks(ranks),
                        .timeout = timeout,
                        .while_waiting = check_members};
  if (state_->far_ranks) return state_->far_ranks->subteam(ranks, meeting);
  std::unique_ptr<Team> team = State::form(meeting, state_->hub);
  for (int& global : team->state_->global_ranks) global = state_->global_ranks[ranks[global]];
  return team;
}

void Team::check_can_join(int rank, int parent_rank, int new_rank) const {
  if (!state_->control.has_died(rank) && !state_->control.has_left(rank)) return;
  throw Error(ErrorCode::peer_lost,
              concat(kJoinStep, ": rank ", new_rank, " (rank ", parent_rank,
                     " of the parent group) has died or left; leave it out of the subgroup"),
              new_rank);
}

Membership::Outcome Team::agree_on_members(bool says_yes, Duration timeout) {
  const std::scoped_lock lock(state_->membership_mutex);
  if (state_->far_ranks) return state_->far_ranks->bulletin().agree_on_members(says_yes, timeout);
  return state_->membership.take(says_yes, timeout);
}

int Team::rank() const noexcept {
  return state_->context.rank;
}

int Team::size() const noexcept {
  return state_->control.size();
}

std::span<const int> Team::global_ranks() const noexcept {
  return state_->global_ranks;
}

bool Team::is_threads() const noexcept {
  return state_->hub != nullptr;
}

bool Team::spans_machines() const noexcept {
  return state_->far_ranks != nullptr;
}

void Team::run_step(std::string_view name, const StepOptions& options,
                    const std::function<void(Step&)>& body) {
  state_->check_not_forked(name);
  const std::scoped_lock lock(state_->step_mutex);
  detail::run_step(state_->context, name, options, body);
}

bool Team::is_gone(int rank) const noexcept {
  return state_->control.is_gone(rank);
}

bool Team::has_died(int rank) const noexcept {
  return state_->control.has_died(rank);
}

bool Team::has_left(int rank) const noexcept {
  return state_->control.has_left(rank);
}

Error Team::why_gone(int rank) const {
  return state_->control.why_gone(rank);
}

std::optional<Error> Team::failure_of(int rank) const {
  return state_->control.failure_of(rank);
}

void Team::announce_failure(const Error& error) noexcept {
  if (state_->is_forked_copy()) return;
  state_->control.mark_failed(rank(), error);
  if (state_->far_ranks) state_->far_ranks->spread_failure();
}

void Team::leave() noexcept {
  if (state_->is_forked_copy()) return;
  // First, so that no peer takes the end of the liveness lock or of a socket for a death.
  state_->control.mark_left(rank());
  if (state_->monitor) state_->monitor->stop();
  if (state_->far_ranks) state_->far_ranks->leave();
}

void Team::watch(std::function<void()> tick) {
  state_->check_not_forked("watching the group");
  state_->monitor->watch(std::move(tick));
}

std::byte* Team::notes(int rank) const noexcept {
  return state_->control.notes(rank);
}

void Team::publish_notes() const noexcept {
  if (state_->far_ranks && !state_->is_forked_copy()) state_->far_ranks->relay().publish_notes();
}

}  // namespace symmem::detail
