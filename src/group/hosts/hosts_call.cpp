#include "group/hosts/hosts_call.hpp"

#include <algorithm>
#include <array>
#include <set>
#include <string>
#include <utility>

#include "exec/plan.hpp"
#include "group/group_access.hpp"
#include "group/group_state.hpp"
#include "group/requests/started_calls.hpp"
#include "network/polling.hpp"
#include "support/rounding.hpp"
#include "support/text.hpp"

namespace symmem::detail {
namespace {

std::unique_lock<std::mutex> lock_lane(HostsLane& lane) {
  if (!is_inside_wait()) return std::unique_lock(lane.mutex);
  std::unique_lock lock(lane.mutex, std::try_to_lock);
  if (!lock) reject("this thread is waiting in another call; finish that first");
  return lock;
}

}  // namespace

HostsCall HostsCall::for_set_up(GroupState& group, Duration timeout) {
  if (StartedCalls* started = (*group.lanes)[0].started) started->drain();
  return {group, {.stream = group.runtime().service_stream(), .timeout = timeout}};
}

HostsCall::HostsCall(GroupState& group, const Options& options)
    : group_(group),
      hosts_(*group.hosts),
      options_(options),
      timeout_(group.watch(options).timeout_ns),
      lock_(lock_lane(hosts_.lanes[options.lane])) {
  check_health();
}

const Topology& HostsCall::topology() const noexcept {
  return group_.topology;
}

std::byte* HostsCall::area(int rank, Area which, std::size_t round) const noexcept {
  return hosts_.area(topology().place_of(rank), options_.lane, which, round);
}

RankState& HostsCall::rank_state(int rank) const noexcept {
  return hosts_.rank_state(topology().place_of(rank), options_.lane);
}

const Group& HostsCall::self_group() const {
  std::optional<Group>& group = hosts_.lanes[options_.lane].self_group;
  if (!group) {
    const Device device = group_.options.device;
    const GroupOptions options{.device = device,
                               .backend = device.is_cuda() ? Backend::cuda : Backend::host,
                               .timeout = group_.options.timeout};
    group = GroupAccess::group_of(GroupState::form(
        Team::from_threads(Team::make_hub(1), 0, {timeout_}), options, std::nullopt, &group_));
  }
  return *group;
}

void HostsCall::check_health() const {
  if (!group_.supervisor->is_healthy()) group_.supervisor->check("");
}

// Release and acquire: what a rank wrote to its rank_state and scratch comes before its peers'
// reads.
void HostsCall::meet() {
  using namespace device::detail;
  drain();
  std::uint64_t& own = rank_state(topology().rank()).meetings;
  const std::uint64_t meeting = own + 1;
  store_release(&own, meeting);
  for (const int rank : topology().ranks_of(topology().host())) {
    const RankState& theirs = rank_state(rank);
    const int place = topology().place_of(rank);
    const bool has_come = poll_until(timeout_, [&] {
      // Read first: a rank may arrive, and leave the group straight after.
      const bool is_gone = group_.team->is_gone(place);
      if (load_acquire(&theirs.meetings) >= meeting) return true;
      if (is_gone) throw group_.why_gone(place);
      check_health();
      make_progress();
      return false;
    });
    if (has_come) continue;
    // Relaxed: it only chooses whom to blame.
    const std::uint32_t awaited = load_relaxed(&theirs.awaited);
    throw silence_of(std::array{awaited == 0 ? rank : static_cast<int>(awaited - 1)});
  }
}

std::size_t HostsCall::post(std::vector<Transfer> transfers) {
  if (transfers.empty()) return posted_;
  drain();
  // Receives first: a missing one says more about who is late than a send that is held up.
  std::ranges::stable_sort(transfers, {}, &Transfer::direction);
  const int offset = options_.lane * kQueuesPerLane;
  const int queue = hosts_.addresses[topology().rank()].first_tag + offset;
  Posted posted;
  for (Transfer& transfer : transfers) {
    const Hosts::Address& address = hosts_.addresses[transfer.peer];
    posted.ranks.push_back(std::exchange(transfer.peer, address.peer));
    transfer.tag = transfer.direction == Direction::send ? address.first_tag + offset : queue;
  }
  posted.batch = hosts_.engine->start(queue, transfers, hosts_.scratch);
  pending_.push_back(std::move(posted));
  return ++posted_;
}

void HostsCall::await(std::size_t ticket) {
  std::uint32_t& awaited = rank_state(topology().rank()).awaited;
  const bool has_ended = poll_until(timeout_, [&] {
    make_progress();
    if (posted_ - pending_.size() >= ticket) return true;
    check_health();
    // Relaxed: it only tells this host's other ranks whom to blame.
    device::detail::store_relaxed(&awaited, static_cast<std::uint32_t>(suspects().front() + 1));
    return false;
  });
  if (!has_ended) throw silence_of(suspects());
  device::detail::store_relaxed(&awaited, 0U);
}

void HostsCall::make_progress() {
  for (; !pending_.empty(); pending_.pop_front()) {
    Posted& oldest = pending_.front();
    const BatchState state = oldest.batch->poll();
    oldest.finished = state.finished;
    if (state.finished == oldest.ranks.size()) continue;
    if (state.failure.empty()) return;
    const int rank = suspects().front();
    throw Error(ErrorCode::peer_lost,
                concat("the connection to ", topology().describe(topology().hosts()[rank]),
                       hosts_.engine->traits.follows_each_transfer ? "" : " or another host",
                       " is lost; ", hosts_.engine_name, " says: ", state.failure),
                rank);
  }
}

/// The ranks that may be holding up the oldest batch.
std::span<const int> HostsCall::suspects() const {
  const std::span ranks = std::span(pending_.front().ranks).subspan(pending_.front().finished);
  return hosts_.engine->traits.follows_each_transfer ? ranks.first(1) : ranks;
}

Error HostsCall::silence_of(std::span<const int> ranks) const {
  const int rank = ranks.front();
  const std::string within = concat(" within ", format_duration(timeout_));
  if (topology().is_near(rank)) {
    return {ErrorCode::timeout,
            concat("rank ", rank, " on ", topology().describe(topology().host()), " did not arrive",
                   within, "; check that it makes the matching call, or raise the timeout"),
            rank};
  }
  constexpr std::size_t kMostNamed = 4;
  std::set<int> hosts;
  for (const int suspect : ranks) hosts.insert(topology().hosts()[suspect]);
  std::string names;
  for (std::size_t named = 0; const int host : hosts) {
    names += concat(named == 0 ? "" : " or ",
                    named == kMostNamed ? "another host" : topology().describe(host));
    if (named++ == kMostNamed) break;
  }
  return {ErrorCode::timeout,
          concat(names, " did not answer", within,
                 "; check that it is up and connected and that its ranks make the matching call, "
                 "or raise the timeout"),
          rank};
}

void HostsCall::drain() const {
  group_.runtime().synchronize(options_.stream);
}

void HostsCall::copy(const std::byte* from, std::byte* to, std::size_t bytes) const {
  if (bytes != 0 && from != to) group_.executor->copy(from, to, bytes, options_.stream);
}

void HostsCall::fold(std::span<std::byte* const> sources, std::byte* to, std::size_t bytes,
                     DataType type, ReduceOp op) const {
  // A kernel's table is short, so a long list goes in parts, each led by the total so far.
  std::vector<std::byte*> part{sources.front()};
  std::size_t next = 1;
  do {
    for (; next < sources.size() && std::ssize(part) < kMaxRanks; ++next) {
      part.push_back(sources[next]);
    }
    Call work{};
    work.output = next == sources.size() ? to : sources.front();
    work.bytes = bytes;
    work.type = type;
    work.op = op;
    launch(protocols::fold_arrays, work, part);
    part.resize(1);
  } while (next < sources.size());
}

void HostsCall::convert(const std::byte* from, DataType type, std::byte* to, Conversion conversion,
                        std::size_t count) const {
  if (type == conversion.type && conversion.divisor == 1) {
    return copy(from, to, count * size_of(type));
  }
  Call work{};
  work.input = from;
  work.output = to;
  work.bytes = count * size_of(type);
  work.type = scalar_type(type);
  work.set(Conversion{scalar_type(conversion.type), conversion.divisor});
  launch(protocols::convert_array, work, std::array{to});
}

void HostsCall::launch(const Protocol& protocol, Call work,
                       std::span<std::byte* const> sources) const {
  if (work.bytes == 0) return;
  constexpr std::size_t kLeastBlockBytes = 16 * kKiB;
  const Geometry& geometry = group_.executor->geometry();
  const int blocks =
      blocks_for(geometry, divide_up(work.bytes, kLeastBlockBytes), work.bytes, options_);
  work.lane = (*group_.lanes)[options_.lane].own;
  work.layout = geometry.layout;
  work.watch = group_.watch(options_);
  work.world_size = static_cast<int>(sources.size());
  work.part_shift = 0;
  work.piece_bytes = round_up(divide_up(work.bytes, blocks), kLinePair);
  std::array<std::byte*, kMaxRanks> lanes{};
  lanes.fill(work.lane);
  const Remote remote{{lanes.data(), 0}, {sources.data(), 0}, {lanes.data(), 0}};
  if (!group_.executor->run(protocol, work, remote, blocks, options_.stream))
    group_.supervisor->check("");
}

}  // namespace symmem::detail
