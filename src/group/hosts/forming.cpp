#include "group/hosts/forming.hpp"

#include <functional>
#include <map>
#include <mutex>
#include <utility>

#include "bootstrap/board/directory.hpp"
#include "bootstrap/meeting.hpp"
#include "bootstrap/store_meeting.hpp"
#include "group/failure/fault_text.hpp"
#include "group/group_state.hpp"
#include "group/hosts/fabric_survey.hpp"
#include "group/hosts/lookout.hpp"
#include "network/mpi_engine.hpp"
#include "support/digest.hpp"
#include "support/wire.hpp"

namespace symmem::detail {
namespace {

/// One rank, about to meet the others.
struct Joiner {
  Directory directory;
  /// For the group to keep; may be null.
  std::shared_ptr<Board> board;
  /// Ranks with different labels count as being on different hosts.
  int label;
  std::vector<int> global_ranks;
  /// Gives the engine for host memory; may be collective.
  std::function<std::shared_ptr<Engine>(const std::string& job)> open_engine;
  const GroupState* parent = nullptr;
};

std::shared_ptr<Engine> engine_of_launcher(Duration timeout) {
  const std::optional<Launch> launch = detect_launcher();
  if (launch && mpi::suits(*launch)) return mpi::join(*launch, timeout).engine;
  fail(ErrorCode::unavailable,
       "the ranks are on several hosts, and there is no engine to carry host memory between them; "
       "start them with mpirun or srun, or use symmem.torch");
}

/// With a count, so that what an earlier meeting has left on a board is not taken for this one's.
std::string next_name(const std::string& name, int rank) {
  static std::mutex mutex;
  static auto& counts = *new std::map<std::pair<std::string, int>, int>;
  const std::scoped_lock lock(mutex);
  return concat(name, '/', counts[{name, rank}]++);
}

Joiner joiner_of(const Launch& launch, const std::string& name, Duration timeout) {
  const bool uses_mpi = !launch.several_hosts.empty() && mpi::suits(launch);
  const std::shared_ptr<Board> board =
      uses_mpi ? mpi::join(launch, timeout).board
               : Board::in_team(Team::from_launch(launch, {timeout, name}), timeout);
  const auto check_ranks = [board, size = launch.size] {
    for (int rank = 0; rank < size; ++rank) {
      if (board->has_died(rank)) throw death_error(rank);
    }
  };
  return {Directory::on_board(board, uses_mpi ? next_name(name, launch.rank) : name,
                              numbers_below(launch.size), launch.rank, timeout, check_ranks),
          board, team_label(launch.rank).value_or(0), numbers_below(launch.size),
          [timeout](const std::string&) { return engine_of_launcher(timeout); }};
}

/// One byte to and from each rank of another host that the queue serves.
std::vector<Transfer> first_transfers(const GroupState& group, int number) {
  const auto queue = static_cast<Queue>(number % kQueuesPerLane);
  const bool goes_up = queue == Queue::up || queue == Queue::tagged_up;
  std::byte* bytes = group.hosts->area(group.rank, 0, Area::staged, 0);
  std::vector<Transfer> transfers;
  for (int peer = 0; peer < group.world_size; ++peer) {
    for (const Direction direction : {Direction::receive, Direction::send}) {
      const bool sends = direction == Direction::send;
      const bool is_its_way =
          queue == Queue::collectives || goes_up == (sends == (peer > group.world_rank));
      if (group.topology.is_near(peer) || !is_its_way) continue;
      transfers.push_back({direction, peer, bytes + (sends ? 0 : (peer + 1) * kLinePair), 1});
    }
  }
  return transfers;
}

std::string terms_of(const GroupOptions& options) {
  return concat(options.device.is_cuda() ? "a GPU, " : "host memory, ", options.lanes,
                " lanes and signal pads of ", options.signal_pad_bytes, " bytes");
}

/// With a `fabric`, this rank's host may be several machines.
std::shared_ptr<GroupState> form_team(const Joiner& joiner, const Survey& survey,
                                      const GroupOptions& options, const Fabric* fabric = nullptr) {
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
  const auto size = static_cast<int>(global_ranks.size());
  const Meeting meeting{concat(survey.job, '/', topology.host()),
                        topology.place_of(topology.rank()),
                        size,
                        world_size_terms(size),
                        resolve_timeout(options),
                        while_waiting};
  try {
    std::shared_ptr<GroupState> group =
        GroupState::form(fabric != nullptr ? Team::on_fabric(*fabric, meeting, global_ranks)
                                           : Team::from_job(meeting.key, meeting.rank, global_ranks,
                                                            meeting.timeout, while_waiting),
                         options, topology, joiner.parent);
    if (spans_hosts) group->hosts = std::make_unique<Hosts>(*group);
    return group;
  } catch (const BrokenLinks&) {
    throw;
  } catch (const Error& error) {
    throw topology.restate(error);
  }
}

/// Collective. Teams that span machines, if any can be formed; else null on all ranks.
std::shared_ptr<GroupState> form_team_on_fabric(const Joiner& joiner, const Survey& machines,
                                                GroupOptions options) {
  const std::optional<FabricSurvey> found =
      survey_fabric(joiner.directory, machines.topology, joiner.label, joiner.board,
                    joiner.global_ranks, options);
  if (!found) return nullptr;
  // Another backend would only try the same handles again.
  options.backend = Backend::cuda;
  std::shared_ptr<GroupState> group;
  try {
    joiner.directory.together([&] {
      group =
          form_team(joiner, {found->topology, machines.job + "/fabric"}, options, &found->fabric);
      return "";
    });
  } catch (const Error& error) {
    if (error.code() != ErrorCode::unavailable && error.code() != ErrorCode::system) throw;
    Log::from_environment(concat("rank ", joiner.directory.rank))
        .info("the machines form a team each, as their fabric does not work: ", error.what());
    return nullptr;
  }
  if (group->team->spans_machines()) group->log.info("its team spans machines, by fabric handles");
  return group;
}

std::shared_ptr<GroupState> form_around(const Joiner& joiner, const GroupOptions& options,
                                        const std::string& fault);

std::shared_ptr<GroupState> form_on_any_hosts(const Joiner& joiner, const GroupOptions& options) {
  return naming_errors(kJoinStep, [&] {
    const Directory& directory = joiner.directory;
    const Survey survey = survey_hosts(directory, joiner.label, terms_of(options));
    std::shared_ptr<GroupState> group = form_team_on_fabric(joiner, survey, options);
    int part = 0;
    const auto form_or_say_why = [&]() -> std::string {
      try {
        group = form_team(joiner, survey, options);
        return "";
      } catch (const BrokenLinks& broken) {
        part = broken.part;
        return broken.what();
      }
    };
    std::vector<std::string> faults;
    if (!group) faults = directory.together(form_or_say_why);
    for (const std::string& fault : faults) {
      if (fault.empty()) continue;
      group = nullptr;
      Joiner apart = joiner;
      apart.label = survey.topology.ranks_of(survey.topology.host())[part];
      return form_around(apart, options, fault);
    }
    if (!group->hosts) return group;

    Hosts& hosts = *group->hosts;
    const int queues = options.lanes * kQueuesPerLane;
    if (options.device.is_cuda()) {
      const auto engine =
          StreamEngine::open(directory, options.device, queues, hosts.scratch,
                             [&](int queue) { return first_transfers(*group, queue); });
      hosts.stream_engine = engine.get();
      hosts.engine = engine;
    }
    const auto find_address = [&] {
      if (!hosts.engine) hosts.engine = joiner.open_engine(survey.job);
      return encode(Hosts::Address{hosts.engine->address, hosts.engine->reserve_tags(queues)});
    };
    for (const std::string& record : directory.together(find_address)) {
      decode(record, hosts.addresses.emplace_back());
    }
    hosts.engine_name = hosts.engine->name;
    hosts.global_ranks = joiner.global_ranks;
    hosts.board = joiner.board;
    hosts.job = survey.job;
    if (hosts.board) {
      hosts.bulletin = std::make_unique<Bulletin>(hosts.board, hosts.job, hosts.global_ranks,
                                                  directory.rank, directory.timeout, group->log);
    }
    hosts.lookout = std::make_unique<Lookout>(hosts);
    group->lookout = hosts.lookout.get();
    group->log.info("this is rank ", directory.rank, " of ", directory.size, ", on ",
                    group->topology.describe(group->topology.host()), " of ",
                    group->topology.host_count(), ", which are joined by ", hosts.engine_name);
    return group;
  });
}

/// With labels that keep the ends of every broken link apart.
std::shared_ptr<GroupState> form_around(const Joiner& joiner, const GroupOptions& options,
                                        const std::string& fault) {
  try {
    std::shared_ptr<GroupState> group = form_on_any_hosts(joiner, options);
    group->backend_reason += concat("; NCCL joins the ranks, since ", fault);
    group->log.info(group->backend_reason);
    return group;
  } catch (const Error& error) {
    throw Error(error.code(), concat(error.what(), ". It needed NCCL since ", fault), error.rank());
  }
}

std::shared_ptr<GroupState> form_on_one_host(std::unique_ptr<Team> team, GroupOptions options,
                                             EngineSource* source) {
  void* lent = source != nullptr ? source->lend_communicator() : nullptr;
  if (lent != nullptr) options.nccl_communicator = lent;
  std::shared_ptr<GroupState> group = GroupState::form(std::move(team), std::move(options));
  if (lent != nullptr) group->mapper->registry()->expect_sudden_end();
  return group;
}

}  // namespace

std::shared_ptr<GroupState> form_apart(const Team& team, const GroupOptions& options,
                                       const BrokenLinks& broken) {
  const Duration timeout = resolve_timeout(options);
  const std::vector<int> ranks = numbers_below(team.size());
  const std::shared_ptr<Board> board = Board::in_team(team.subteam(ranks, timeout), timeout);
  const auto check_ranks = [board, ranks] {
    for (const int rank : ranks) {
      if (board->has_died(rank)) throw death_error(rank);
    }
  };
  return form_around({Directory::on_board(board, "apart", ranks, team.rank(), timeout, check_ranks),
                      board, broken.part, ranks, nullptr},
                     options, broken.what());
}

bool may_span_hosts(const Launch& launch) {
  return !launch.several_hosts.empty() || (launch.size > 1 && team_label(launch.rank));
}

std::shared_ptr<GroupState> form_from_launch(const Launch& launch, const GroupOptions& options) {
  check_group_name(options.name);
  return form_on_any_hosts(joiner_of(launch, options.name, resolve_timeout(options)), options);
}

std::shared_ptr<GroupState> form_from_store(const std::shared_ptr<Store>& store, int rank, int size,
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
  auto* source = dynamic_cast<EngineSource*>(store.get());
  const std::optional<int> label =
      team_label(source != nullptr ? source->world_rank().value_or(rank) : rank);
  const StoreJob job = agree_on_job(*store, {options.name, rank, size, world_size_terms(size),
                                             timeout, std::move(while_waiting)});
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
  const std::shared_ptr<Board> board = Board::in_store(store);
  if (source != nullptr) board->await = [source](const auto& wait) { source->await(wait); };
  return form_on_any_hosts(
      {Directory::on_board(board, job.id, numbers_below(size), rank, timeout, job.while_waiting),
       store.use_count() != 0 ? board : nullptr, label.value_or(0), numbers_below(size),
       open_engine},
      options);
}

void check_can_join(const GroupState& parent, std::span<const int> ranks) {
  for (int index = 0; index < std::ssize(ranks); ++index) {
    const int rank = ranks[index];
    if (rank == parent.world_rank || !parent.topology.is_near(rank)) continue;
    parent.team->check_can_join(parent.topology.place_of(rank), rank, index);
  }
}

std::shared_ptr<GroupState> form_subgroup(GroupState& parent, std::span<const int> ranks,
                                          const GroupOptions& options) {
  if (!parent.hosts) return parent.form_part(ranks, options);
  Hosts& hosts = *parent.hosts;
  const int own = place_in_subgroup(ranks, parent.world_rank, parent.world_size);
  const auto size = static_cast<int>(ranks.size());
  std::vector<int> places;
  std::vector<int> global_ranks;
  std::uint64_t digest = hosts.bulletin ? hosts.bulletin->open_round() : 0;
  for (const int rank : ranks) {
    if (parent.topology.is_near(rank)) places.push_back(parent.topology.place_of(rank));
    global_ranks.push_back(hosts.global_ranks[rank]);
    digest = digest_of(digest, rank);
  }
  if (places.size() == ranks.size()) return parent.form_part(places, options);

  const auto check_ranks = [&] {
    check_can_join(parent, ranks);
    for (int index = 0; hosts.bulletin && index < size; ++index) {
      if (hosts.bulletin->is_dead(ranks[index])) throw death_error(index);
    }
  };
  const Duration timeout = *options.timeout;
  const auto gather = [&](const std::string& record) {
    return hosts.gather(ranks, kJoinStep, record, timeout);
  };
  Directory directory{own, size, timeout, gather, check_ranks};
  // After a failure the engine is of no more use.
  if (hosts.board && parent.supervisor->failure() && !parent.supervisor->is_closed()) {
    const std::string name = next_name(concat(hosts.job, '/', digest), parent.world_rank);
    directory = Directory::on_board(hosts.board, name, global_ranks, own, timeout, check_ranks);
  }
  const auto same_engine = [&](const std::string&) { return hosts.engine; };
  return form_on_any_hosts(
      {directory, hosts.board, parent.topology.host(), global_ranks, same_engine, &parent},
      options);
}

Topology survey_launch(const Launch& launch, Duration timeout) {
  const Joiner joiner = joiner_of(launch, "survey", timeout);
  return survey_hosts(joiner.directory, joiner.label, "a survey").topology;
}

}  // namespace symmem::detail
