// An engine takes its sizes from the CPU. So across hosts the counts come there, and the usual
// planner runs on them, with an all-to-all in place of each of its barriers.

#include <algorithm>
#include <memory>
#include <vector>

#include "exec/cpu/cpu_machine.hpp"
#include "operations/all_to_all_v/planning.hpp"
#include "operations/all_to_all_v/split_call.hpp"
#include "support/rounding.hpp"

namespace symmem::detail {
namespace {

/// Stands in for a lane.
struct PlanningSpace {
  SplitTables tables;
  std::int32_t tally[kMostChunks];
};

struct Verdict {
  CountError error;
  std::int64_t longest;
};

/// An all-to-all in place of host memory, through the lane's own tables.
template <class T>
void trade(const CollectiveCall& call, HostsCall& hosts, std::vector<T>& values) {
  static_assert(sizeof(T) * kMostChunks <= kTableBytes);
  std::byte* room = call.work.lane + call.work.layout.tables;
  const std::size_t each = values.size() / call.ranks() * sizeof(T);
  call.group().runtime().copy_now(values.data(), room, each * call.ranks());
  ShardTable::between_all(hosts.topology(), each, [&](Direction, int peer) {
    return std::vector<Rows>{{room + peer * each, each}};
  }).move(hosts);
  hosts.drain();
  call.group().runtime().copy_now(room, values.data(), each * call.ranks());
}

/// Nothing of the caller's is written unless every rank is content.
ShardTable plan_on_cpu(const CollectiveCall& call, HostsCall& hosts) {
  using Words = std::vector<std::int64_t>;
  const Runtime& runtime = call.group().runtime();
  const auto space = std::make_unique_for_overwrite<PlanningSpace>();
  const SplitTables& tables = space->tables;
  Call work = call.work;
  work.rank = call.rank();
  work.world_size = hosts.topology().size();
  work.lane = reinterpret_cast<std::byte*>(space.get());
  work.layout.tables = offsetof(PlanningSpace, tables);
  work.layout.staging = offsetof(PlanningSpace, tally);

  hosts.drain();
  const auto fetch = [&](const void* from, std::size_t count, std::size_t size = 8) {
    Words words(from == nullptr ? 0 : divide_up(count * size, 8));
    if (!words.empty()) runtime.copy_now(from, words.data(), count * size);
    return words;
  };
  const Tokens& given = call.work.as<Tokens>();
  const Splits& splits = given.splits;
  const std::size_t count = splits.chunks * call.ranks();
  const bool has_ids = splits.source == Splits::Source::expert_ids;
  const Words ids = fetch(given.per_entry, has_ids ? given.entries : 0, given.has_wide_ids ? 8 : 4);
  const Words sizes =
      fetch(splits.sizes, splits.source == Splits::Source::table ? 2 * count : count);
  Words positions = has_ids ? Words(given.entries) : fetch(given.positions, given.entries);
  Words result(2 * count);
  Tokens& tokens = work.set(given);
  tokens.per_entry = reinterpret_cast<const std::byte*>(ids.data());
  tokens.positions = positions.data();
  tokens.splits.sizes = sizes.data();
  tokens.splits.result = result.data();

  const CpuMachine machine(simd::select_level(), work, simd::Stores::cached);
  const SplitPlanner<CpuMachine> planner{machine, work, call.remote};
  planner.publish();
  Words rows(count);
  planner.for_each_chunk(
      [&](int at) { rows[at] = tables.send_before[at + 1] - tables.send_before[at]; });
  trade(call, hosts, rows);
  planner.lay_out([&](int at) { return rows[at]; });
  std::vector verdicts(call.ranks(), Verdict{tables.error, tables.longest_own});
  trade(call, hosts, verdicts);
  for (int rank = 0; rank < work.world_size; ++rank) {
    if (verdicts[rank].error.kind == CountError::Kind::none) continue;
    throw describe(
        {Status::bad_counts, work.operation, rank, 0, 0, quote(verdicts[rank].error), {}},
        *call.group().team);
  }
  planner.write_result();
  if (splits.result != nullptr) runtime.copy_now(result.data(), splits.result, 2 * count * 8);
  if (has_ids) runtime.copy_now(positions.data(), given.positions, given.entries * 8);

  const auto chunks_of = [&](Direction direction, int peer) {
    const bool sends = direction == Direction::send;
    const std::int64_t* before = sends ? tables.send_before : tables.receive_before;
    std::vector<Rows> chunks;
    for (int at = peer * splits.chunks; at < (peer + 1) * splits.chunks; ++at) {
      if (before[at + 1] == before[at]) continue;
      chunks.push_back({sends ? work.input + tables.send_start[at] * splits.row_bytes
                              : work.output + tables.receive_start[at] * splits.row_bytes,
                        (before[at + 1] - before[at]) * splits.row_bytes});
    }
    return chunks;
  };
  const std::int64_t longest = std::ranges::max(verdicts, {}, &Verdict::longest).longest;
  return ShardTable::between_all(hosts.topology(), longest * splits.row_bytes, chunks_of);
}

}  // namespace

ShardTable plan_splits_across_hosts(CollectiveCall& call, SignatureFields fields) {
  ShardTable moves;
  call.refuse_capture("an exchange with counts", "use a fixed capacity");
  call.across_hosts(fields, [&](HostsCall& hosts) { moves = plan_on_cpu(call, hosts); });
  return moves;
}

}  // namespace symmem::detail
