#include <symmem/group.hpp>

#include <array>
#include <functional>
#include <utility>
#include <vector>

#include "api/bindings.hpp"
#include "bootstrap/interruption.hpp"
#include "bootstrap/launch/launcher.hpp"
#include "bootstrap/meeting.hpp"
#include "group/failure/fault_text.hpp"
#include "group/group_access.hpp"
#include "group/group_state.hpp"
#include "group/hosts/forming.hpp"
#include "support/errors.hpp"

namespace symmem {
namespace {

using detail::GroupState;
using detail::Team;

/// A rank that cannot go on must still meet its peers, or they would wait for it in vain.
template <class Join>
[[noreturn]] void fail_with_peers(const Error& error, const GroupOptions& options, Join join) {
  try {
    join({std::chrono::seconds(2), options.name})->announce_failure(error);
  } catch (const Error&) {
    throw Error(error);
  }
  throw Error(error);
}

template <class Join>
GroupOptions with_timeout(const GroupOptions& options, Join join) {
  GroupOptions resolved = options;
  try {
    resolved.timeout = detail::resolve_timeout(options);
  } catch (const Error& error) {
    fail_with_peers(error, options, join);
  }
  return resolved;
}

std::optional<detail::Launch> find_launch(const GroupOptions& options) {
  try {
    return detail::detect_launcher();
  } catch (const detail::LaunchConflict& conflict) {
    if (!conflict.waiting_peers) throw Error(conflict);
    fail_with_peers(conflict, options, [&](const detail::JoinOptions& join) {
      return Team::from_launch(*conflict.waiting_peers, join);
    });
  }
}

template <class Join>
std::shared_ptr<GroupState> form(const GroupOptions& options, Join join) {
  const GroupOptions resolved = with_timeout(options, join);
  return GroupState::form(join({detail::resolve_timeout(resolved), options.name}), resolved);
}

std::shared_ptr<GroupState> form_through(const std::shared_ptr<Store>& store, int rank, int size,
                                         const GroupOptions& options,
                                         std::function<void()> while_waiting) {
  const auto join = [&](const detail::JoinOptions& terms) {
    return Team::from_store(*store, rank, size, terms);
  };
  return detail::form_from_store(store, rank, size, with_timeout(options, join),
                                 std::move(while_waiting));
}

}  // namespace

ThreadWorld::ThreadWorld(int size) : hub_(Team::make_hub(size)) {}

Group::Group(std::shared_ptr<GroupState> state) noexcept : state_(std::move(state)) {}

Group Group::from_environment(const GroupOptions& options) {
  const std::optional<detail::Launch> launch = find_launch(options);
  if (launch && detail::may_span_hosts(*launch)) {
    return Group(detail::form_from_launch(*launch, options));
  }
  return Group(form(options, Team::from_environment));
}

Group detail::GroupAccess::from_environment_unsplit(const GroupOptions& options) {
  const std::optional<Launch> launch = find_launch(options);
  if (launch && !launch->several_hosts.empty()) return Group::from_environment(options);
  return Group(form(options, Team::from_environment));
}

Group Group::from_store(Store& store, int rank, int size, const GroupOptions& options) {
  // The pointer owns nothing, so the group does not keep it.
  return from_store({std::shared_ptr<Store>(), &store}, rank, size, options);
}

Group Group::from_store(const std::shared_ptr<Store>& store, int rank, int size,
                        const GroupOptions& options) {
  if (store == nullptr) detail::reject("from_store: the store is null");
  return Group(form_through(store, rank, size, options, nullptr));
}

Group detail::from_store_within(const Group& parent, std::span<const int> ranks,
                                const std::shared_ptr<Store>& store, int rank,
                                const GroupOptions& options) {
  const GroupState& state = GroupAccess::state(parent);
  for (const int member : ranks) check_member(member, parent.size());
  return GroupAccess::group_of(
      form_through(store, rank, static_cast<int>(ranks.size()), options, [&] {
        if (!state.supervisor->is_closed()) check_can_join(state, ranks);
      }));
}

Group Group::from_threads(const ThreadWorld& world, int rank, const GroupOptions& options) {
  return Group(form(options, [&](const detail::JoinOptions& join) {
    return Team::from_threads(world.hub_, rank, join);
  }));
}

Group Group::subgroup(std::span<const int> ranks) const {
  return Group(detail::form_subgroup(*state_, ranks, state_->options));
}

Group Group::local_team() const {
  return subgroup(state_->topology.ranks_of(state_->topology.host()));
}

Group Group::cross_team() const {
  const detail::Topology& topology = state_->topology;
  std::vector<int> ranks;
  for (int host = 0; host < topology.host_count(); ++host) {
    const std::vector<int>& team = topology.ranks_of(host);
    if (state_->rank < std::ssize(team)) ranks.push_back(team[state_->rank]);
  }
  return subgroup(ranks);
}

int Group::rank() const noexcept {
  return state_->world_rank;
}

int Group::size() const noexcept {
  return state_->world_size;
}

std::span<const int> Group::global_ranks() const noexcept {
  return state_->hosts ? state_->hosts->global_ranks : state_->team->global_ranks();
}

std::span<const int> Group::hosts() const noexcept {
  return state_->topology.hosts();
}

std::string_view Group::engine() const noexcept {
  return state_->hosts ? state_->hosts->engine_name : "";
}

Device Group::device() const noexcept {
  return state_->options.device;
}

Backend Group::backend() const noexcept {
  return state_->options.backend;
}

std::string_view Group::backend_reason() const noexcept {
  return state_->backend_reason;
}

void* Group::nccl_communicator() const noexcept {
  const detail::Registry* registry = state_->mapper->registry();
  return registry != nullptr && !state_->hosts ? registry->communicator() : nullptr;
}

Pool Group::pool() const {
  return Pool(state_->pool);
}

void Group::suspend(Contents contents, const Options& options) const {
  state_->suspension->suspend(contents, options);
}

void Group::resume(const Options& options) const {
  state_->suspension->resume(options);
}

bool Group::is_suspended() const noexcept {
  return state_->supervisor->is_suspended();
}

void Group::check() const {
  state_->supervisor->check("check");
  state_->supervisor->check_expiry("");
}

void Group::synchronize(Stream stream) const {
  const detail::Runtime& runtime = state_->runtime();
  if (runtime.capture_of(stream) != 0) {
    detail::reject("synchronize: a graph is being captured; end the capture first");
  }
  try {
    if (device().is_cuda() && detail::can_be_interrupted()) {
      detail::QueuedWork work(runtime);
      work.mark(stream);
      state_->wait_for(work);
    }
    runtime.synchronize(stream);
  } catch (const Error& error) {
    state_->supervisor->fail({error.code(),
                              detail::concat("the GPU of rank ", rank(), " failed: ", error.what()),
                              rank()});
  }
  state_->supervisor->check("synchronize");
  state_->supervisor->check_expiry("");
}

void Group::abort(std::string_view reason) const {
  state_->supervisor->fail(
      {ErrorCode::aborted,
       detail::concat("rank ", rank(), " aborted the group", reason.empty() ? "" : ": ", reason),
       rank()});
}

void Group::close() const {
  state_->close();
}

int local_rank() {
  return detail::launcher_local_rank();
}

detail::Site detail::GroupAccess::site(const Group& group) noexcept {
  return state(group).site;
}

const detail::Geometry& detail::GroupAccess::geometry(const Group& group) noexcept {
  return state(group).executor->geometry();
}

detail::GpuLinks detail::GroupAccess::try_links(const Group& group, Device device) {
  GroupState& own = state(group);
  GpuLinks links;
  own.set_up(
      "try_links", {},
      [&](Step& step) {
        links = detail::try_links(step, {*own.team, device, *own.options.timeout});
      },
      [] {});
  return links;
}

void detail::GroupAccess::set_epoch(const Group& group, std::uint64_t epoch) {
  const LaneHeader header{epoch << kCallShift, 0, epoch << kCallShift};
  Lanes& lanes = *state(group).lanes;
  for (int lane = 0; lane < lanes.count(); ++lane) {
    state(group).runtime().copy_now(&header, lanes[lane].own, sizeof(header));
  }
}

}  // namespace symmem
