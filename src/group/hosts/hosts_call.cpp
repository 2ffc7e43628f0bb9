#include "group/hosts/hosts_call.hpp"

#include <algorithm>
#include <array>
#include <iterator>
#include <utility>

#include "bootstrap/polling.hpp"
#include "exec/plan.hpp"
#include "group/group_state.hpp"
#include "group/hosts/lookout.hpp"
#include "group/requests/side_streams.hpp"
#include "protocol/common.hpp"
#include "support/rounding.hpp"

namespace symmem::detail {
namespace {

/// A byte back for each long transfer. MPI may end a send while its last packet waits for room in
/// the socket, and that leaves only during a later call of MPI, which this rank may never make.
std::vector<Transfer> receipts_for(std::span<const Transfer> transfers) {
  constexpr std::size_t kSurelyEagerBytes = 32 * kKiB;
  static std::byte sent;
  static std::byte received;
  std::vector<Transfer> receipts;
  for (const Transfer& transfer : transfers) {
    if (transfer.bytes <= kSurelyEagerBytes) continue;
    const bool sends = transfer.direction == Direction::receive;
    receipts.push_back({sends ? Direction::send : Direction::receive, transfer.peer,
                        sends ? &sent : &received, 1});
  }
  return receipts;
}

}  // namespace

HostsCall::HostsCall(GroupState& group, const Options& options, const Call& work)
    : group_(group),
      hosts_(*group.hosts),
      options_(options),
      work_(work),
      timeout_(work.watch.timeout_ns) {
  follow({Algorithm::staged, nullptr}, work_);
  work_.multicast_lane = nullptr;
}

const Topology& HostsCall::topology() const noexcept {
  return group_.topology;
}

std::byte* HostsCall::area(int rank, Area which, std::size_t round) const noexcept {
  return hosts_.area(topology().place_of(rank), options_.lane, which, round);
}

bool HostsCall::pass(LetterWork::Stage stage, const SmallCall* small) {
  flush();
  const SmallCall none{{}, DataType::float32, ReduceOp::sum, nullptr, nullptr};
  const auto& [parcel, type, op, input, output] = small != nullptr ? *small : none;
  work_.input = static_cast<const std::byte*>(input);
  work_.output = static_cast<std::byte*>(output);
  work_.type = type;
  work_.op = op;
  work_.set(LetterWork{stage, topology().host(), topology().host_count(),
                       static_cast<std::uint32_t>(hosts_.letter_bytes), parcel});
  const Peers letters{hosts_.scratch->peers.data(),
                      static_cast<std::size_t>(hosts_.area(0, options_.lane, Area::letters, 0) -
                                               hosts_.scratch->peers[0])};
  const Remote remote{(*group_.lanes)[options_.lane].peers, letters, letters};
  const bool ok =
      group_.executor->run(protocols::pass_letters, work_, remote, 1, options_.stream).has_value();
  // From here on a rank of this host may be late because another host is.
  work_.watch.timeout_ns = with_time_for_news(timeout_).count();
  return ok;
}

void HostsCall::exchange(std::vector<Transfer> transfers, const std::function<void()>& beside) {
  flush();
  const auto work = [&] {
    if (beside) beside();
    flush();
  };
  const int queue = hosts_.queue_of(options_.lane, Queue::collectives);
  if (transfers.empty()) {
    work();
  } else if (hosts_.stream_engine == nullptr) {
    std::vector<Transfer> receipts;
    if (hosts_.engine->needs_receipts) receipts = receipts_for(transfers);
    const std::vector<int> ranks = hosts_.address(options_.lane, transfers);
    const std::unique_ptr<Batch> batch = hosts_.engine->start(queue, transfers, hosts_.scratch);
    work();
    hosts_.await(*batch, ranks, timeout_);
    exchange(std::move(receipts), nullptr);
  } else if (!beside) {
    enqueue(Queue::collectives, std::move(transfers), options_.stream);
  } else {
    Stream aside = hosts_.stream_engine->stream_of(queue);
    group_.side_streams->mark(options_.stream)->hold_back(aside);
    enqueue(Queue::collectives, std::move(transfers), aside);
    work();
    group_.side_streams->mark(aside)->hold_back(options_.stream);
  }
}

void HostsCall::trade_letters(const SmallCall* small, std::vector<Transfer> transfers,
                              const std::function<void()>& beside) {
  const bool is_written = pass(LetterWork::Stage::write, small);
  if (group_.rank == 0) {
    std::byte* table = area(topology().rank(), Area::letters, 0) + hosts_.letter_bytes;
    std::ranges::copy(hosts_.letter_transfers(hosts_.leaders, table),
                      std::back_inserter(transfers));
  }
  if (!is_written && group_.rank == 0) {
    // The letter tells the other hosts what is wrong on this one. They answer only if they can.
    const bool has_mismatch = work_.watch.health->fatal.fault.status == Status::mismatch;
    hosts_.address(options_.lane, transfers);
    const auto batch = hosts_.engine->start(hosts_.queue_of(options_.lane, Queue::collectives),
                                            transfers, hosts_.scratch);
    const auto has_left = [&] { return batch->poll().finished == transfers.size(); };
    if (has_mismatch) std::ignore = poll_until(kTimeForNews, has_left);
  }
  if (is_written) exchange(std::move(transfers), beside);
  if (!is_written || !pass(LetterWork::Stage::read, small)) throw_failure();
}

void HostsCall::claim_scratch() {
  if (std::exchange(has_used_scratch_, true)) meet();
}

void HostsCall::meet() {
  if (group_.size == 1) return flush();
  if (!pass(LetterWork::Stage::only_meet, nullptr)) throw_failure();
}

void HostsCall::drain() {
  flush();
  group_.runtime().synchronize(options_.stream);
  if (!group_.supervisor->is_healthy()) group_.supervisor->check("");
}

void HostsCall::throw_failure() const {
  group_.supervisor->check("");
  fail(ErrorCode::aborted, "a wait on another thread failed the group");
}

void HostsCall::enqueue(Queue queue, std::vector<Transfer> transfers, Stream stream) {
  const int number = hosts_.queue_of(options_.lane, queue);
  hosts_.lookout->guard(number,
                        {work_.operation, timeout_, hosts_.address(options_.lane, transfers)},
                        stream, [&] { hosts_.stream_engine->enqueue(number, transfers, stream); });
}

void HostsCall::sum(std::span<float> values) {
  flush();
  const int number = hosts_.queue_of(options_.lane, Queue::collectives);
  std::vector<Transfer> with_all =
      hosts_.letter_transfers(hosts_.leaders, area(topology().rank(), Area::letters, 0));
  hosts_.lookout->guard(
      number, {work_.operation, timeout_, hosts_.address(options_.lane, with_all)}, options_.stream,
      [&] { hosts_.stream_engine->enqueue_sum(number, values, options_.stream); });
}

void HostsCall::copy(const std::byte* from, std::byte* to, std::size_t bytes,
                     Conversion conversion) {
  if (bytes == 0) return;
  if (conversion != conversion_ || std::ssize(sources_) + 2 > kMaxRanks) flush();
  conversion_ = conversion;
  auto* source = const_cast<std::byte*>(from);
  sources_.insert(sources_.end(), {source, source + bytes});
  targets_.insert(targets_.end(), {to, to});
}

void HostsCall::flush() {
  if (sources_.empty()) return;
  Call work{};
  for (std::size_t run = 0; run < sources_.size(); run += 2) {
    work.bytes += sources_[run + 1] - sources_[run];
  }
  work.set(conversion_);
  launch(protocols::convert_array, work, sources_, targets_);
  sources_.clear();
  targets_.clear();
}

void HostsCall::fold(std::span<std::byte* const> sources, std::byte* to, std::size_t bytes,
                     DataType type, ReduceOp op) {
  flush();
  // A kernel's table is short, so a long list goes in parts, each led by the total so far.
  for (std::vector<std::byte*> part; !sources.empty(); part = {to}) {
    const std::size_t count = std::min(sources.size(), kMaxRanks - part.size());
    part.insert(part.end(), sources.data(), sources.data() + count);
    sources = sources.subspan(count);
    Call work{};
    work.output = to;
    work.bytes = bytes;
    work.type = type;
    work.op = op;
    launch(protocols::fold_arrays, work, part, part);
  }
}

void HostsCall::launch(const Protocol& protocol, Call work, std::span<std::byte* const> inputs,
                       std::span<std::byte* const> outputs) {
  constexpr std::size_t kLeastBlockBytes = 16 * kKiB;
  const Geometry& geometry = group_.executor->geometry();
  const int blocks =
      blocks_for(geometry, divide_up(work.bytes, kLeastBlockBytes), work.bytes, options_);
  work.operation = work_.operation;
  work.lane = work_.lane;
  work.layout = geometry.layout;
  work.watch = work_.watch;
  work.world_size = static_cast<int>(inputs.size());
  work.part_shift = 0;
  work.piece_bytes = round_up(divide_up(work.bytes, blocks), kLinePair);
  std::array<std::byte*, kMaxRanks> lanes{};
  lanes.fill(work.lane);
  const Remote remote{{lanes.data(), 0}, {inputs.data(), 0}, {outputs.data(), 0}};
  if (!group_.executor->run(protocol, work, remote, blocks, options_.stream)) throw_failure();
}

}  // namespace symmem::detail
