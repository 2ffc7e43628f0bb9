#include "group/hosts/forming.hpp"

#include <algorithm>
#include <cstring>
#include <functional>
#include <numeric>
#include <utility>

#include "backend/host/host_backend.hpp"
#include "bootstrap/meeting.hpp"
#include "bootstrap/store_meeting.hpp"
#include "group/failure/fault_text.hpp"
#include "group/group_state.hpp"
#include "group/hosts/flows.hpp"
#include "network/directory.hpp"
#include "network/mpi_engine.hpp"
#include "network/nccl_engine.hpp"
#include "support/rounding.hpp"
#include "support/wire.hpp"

namespace symmem::detail {
namespace {

/// One rank, about to meet the others.
struct Joiner {
  Directory directory;
  /// Ranks with different labels count as being on different hosts.
  int label;
  std::vector<int> global_ranks;
  /// Gives the engine for host memory; may be collective.
  std::function<std::shared_ptr<Engine>(const std::string& job)> open_engine;
  const GroupState* parent = nullptr;
};

std::vector<int> numbers_below(int size) {
  std::vector<int> numbers(size);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

std::shared_ptr<Engine> engine_of_launcher(Duration timeout) {
  const std::optional<Launch> launch = detect_launcher();
  if (launch && mpi::suits(*launch)) return mpi::engine(*launch, timeout);
  fail(ErrorCode::unavailable,
       "the ranks are on several hosts, and there is no engine to carry host memory between them; "
       "start them with mpirun or srun, or use symmem.torch");
}

Directory directory_of(const Launch& launch, const std::string& name, Duration timeout) {
  if (!launch.several_hosts.empty() && mpi::suits(launch)) {
    return mpi::directory(launch, name, timeout);
  }
  return Directory::in_team(Team::from_launch(launch, {timeout, name}), timeout);
}

std::string terms_of(const GroupOptions& options) {
  return concat(options.device.is_cuda() ? "a GPU, " : "host memory, ", options.lanes,
                " lanes and signal pads of ", options.signal_pad_bytes, " bytes");
}

std::shared_ptr<GroupState> form_team(const Joiner& joiner, const Survey& survey,
                                      const GroupOptions& options) {
  const Topology& topology = survey.topology;
  const bool spans_hosts = topology.host_count() > 1;
  if (spans_hosts && options.nccl_communicator != nullptr) {
    reject("a group across hosts makes its own NCCL communicators; pass none");
  }
  std::vector<int> global_ranks;
  for (const int rank : topology.ranks_of(topology.host())) {
    global_ranks.push_back(joiner.global_ranks[rank]);
  }
  // A team's errors call ranks by their places on this host.
  const auto while_waiting = [&] {
    try {
      if (joiner.directory.while_waiting) joiner.directory.while_waiting();
    } catch (const Error& error) {
      const bool is_near = error.code() == ErrorCode::peer_lost && error.rank() != Error::kNoRank &&
                           topology.is_near(error.rank());
      throw is_near ? death_error(topology.place_of(error.rank()))
                    : Error(error.code(), error.what());
    }
  };
  try {
    std::shared_ptr<GroupState> group = GroupState::form(
        Team::from_job(concat(survey.job, '/', topology.host()), topology.place_of(topology.rank()),
                       std::move(global_ranks), resolve_timeout(options), while_waiting),
        options, topology, joiner.parent);
    if (spans_hosts) group->hosts = std::make_unique<Hosts>(*group);
    return group;
  } catch (const Error& error) {
    throw topology.restate(error);
  }
}

std::shared_ptr<GroupState> form_on_any_hosts(const Joiner& joiner, const GroupOptions& options) {
  return naming_errors(kJoinStep, [&] {
    const Directory& directory = joiner.directory;
    const Survey survey = survey_hosts(directory, joiner.label, terms_of(options));
    std::shared_ptr<GroupState> group;
    directory.together([&] { group = form_team(joiner, survey, options); });
    if (!group->hosts) return group;

    Hosts& hosts = *group->hosts;
    const int queues = options.lanes * kQueuesPerLane;
    if (options.device.is_cuda()) {
      hosts.engine = nccl::make_engine(directory, options.device, queues, resolve_timeout(options));
    } else {
      directory.together([&] { hosts.engine = joiner.open_engine(survey.job); });
    }
    hosts.engine_name = hosts.engine->traits.name;
    hosts.global_ranks = joiner.global_ranks;
    const Hosts::Address own{hosts.engine->traits.address, hosts.engine->reserve_tags(queues)};
    for (const std::string& record : directory.gather(encode(own))) {
      decode(record, hosts.addresses.emplace_back());
    }
    group->log.info("this is rank ", directory.rank, " of ", directory.size, ", on ",
                    survey.topology.describe(survey.topology.host()), " of ",
                    survey.topology.host_count(), ", which are joined by ", hosts.engine_name);
    return group;
  });
}

std::shared_ptr<GroupState> form_on_one_host(std::unique_ptr<Team> team, GroupOptions options,
                                             EngineSource* source) {
  void* lent = source != nullptr ? source->lend_communicator() : nullptr;
  if (lent != nullptr) options.nccl_communicator = lent;
  std::shared_ptr<GroupState> group = GroupState::form(std::move(team), std::move(options));
  if (lent != nullptr) group->mapper->registry()->expect_sudden_end();
  return group;
}

/// A round should be long enough to fill the network, and leave each rank a page at least.
std::size_t size_of_areas(const GroupState& group) {
  constexpr std::size_t kLeastShare = 4 * kKiB;
  static_assert(sizeof(MergedSignatures) <= kLeastShare);
  return std::max((group.options.device.is_cuda() ? 8 : 1) * kMiB, kLeastShare * group.world_size);
}

}  // namespace

Hosts::Hosts(GroupState& group) : area_bytes(size_of_areas(group)), lanes(group.options.lanes) {
  const Duration timeout = resolve_timeout(group.options);
  const auto allocate = [](const Allocator& allocator, std::size_t bytes) {
    return allocator.allocate(round_up(bytes, allocator.granularity()));
  };
  group.team->run_step(kJoinStep, {.timeout = timeout}, [&](Step& step) {
    scratch =
        group.mapper->map(step, allocate(*group.allocator, lanes.size() * kAreas * 2 * area_bytes));
    const std::shared_ptr<Segment> own =
        allocate(*kHostBackend.make_allocator(Device::host()), lanes.size() * sizeof(RankState));
    std::memset(own->data(), 0, own->size());
    rank_states =
        kHostBackend.make_mapper(step, {*group.team, Device::host(), timeout})->map(step, own);
  });
}

bool may_span_hosts(const Launch& launch) {
  return !launch.several_hosts.empty() || (launch.size > 1 && team_label(launch.rank));
}

std::shared_ptr<GroupState> form_from_launch(const Launch& launch, const GroupOptions& options) {
  const Duration timeout = resolve_timeout(options);
  check_group_name(options.name);
  return form_on_any_hosts(
      {directory_of(launch, options.name, timeout), team_label(launch.rank).value_or(0),
       numbers_below(launch.size), [&](const std::string&) { return engine_of_launcher(timeout); }},
      options);
}

std::shared_ptr<GroupState> form_from_store(Store& store, int rank, int size,
                                            const GroupOptions& options,
                                            std::function<void()> while_waiting) {
  constexpr int kMostRanks = 1 << 16;
  if (size < 1 || size > kMostRanks) {
    reject("a group has 1 to ", kMaxRanks, " ranks on a host and ", kMostRanks, " in all, not ",
           size);
  }
  check_member(rank, size);
  check_group_name(options.name);
  const Duration timeout = resolve_timeout(options);
  const std::optional<int> label = team_label(rank);
  const StoreJob job = agree_on_job(
      store, {options.name, rank, size, world_size_terms(size), timeout, std::move(while_waiting)});
  auto* source = dynamic_cast<EngineSource*>(&store);
  if (!job.why_apart && !label && size <= kMaxRanks) {
    return form_on_one_host(
        Team::from_job(job.id, rank, numbers_below(size), timeout, job.while_waiting), options,
        source);
  }
  const auto open_engine = [&](const std::string& name) {
    const std::shared_ptr<Engine> engine =
        source != nullptr ? source->open_engine(name, rank, size, timeout) : nullptr;
    return engine ? engine : engine_of_launcher(timeout);
  };
  return form_on_any_hosts({Directory::in_store(store, job, rank, size, timeout), label.value_or(0),
                            numbers_below(size), open_engine},
                           options);
}

void check_can_join(const GroupState& parent, std::span<const int> ranks) {
  for (int index = 0; index < std::ssize(ranks); ++index) {
    const int rank = ranks[index];
    if (rank == parent.world_rank || !parent.topology.is_near(rank)) continue;
    parent.team->check_can_join(parent.topology.place_of(rank), rank, index);
  }
}

std::shared_ptr<GroupState> form_subgroup(GroupState& parent, std::span<const int> ranks) {
  const Topology& topology = parent.topology;
  const int own = place_in_subgroup(ranks, topology.rank(), topology.size());
  std::vector<int> places;
  std::vector<int> global_ranks;
  for (const int rank : ranks) {
    if (topology.is_near(rank)) places.push_back(topology.place_of(rank));
    global_ranks.push_back(parent.hosts->global_ranks[rank]);
  }
  if (places.size() == ranks.size()) return parent.form_part(places, parent.options);

  // The members talk as on the parent's lane 0, where none of them has a transfer outstanding.
  const auto transfer_all = [&](std::span<const Transfer> transfers) {
    std::vector<Flow> flows;
    for (const auto& [direction, peer, data, bytes, tag] : transfers) {
      flows.push_back({direction, ranks[peer], {Rows::flat(data, bytes)}});
    }
    try {
      HostsCall call = HostsCall::for_set_up(parent, resolve_timeout(parent.options));
      pass_flows(call, flows, ranks.size());
    } catch (const Error& error) {
      parent.supervisor->fail(error);
      throw;
    }
  };
  Directory directory = Directory::by_transfers(transfer_all, own, static_cast<int>(ranks.size()));
  directory.while_waiting = [&] { check_can_join(parent, ranks); };
  return form_on_any_hosts({std::move(directory), topology.host(), std::move(global_ranks),
                            [&](const std::string&) { return parent.hosts->engine; }, &parent},
                           parent.options);
}

Topology survey_launch(const Launch& launch, Duration timeout) {
  return survey_hosts(directory_of(launch, "survey", timeout), team_label(launch.rank).value_or(0),
                      "a survey")
      .topology;
}

}  // namespace symmem::detail
