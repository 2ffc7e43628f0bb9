#include "group/hosts/hosts.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <set>
#include <thread>
#include <utility>

#include "bootstrap/meeting.hpp"
#include "bootstrap/polling.hpp"
#include "group/failure/fault_text.hpp"
#include "group/group_state.hpp"
#include "group/hosts/lookout.hpp"
#include "group/requests/started_calls.hpp"
#include "protocol/letters.hpp"
#include "support/rounding.hpp"
#include "support/text.hpp"
#include "support/wire.hpp"

namespace symmem::detail {
namespace {

/// Where each Area after the letters begins, in buffers, and where the last ends.
constexpr std::array<std::size_t, 7> kFirstBuffer{0, 0, 2, 5, 7, 10, 12};
/// A count that no collective has.
constexpr std::uint64_t kSetUpCount = (std::uint64_t{1} << kOwnPlanShift) - 1;

/// A round should be long enough to fill the network, and leave each rank a page at least.
std::size_t size_of_areas(const GroupState& group) {
  return std::max((group.options.device.is_cuda() ? 8 : 2) * kMiB, 4 * kKiB * group.world_size);
}

/// Every call sends one to every host. For host memory it fits one Ethernet frame.
std::size_t size_of_letters(const GroupState& group) {
  const std::size_t share = std::bit_floor(128 * kKiB / group.topology.host_count());
  return Letter::kPayloadAt +
         std::clamp(share, kKiB, group.options.device.is_cuda() ? 16 * kKiB : kKiB);
}

Error mismatch_of(const Topology& topology, const std::string& difference, int rank) {
  return {ErrorCode::mismatch,
          concat(difference, ". Rank ", rank, " is on ", topology.describe(topology.hosts()[rank])),
          rank};
}

std::string differ_in_call(int first, std::string_view one, int second, std::string_view other) {
  return concat("ranks differ in the call: rank ", first, " has ", one, ", but rank ", second,
                " has ", other, "; make the same call on every rank");
}

}  // namespace

Hosts::Hosts(GroupState& owner)
    : group(owner),
      area_bytes(size_of_areas(group)),
      letter_bytes(size_of_letters(group)),
      lanes(group.options.lanes),
      letters_bytes_(round_up((group.topology.host_count() + 1) * letter_bytes, 4 * kKiB)),
      lane_bytes_(letters_bytes_ +
                  kFirstBuffer[group.options.device.is_cuda() ? 6 : 5] * area_bytes) {
  for (int host = 0; host < group.topology.host_count(); ++host) {
    leaders.push_back(group.topology.ranks_of(host).front());
  }
  group.team->run_step(kJoinStep, {.timeout = *group.options.timeout}, [&](Step& step) {
    const ScratchAllocator& allocator = *group.allocator;
    const std::size_t bytes = round_up(lanes.size() * lane_bytes_, allocator.granularity());
    const auto parts = std::make_shared<std::pair<Mapping, std::shared_ptr<Segment>>>(
        *group.mapper->map(step, allocator.allocate(bytes)),
        allocator.allocate_lasting(group.world_size * letter_bytes));
    scratch = {parts, &parts->first};
    set_up_letters_ = parts->second->data();
    for (int lane = 0; lane < std::ssize(lanes); ++lane) {
      group.runtime().zero_now(area(group.rank, lane, Area::letters, 0), letters_bytes_);
    }
  });
}

Hosts::~Hosts() = default;

void Hosts::close(Duration patience) const noexcept {
  if (stream_engine != nullptr) stream_engine->close(patience);
  if (bulletin) bulletin->stop();
}

std::byte* Hosts::area(int place, int lane, Area which, std::size_t round) const noexcept {
  std::byte* start = scratch->peers[place] + lane * lane_bytes_;
  if (which == Area::letters) return start;
  const std::size_t* first = &kFirstBuffer[static_cast<std::size_t>(which)];
  return start + letters_bytes_ + (first[0] + round % (first[1] - first[0])) * area_bytes;
}

int Hosts::queue_of(int lane, Queue queue) const noexcept {
  return addresses[group.world_rank].first_tag + lane * kQueuesPerLane + static_cast<int>(queue);
}

std::unique_lock<std::mutex> Hosts::take_turn(int lane) {
  if (!is_inside_wait()) return std::unique_lock(lanes[lane].mutex);
  std::unique_lock lock(lanes[lane].mutex, std::try_to_lock);
  if (!lock) reject("this thread is waiting in another call; finish that first");
  return lock;
}

std::vector<int> Hosts::address(int lane, std::vector<Transfer>& transfers) const {
  // Receives first: a missing one says more about who is late than a send that is held up.
  std::ranges::stable_sort(transfers, {}, &Transfer::direction);
  std::vector<int> ranks;
  for (Transfer& transfer : transfers) {
    const int receiver = transfer.direction == Direction::send ? transfer.peer : group.world_rank;
    transfer.tag = addresses[receiver].first_tag + lane * kQueuesPerLane;
    ranks.push_back(std::exchange(transfer.peer, addresses[transfer.peer].peer));
  }
  return ranks;
}

// Each host hears from every other directly, so that it can name the one that is silent.
std::vector<Transfer> Hosts::letter_transfers(std::span<const int> ranks, std::byte* table) const {
  std::byte* own =
      table + (std::ranges::find(ranks, group.world_rank) - ranks.begin()) * letter_bytes;
  std::vector<Transfer> transfers;
  for (std::size_t index = 0; index < ranks.size(); ++index) {
    if (ranks[index] == group.world_rank) continue;
    transfers.push_back(
        {Direction::receive, ranks[index], table + index * letter_bytes, letter_bytes});
    transfers.push_back({Direction::send, ranks[index], own, letter_bytes});
  }
  return transfers;
}

void Hosts::await(Batch& batch, std::span<const int> ranks, Duration timeout) const {
  BatchState state;
  const auto has_ended = [&] {
    state = batch.poll();
    if (state.finished == ranks.size()) return true;
    if (!group.supervisor->is_healthy()) group.supervisor->check("");
    return !state.failure.empty();
  };
  const bool is_in_time = poll_until(timeout, has_ended, [&](std::uint64_t ns) { batch.rest(ns); });
  if (state.finished == ranks.size()) return;
  if (stream_engine == nullptr) ranks = ranks.subspan(state.finished, 1);
  throw is_in_time ? news_or(loss_of(ranks, state.failure)) : silence_of(ranks, timeout);
}

// The records go as letters, so that a rank which is in a collective instead finds out too.
std::vector<std::string> Hosts::gather(std::span<const int> ranks, std::string_view step,
                                       const std::string& record, Duration timeout) {
  if (StartedCalls* started = (*group.lanes)[0].started) started->drain();
  const std::unique_lock lock = take_turn(0);
  group.supervisor->check("");
  std::vector<std::string> records;
  try {
    Letter letter{Letter::kSetUp, pack({.count = kSetUpCount}), {}};
    std::string own = encode(letter, record);
    own.resize(letter_bytes);
    std::string table;
    while (table.size() < ranks.size() * letter_bytes) table += own;
    std::byte* room = set_up_letters_;
    group.runtime().copy_now(table.data(), room, table.size());
    std::vector<Transfer> transfers = letter_transfers(ranks, room);
    const std::vector<int> peers = address(0, transfers);
    await(*engine->start(queue_of(0, Queue::collectives), transfers, scratch), peers, timeout);
    group.runtime().copy_now(room, table.data(), table.size());
    for (const int rank : ranks) {
      WireReader reader(std::string_view(table).substr(records.size() * letter_bytes));
      reader.get(letter);
      if (letter.number != Letter::kSetUp) {
        const std::string_view call = name_of(unpack(letter.signature).operation);
        throw mismatch_of(group.topology, differ_in_call(group.world_rank, step, rank, call), rank);
      }
      reader.get(records.emplace_back());
    }
  } catch (const Error& error) {
    group.supervisor->fail(error);
    group.supervisor->check("");
  }
  return records;
}

void Hosts::conclude(const StepOptions& options, const std::string& step,
                     const std::optional<Error>& failure) {
  const auto find_verdict = [&]() -> std::string {
    const std::string own = encode(step.substr(0, 160), failure ? encode_error(*failure) : "");
    std::vector<std::string> steps;
    for (std::string error;
         const std::string& record : gather(leaders, step, own, options.timeout)) {
      decode(record, steps.emplace_back(), error);
      if (!error.empty()) return error;
    }
    const auto odd = std::ranges::find_if(steps, [&](auto& theirs) { return theirs != steps[0]; });
    if (odd == steps.end()) return {};
    const int rank = leaders[odd - steps.begin()];
    return encode_error(mismatch_of(group.topology, differ_in_call(0, steps[0], rank, *odd), rank));
  };
  std::string verdict;
  try {
    // The letters would wait for the same rank all over again.
    if (failure &&
        (failure->code() == ErrorCode::timeout || failure->code() == ErrorCode::peer_lost ||
         failure->code() == ErrorCode::aborted)) {
      throw Error(*failure);
    }
    if (group.rank == 0) verdict = find_verdict();
    const StepOptions sharing{.timeout = with_time_for_news(options.timeout),
                              .position = options.position};
    group.team->run_step("hearing from other hosts", sharing,
                         [&](Step& round) { verdict = round.gather({verdict}).front().bytes; });
  } catch (const Error& error) {
    group.supervisor->check("");
    group.supervisor->fail(error);
    group.supervisor->check("");
  }
  if (!verdict.empty()) throw decode_error(verdict);
}

std::string Hosts::name_hosts(std::span<const int> ranks) const {
  constexpr std::size_t kMostNamed = 4;
  std::set<int> hosts;
  for (const int rank : ranks) hosts.insert(group.topology.hosts()[rank]);
  std::string names;
  for (std::size_t named = 0; const int host : hosts) {
    names += concat(named == 0 ? "" : " or ",
                    named == kMostNamed ? "another host" : group.topology.describe(host));
    if (named++ == kMostNamed) break;
  }
  return names;
}

Error Hosts::silence_of(std::span<const int> ranks, Duration timeout) const {
  return {ErrorCode::timeout,
          concat(name_hosts(ranks), " did not answer within ", format_duration(timeout),
                 "; check that it is up and connected and that its ranks make the matching call, "
                 "or raise the timeout"),
          ranks.front()};
}

Error Hosts::loss_of(std::span<const int> ranks, std::string_view reason) const {
  return {
      ErrorCode::peer_lost,
      concat("the connection to ", name_hosts(ranks), " is lost; ", engine_name, " says: ", reason),
      ranks.front()};
}

Error Hosts::news_or(const Error& guess) const {
  std::optional<Error> known;
  for (const Deadline deadline(kTimeForNews); !known && !deadline.has_passed();) {
    std::this_thread::sleep_for(kPollInterval);
    known = group.supervisor->failure();
    for (int place = 0; !known && place < group.size; ++place)
      known = group.team->failure_of(place);
    if (!known && bulletin) known = bulletin->news();
  }
  return known.value_or(guess);
}

std::optional<Error> Hosts::explain(const device::detail::Fault& fault) const {
  const Topology& topology = group.topology;
  const Scope scope = scope_of(fault.operation);
  const bool is_far = scope != Scope::flag && fault.channel > 0;
  const bool is_mismatch = fault.status == Status::mismatch;
  if (!(is_far && fault.status == Status::peer_gone) &&
      !(is_mismatch && (is_far || scope == Scope::collective))) {
    return std::nullopt;
  }
  const int host = is_far ? fault.channel - 1 : topology.host();
  int peer = topology.ranks_of(host)[fault.peer];
  if (!is_mismatch) {
    return news_or({ErrorCode::peer_lost,
                    concat("rank ", peer, " on ", topology.describe(host), " has failed"), peer});
  }
  if (scope == Scope::pair) {
    return describe_mismatch(Envelope::in(fault.mine), topology.rank(), Envelope::in(fault.theirs),
                             peer);
  }
  // The lower rank comes first, so that hosts say the same.
  int rank = is_far ? leaders[topology.host()] : topology.rank();
  std::array sides{unpack(fault.mine), unpack(fault.theirs)};
  if (peer < rank) {
    std::swap(rank, peer);
    std::swap(sides[0], sides[1]);
  }
  const auto call = [](const SignatureFields& side) {
    return side.count == kSetUpCount ? "a set-up step" : name_of(side.operation);
  };
  for (SignatureFields& side : sides) side.root = static_cast<int>(side.input);
  return mismatch_of(topology,
                     sides[0].count == kSetUpCount || sides[1].count == kSetUpCount
                         ? differ_in_call(rank, call(sides[0]), peer, call(sides[1]))
                         : describe_mismatch(sides[0], rank, sides[1], peer),
                     peer);
}

}  // namespace symmem::detail
