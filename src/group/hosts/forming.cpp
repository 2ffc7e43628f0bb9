#include "group/hosts/forming.hpp"

#include <algorithm>
#include <functional>
#include <map>
#include <mutex>
#include <numeric>
#include <set>
#include <thread>
#include <utility>

#include "bootstrap/meeting.hpp"
#include "bootstrap/store_meeting.hpp"
#include "group/failure/fault_text.hpp"
#include "group/group_state.hpp"
#include "group/hosts/lookout.hpp"
#include "network/directory.hpp"
#include "network/mpi_engine.hpp"
#include "network/nccl_engine.hpp"
#include "network/polling.hpp"
#include "support/digest.hpp"
#include "support/text.hpp"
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
      uses_mpi ? mpi::board(launch, timeout)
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
      const auto engine =
          StreamEngine::open(directory, options.device, queues, hosts.scratch,
                             [&](int queue) { return first_transfers(*group, queue); });
      hosts.stream_engine = engine.get();
      hosts.engine = engine;
    } else {
      directory.together([&] { hosts.engine = joiner.open_engine(survey.job); });
    }
    hosts.engine_name = hosts.engine->name;
    hosts.global_ranks = joiner.global_ranks;
    const Hosts::Address own{hosts.engine->address, hosts.engine->reserve_tags(queues)};
    for (const std::string& record : directory.gather(encode(own))) {
      decode(record, hosts.addresses.emplace_back());
    }
    hosts.board = joiner.board;
    hosts.job = survey.job;
    hosts.lookout = std::make_unique<Lookout>(hosts);
    group->lookout = hosts.lookout.get();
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

/// Those ranks of the parent's meet through the directory, or else through its board.
std::shared_ptr<GroupState> form_of(GroupState& parent, std::span<const int> ranks,
                                    const GroupOptions& options, std::optional<Directory> directory,
                                    const std::string& name,
                                    const std::function<void()>& while_waiting) {
  const Hosts& hosts = *parent.hosts;
  const int own = place_in_subgroup(ranks, parent.world_rank, parent.world_size);
  std::vector<int> global_ranks;
  for (const int rank : ranks) global_ranks.push_back(hosts.global_ranks[rank]);
  if (directory) directory->while_waiting = while_waiting;
  if (!directory) {
    directory =
        Directory::on_board(hosts.board, name, global_ranks, own, *options.timeout, while_waiting);
  }
  return form_on_any_hosts(
      {std::move(*directory), hosts.board, parent.topology.host(), global_ranks,
       [&](const std::string&) { return hosts.engine; }, &parent},
      options);
}

/// Tells which ranks of a failed group are dead: their pulses on the board have stopped.
class Pulses {
 public:
  explicit Pulses(const Hosts& hosts) noexcept : hosts_(hosts) {}

  bool is_dead(int rank) {
    constexpr std::chrono::seconds kLongestSilence{3};
    if (rank == hosts_.group.world_rank || !hosts_.board->outlives_ranks) return false;
    if (hosts_.board->has_died(hosts_.global_ranks[rank])) return true;
    const auto now = std::chrono::steady_clock::now();
    Last& last = ranks_.try_emplace(rank, Last{std::nullopt, now, {}}).first->second;
    if (now - last.read > Lookout::kInterval) {
      const auto pulse = hosts_.board->read(Lookout::pulse_key(hosts_.job, rank));
      if (std::exchange(last.pulse, pulse) != pulse) last.changed = now;
      last.read = now;
    }
    return last.read - last.changed > kLongestSilence;
  }

 private:
  struct Last {
    std::optional<std::string> pulse;
    std::chrono::steady_clock::time_point changed;
    std::chrono::steady_clock::time_point read;
  };

  const Hosts& hosts_;
  std::map<int, Last> ranks_;
};

}  // namespace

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

std::shared_ptr<GroupState> form_subgroup(GroupState& parent, std::span<const int> ranks) {
  const Topology& topology = parent.topology;
  const int own = place_in_subgroup(ranks, topology.rank(), topology.size());
  std::vector<int> places;
  std::uint64_t digest = 0;
  for (const int rank : ranks) {
    if (topology.is_near(rank)) places.push_back(topology.place_of(rank));
    digest = digest_of(digest, rank);
  }
  if (places.size() == ranks.size()) return parent.form_part(places, parent.options);

  Hosts& hosts = *parent.hosts;
  const auto check_ranks = [&] { check_can_join(parent, ranks); };
  if (hosts.board && parent.supervisor->failure() && !parent.supervisor->is_closed()) {
    const std::string name = next_name(concat(hosts.job, '/', digest), topology.rank());
    return form_of(parent, ranks, parent.options, std::nullopt, name, check_ranks);
  }
  // The members talk as on the parent's lane 0, where none of them has a transfer outstanding.
  const Duration timeout = *parent.options.timeout;
  const auto transfer_all = [&](std::string& table, std::vector<Transfer> transfers) {
    for (Transfer& transfer : transfers) transfer.peer = ranks[transfer.peer];
    hosts.transfer_now(table, std::move(transfers), timeout);
  };
  return form_of(
      parent, ranks, parent.options,
      Directory::by_transfers(transfer_all, own, static_cast<int>(ranks.size()), timeout), {},
      check_ranks);
}

// The lowest rank that is neither dead nor late lists the members. Forming their group needs them
// all, so it has one outcome for all; after a death they try again.
std::shared_ptr<GroupState> form_of_survivors(GroupState& parent, const GroupOptions& options,
                                              Duration patience) {
  const Hosts& hosts = *parent.hosts;
  Board& board = *hosts.board;
  const int own = parent.world_rank;
  Pulses pulses(hosts);
  for (std::vector<int> members = numbers_below(parent.world_size);; patience = *options.timeout) {
    const std::string name = next_name(hosts.job + "/shrink", own);
    board.post(concat(name, "/here/", own), "1", hosts.global_ranks);
    std::set<int> here;
    const Deadline deadline(patience);
    std::optional<std::string> decision;
    for (; !(decision = board.read(name)); std::this_thread::sleep_for(kPollInterval)) {
      throw_if_interrupted();
      const bool is_late = deadline.has_passed();
      std::vector<int> present;
      bool is_known = true;
      for (const int rank : members) {
        if (pulses.is_dead(rank)) continue;
        if (!here.contains(rank) && board.read(concat(name, "/here/", rank))) here.insert(rank);
        if (here.contains(rank)) present.push_back(rank);
        is_known = is_known && (is_late || here.contains(rank));
        if (rank < own && here.contains(rank)) break;
      }
      if (is_known && present.front() == own && !board.read(name)) {
        board.post(name, encode(present), hosts.global_ranks);
      }
    }
    decode(*decision, members);
    if (std::ranges::count(members, own) == 0) {
      fail(ErrorCode::timeout, format_ranks(members), " went on without rank ", own,
           ", which came too late; give them more patience");
    }
    parent.log.info("shrinking to ", format_ranks(members));
    const auto check_ranks = [&] {
      for (int index = 0; index < std::ssize(members); ++index) {
        if (pulses.is_dead(members[index])) throw death_error(index);
      }
    };
    try {
      return form_of(parent, members, options, std::nullopt, name, check_ranks);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::peer_lost) throw;
    }
  }
}

Topology survey_launch(const Launch& launch, Duration timeout) {
  const Joiner joiner = joiner_of(launch, "survey", timeout);
  return survey_hosts(joiner.directory, joiner.label, "a survey").topology;
}

}  // namespace symmem::detail
